import numpy as np
import pytest
from fitting import as_cells, fit_flow, fit_vae

from flatscvi import LatentFlowModel, datasets, pp, tl


def test_masks_and_positions_refer_to_the_data_that_is_held(trained, tmp_path):
    adata, vae, flow = trained
    flow.save(tmp_path)
    shuffled = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    loaded, mask = LatentFlowModel.load(tmp_path, shuffled), shuffled.obs.eval("cell_type == 'A' and day == 8")
    names = shuffled.obs_names[mask]
    for chosen in (mask, mask.to_numpy(), np.flatnonzero(mask)):
        assert np.allclose(tl.ancestors(loaded, chosen, 3), tl.ancestors(flow, names, 3))
        assert np.array_equal(loaded.sample(5, relatives_of=chosen), flow.sample(5, relatives_of=names))
        assert tl.gene_velocity(loaded, vae, chosen, ["gene_0"]).index.equals(names)
    fates = tl.fate_probabilities(loaded, fates={"A": mask.to_numpy()})
    assert np.allclose(fates["A"], tl.fate_probabilities(flow, "cell_type")["A"][shuffled.obs_names])

    shuffled.obs_names = adata.obs_names
    with pytest.raises(ValueError, match="other cells under the names"):
        tl.transition_table(LatentFlowModel.load(tmp_path, shuffled), "cell_type", 3, 8)


@pytest.mark.parametrize("time_key", ["visit", "time"])
def test_predicted_cells_are_read_back_at_their_own_time(small, time_key):
    small.obs[time_key] = small.obs["day"].map({0: 0, 1: 1, 3: 2})
    vae = fit_vae(small, max_epochs=1)
    flow = fit_flow(small, time_key, max_epochs=1, time_map={0: 0, 1: 12, 2: 48})
    predicted = tl.predict(flow, vae, 2, 20)
    assert np.allclose(flow.get_velocity(predicted), flow.get_velocity(z=predicted.obsm["X_flatscvi"], time=2))
    assert set(tl.transfer_labels(flow, predicted, "day")["day"]) <= {0, 1}
    assert len(tl.gene_trends(flow, vae, ["gene_0"], times=np.int64(5))) == 5


def test_a_growth_prior_asks_for_a_unit_and_not_for_a_map(small):
    small.obs["stage"] = small.obs["day"].map({0: "early", 1: "mid", 3: "late"})
    with pytest.raises(ValueError, match="`time_unit` must be"):
        pp.growth_prior(small, "stage")


@pytest.mark.parametrize(
    ("first", "arms_of"),
    [
        (["control"] * 3, {"control": [1, -1]}),
        (["control", "treated", "untreated"], {"control": [1], "treated": [-1], "untreated": [1, -1]}),
    ],
)
def test_velocities_and_fates_agree_on_who_is_in_an_arm(first, arms_of):
    arm, time = np.repeat([*first, "control", "treated"], 200), np.repeat([0.0, 0, 0, 1, 1], 200)
    side = time * np.where(arm == "control", 1, -1)
    z = 0.2 * np.random.default_rng(0).normal(size=(1000, 2)) + np.outer(side, [1, 0])
    flow = fit_flow(as_cells(z, time, arm=arm, side=side), condition_key="arm")
    fates, velocity = tl.fate_probabilities(flow, "side"), flow.get_velocity()
    for label, sides in arms_of.items():
        rows = (arm == label) & (time == 0)
        assert velocity[rows, 0].mean() == pytest.approx(np.mean(sides), abs=0.06)
        assert (fates[1] - fates[-1])[rows].mean() == pytest.approx(np.mean(sides), abs=1e-6)


def test_a_condition_chooses_the_cells_of_drivers_and_perturbations():
    adata = datasets.simulate(600, 30, (0, 4, 8), arms={"control": 0, "treated": 1})
    arm, day = adata.obs["condition"].astype(str), adata.obs["day"]
    adata.obs["condition"] = arm.mask(day == 0, np.resize(["control", "treated", "untreated"], 600))
    vae = fit_vae(adata, max_epochs=1)
    flow = fit_flow(adata, "day", max_epochs=1, condition_key="condition")
    expected = adata.obs_names[(adata.obs["condition"] != "control") & (day < 8)]
    assert tl.perturb(flow, vae, "cell_type", "gene_0", condition="treated").index.equals(expected)
    assert np.isfinite(tl.driver_genes(flow, vae, "cell_type")["correlation"]).all()

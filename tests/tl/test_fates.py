import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from fitting import as_cells, fit_flow
from lineages import types

from flatscvi import pl, tl
from flatscvi.prediction._pooling import pooled


@pytest.fixture(scope="module")
def tissue():
    counts = {"a": [200] * 4, "b": [200] * 4, "gone": [90, 90, 0, 0], "late": [0, 0, 90, 90], "back": [60, 0, 0, 60]}
    adata = types(counts)
    return adata.obs, fit_flow(adata, max_epochs=2)


def test_a_vanished_type_is_lost_and_a_missed_one_continues(tissue):
    obs, flow = tissue
    means = tl.fate_probabilities(flow, "lineage")[obs["time"] < 3].groupby(obs["lineage"]).mean()
    assert means.idxmax(axis=1).to_dict() == {"a": "a", "b": "b", "back": "back", "gone": "lost", "late": "late"}
    assert means.max(axis=1).min() > 0.99
    assert tl.transition_table(flow, "lineage", 0, 3).loc["gone", "lost"] > 0.99
    assert tl.descendants(flow, obs["lineage"] == "gone", 3).attrs["lost"] > 0.99


def test_a_type_without_sampled_ancestors_is_new(tissue):
    obs, flow = tissue
    table = tl.transition_table(flow, "lineage", 3, 0)
    assert min(table.loc["late", "new"], table.loc["back", "back"], table.loc["a", "a"]) > 0.99
    weights = tl.ancestors(flow, (obs["time"] == 3) & obs["lineage"].isin(["late", "back"]), 0)
    assert weights.attrs["new"] == pytest.approx(0.6, abs=0.01) and "60.0% new" in weights.name
    assert weights[obs["lineage"] == "back"].sum() == pytest.approx(0.4, abs=0.01)


def test_the_sankey_plot_tells_lost_new_and_missed_apart(tissue):
    flows = tl.cluster_flows(tissue[1], "lineage")
    steps = {
        k: set(t.query("earlier_share + later_share > 0.02")[["from", "to"]].itertuples(False))
        for k, t in flows.items()
    }
    steady = {("a", "a"), ("b", "b")}
    assert steps[0, 1] == steady | {("gone", "gone"), ("back", "missed")}
    assert steps[1, 2] == steady | {("gone", "lost"), ("new", "late")}
    assert steps[2, 3] == steady | {("late", "late"), ("missed", "back")}
    assert all(np.allclose(table[["earlier_share", "later_share"]].sum(), 1) for table in flows.values())
    marks = {(label.get_position()[0], label.get_text()) for label in pl.sankey(flows).texts}
    marks = {(x, name) for x, name in marks if name not in ("a", "b", "gone", "back", "late")}
    plt.close("all")
    assert marks == {(1, "missed"), (1, "new"), (2, "lost"), (2, "missed")}


def test_cells_that_are_lost_or_new_stay_where_they_are_and_fade(tissue):
    found = [np.bincount(tissue[1].sample(t, 4000).argmax(axis=1), minlength=4)[2:4] / 4000 for t in (1, 1.2, 1.8, 2)]
    gone, late = np.transpose(found)
    assert gone[0] == pytest.approx(90 / 490, abs=0.01) and gone[0] > gone[1] > 0.03 > gone[2] >= gone[3] == 0
    assert late[3] == pytest.approx(90 / 490, abs=0.01) and late[3] > late[2] > late[1] > late[0] == 0


def test_fates_are_read_at_any_time_point(tissue):
    obs, flow = tissue
    fates = tl.fate_probabilities(flow, "lineage", end_time=1)
    assert fates.index.equals(obs.index[obs["time"] <= 1]) and list(fates) == ["a", "b", "gone", "lost"]
    assert fates["gone"][obs["lineage"] == "gone"].min() > 0.99
    with pytest.raises(ValueError, match="No cells were observed at time 1.5"):
        tl.fate_probabilities(flow, "lineage", end_time=1.5)


def test_merged_clusters_and_chosen_cells_are_fates(trained):
    adata, vae, flow = trained
    plain, final_a = tl.fate_probabilities(flow, "cell_type"), adata.obs.eval("day == 8 and cell_type == 'A'")
    assert list(plain) == ["A", "B"]
    assert np.allclose(tl.fate_probabilities(flow, "cell_type", fates={"both": ["A", "B"]}), 1)
    for chosen in (final_a, final_a.to_numpy(), np.flatnonzero(final_a), adata.obs_names[final_a], "A"):
        found = tl.fate_probabilities(flow, "cell_type", fates={"mine": chosen})
        assert list(found) == ["mine", "other"] and np.allclose(found, plain)

    mine, genes = {"mine": final_a}, ["gene_0", "gene_1"]
    assert np.allclose(
        tl.transition_table(flow, "cell_type", 3, 8, fates=mine), tl.transition_table(flow, "cell_type", 3, 8)
    )
    assert np.allclose(
        tl.driver_genes(flow, vae, fates=mine)["correlation"],
        tl.driver_genes(flow, vae, "cell_type", "A")["correlation"],
    )
    for question in (tl.observed_trends, tl.gene_trends):
        expected = question(flow, vae, genes, "cell_type", "A")
        assert np.allclose(question(flow, vae, genes, fate=final_a), expected)
    assert np.allclose(
        tl.observed_trends(flow, vae, genes, fate="mine", fates=mine),
        tl.observed_trends(flow, vae, genes, "cell_type", "A"),
    )
    assert np.allclose(tl.perturb(flow, vae, knock_out=genes, fates=mine), tl.perturb(flow, vae, "cell_type", genes))
    assert tl.gene_trends(flow, vae, genes, "cell_type", "A", times=4, end_time=6).index[-1] == 6


def test_cells_of_any_time_are_a_fate(tissue):
    obs, flow = tissue
    fates = tl.fate_probabilities(
        flow, "lineage", fates={"passing": obs.eval("lineage == 'a' and time == 2"), "g": "gone"}
    )
    means = fates.groupby([obs["lineage"], obs["time"]]).mean()
    assert min(means.loc[("a", 0), "passing"], means.loc[("gone", 0), "g"], means.loc[("a", 3), "other"]) > 0.99


@pytest.mark.parametrize(
    ("fates", "message"),
    [({"x": ["a", "b"], "y": "a"}, "share cells"), (["z"], "neither cells nor clusters"), ({"x": []}, "No cells")],
)
def test_unclear_fates_are_refused(tissue, fates, message):
    with pytest.raises(ValueError, match=message):
        tl.fate_probabilities(tissue[1], "lineage", fates=fates)


def test_a_cluster_called_lost_is_not_taken_for_the_lost():
    adata = types({"lost": [100, 100], "b": [100, 100], "c": [100, 0]})
    fates = tl.fate_probabilities(fit_flow(adata, max_epochs=1), "lineage")
    assert fates.groupby(adata.obs["lineage"]).mean().idxmax(axis=1).to_dict() == {
        "b": "b",
        "c": "(lost)",
        "lost": "lost",
    }


def test_arms_are_compared_on_the_users_own_fates(trained_arms):
    adata, vae, flow = trained_arms
    table = tl.compare_fates(flow, "cell_type", "control", end_time=5, fates={"committed": ["A", "B"]})
    committed = (
        adata.obs.query("day == 5").eval("c = cell_type != 'progenitor'").groupby("sample", observed=True)["c"].mean()
    )
    found = table.set_index(["time", "fate"]).loc[(5, "committed"), "mean"]
    assert set(table["time"]) == {3, 5} and found == pytest.approx(committed.filter(like="treated").mean())
    assert set(tl.compare_trends(flow, vae, "control", ["gene_0"], "cell_type", ["A", "B"], end_time=5)["time"]) == {
        3,
        5,
    }


def test_the_spread_is_that_of_sampling():
    def flow_of(seed):
        rng, time = np.random.default_rng(seed), np.repeat([0.0, 1], 100)
        side = np.where(rng.random(200) < 0.3, 1, -1)
        z = rng.normal(size=(200, 2)) + np.outer(time * side, [5, 0])
        return fit_flow(as_cells(z, time, type=np.where(time == 0, "stem", side.astype(str))), max_epochs=1)

    flow = flow_of(0)
    spread = tl.transition_table(flow, "type", 0, 1, n_resamples=60)
    pd.testing.assert_frame_equal(spread.estimate[["-1", "1"]], tl.transition_table(flow, "type", 0, 1))
    # Where the early cells divide between the fates depends on the sampling of both time points.
    assert spread.sd.loc["stem", "1"] == pytest.approx(np.sqrt(2 * 0.3 * 0.7 / 100), rel=0.3)
    fates = tl.fate_probabilities(flow, "type", n_resamples=20)
    undecided = fates.estimate["1"].between(0.2, 0.8)
    assert fates.sd["1"][undecided].mean() > 3 * fates.sd["1"][:100][~undecided].median()
    assert ((fates.low <= fates.estimate) & (fates.estimate <= fates.high)).all(axis=None)


def test_close_samples_are_pooled_but_a_fast_response_and_even_times_are_not():
    times, rng = np.array([0, 2, 4, 4.05, 4.1, 4.2, 6, 8]), np.random.default_rng(0)
    truth = 10 + np.outer(times, rng.uniform(0, 0.5, 200))
    noisy = truth + rng.normal(size=truth.shape)
    assert np.abs(pooled(times, noisy) - truth)[2:6].mean() < 0.6 * np.abs(noisy - truth)[2:6].mean()
    for unpooled in (np.arange(8.0), np.array([0, 0.02, 0.05, 1, 2, 3, 4, 5])):
        assert np.array_equal(pooled(unpooled, noisy), noisy)

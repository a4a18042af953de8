import lineages
import numpy as np
import pytest
from fitting import as_cells, fit_flow
from hypothesis import given
from hypothesis import strategies as st
from lineages import kept, types

from flatscvi import LatentFlowModel, tl
from flatscvi._settings import Settings
from flatscvi.coupling import IslandTransport
from flatscvi.coupling._islands import find_islands
from flatscvi.coupling._landmarks import cover
from flatscvi.experiment import Experiment, Keys


def brief(adata, **keys):
    """Fates come from the plans, so the networks need little training."""
    return fit_flow(adata, max_epochs=1, **keys)


@pytest.mark.parametrize("make", [lineages.static, lineages.mixed])
def test_a_change_in_shares_is_not_read_as_a_change_of_type(make):
    flow = fit_flow(adata := make())
    assert kept(flow).min() > 0.99
    z, time, lineage = adata.obsm["X_flatscvi"], adata.obs["time"], adata.obs["lineage"].to_numpy()
    ends = flow.transport(z[time == 0], 0, time.max())
    nearest = np.square(ends[:, None] - z[time == time.max()]).sum(axis=-1).argmin(axis=1)
    assert (lineage[time == time.max()][nearest] == lineage[time == 0]).mean() > 0.99


def test_even_a_twentyfold_change_in_share_is_free():
    assert kept(brief(types({"a": [480, 25], "b": [20, 475]}))).min() > 24 / 25 - 0.01  # all but one cell


@pytest.mark.parametrize("seed", range(4))
def test_a_stray_cell_ahead_of_the_rest_is_not_everyones_ancestor(seed):
    time, z = np.repeat([0.0, 1], 100), np.random.default_rng(seed).normal(size=(200, 2))
    z[0], z[100:, 0] = [6, 0], z[100:, 0] + 8
    flow = brief(adata := as_cells(z, time))
    assert tl.ancestors(flow, adata.obs["time"] == 1, 0)["c0"] < 0.03


@pytest.mark.parametrize("model", [{"unbalanced": False}, {"growth_penalty": 1000}])
def test_a_balanced_flow_conserves_every_share(model):
    assert kept(brief(lineages.static(), model=model))["a"] == pytest.approx(0.25, abs=0.1)


def test_a_drift_is_not_read_as_growth():
    flow = fit_flow(adata := lineages.drift())
    assert lineages.brier(tl.fate_probabilities(flow, "lineage"), adata.obs) < 0.04
    assert np.abs(flow.get_growth_rate()).max() < 0.05
    assert flow.get_velocity().mean(axis=0) == pytest.approx([1.4, 0, 0, 0, 0], abs=0.1)


def test_a_row_of_islands_that_moves_is_not_matched_one_off():
    time, kind = np.repeat(np.arange(3.0), 300), np.arange(900) % 3
    z = 0.5 * np.random.default_rng(0).normal(size=(900, 5)) + np.outer(6 * kind + 4 * time, np.eye(5)[0])
    assert kept(brief(as_cells(z, time, lineage=kind.astype(str)))).min() > 0.99


def test_an_island_that_splits_unevenly_feeds_both_halves():
    time, z = np.repeat([0.0, 1], 600), 0.7 * np.random.default_rng(0).normal(size=(1200, 5))
    near = z[:, 0] > 0
    z[:, 0] += time * np.where(near, 3, -6)
    fates = tl.fate_probabilities(brief(as_cells(z, time, lineage=near)), "lineage")
    assert fates[True][:600].mean() == pytest.approx(near[600:].mean(), abs=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_the_smaller_branch_of_a_fork_is_not_new(seed):
    rng, time = np.random.default_rng(seed), np.repeat([0.0, 1], 200)
    side = np.where(np.arange(400) % 200 < 30, 1, -1)
    flow = brief(as_cells(rng.normal(size=(400, 2)) + np.outer(time * side, [5, 0]), time, lineage=side))
    assert tl.fate_probabilities(flow, "lineage")[1][:200].mean() == pytest.approx(0.15, abs=0.02)


def test_rare_types_keep_their_type_and_stay_put():
    flow = fit_flow(adata := lineages.rare())
    assert kept(flow).min() > 0.9
    rare = adata.obs["lineage"].str.startswith("rare") & (adata.obs["time"] == 0)
    z = adata.obsm["X_flatscvi"][rare]
    assert (flow.transport(z, 0, 2).argmax(axis=1) == z.argmax(axis=1)).mean() > 0.95


def test_landmarks_hold_rare_types_and_keep_every_share():
    adata = lineages.rare()[:30_000]
    rows, weight = cover(adata.obsm["X_flatscvi"], np.ones(30_000), 1000, Settings(), np.random.default_rng(0))
    found = adata.obs.iloc[rows].assign(weight=weight).groupby("lineage")["weight"]
    assert found.size().min() >= 10 and len(rows) <= 1000
    assert found.sum().tolist() == pytest.approx([15_000, 14_910, 30, 30, 30], rel=0.03, abs=10)


@pytest.mark.parametrize("d", [1, 2, 10, 50])
def test_one_population_is_one_island_and_two_are_two(d):
    rng = np.random.default_rng(0)
    for x in (rng.normal(size=(800, d)), rng.uniform(size=(800, d)) * [10, *[1] * (d - 1)], np.zeros((800, d))):
        assert np.bincount(find_islands(x, np.ones(800), Settings())).max() > 780
    x = rng.normal(size=(800, d)) + np.outer(np.arange(800) < 40, 9 * np.eye(d)[0])
    island = find_islands(x, np.ones(800), Settings())
    assert not np.isin(island[:40], island[40:]).any()
    assert np.bincount(island[:40]).max() >= 35 and np.bincount(island[40:]).max() > 750


@given(
    st.integers(0, 10_000),
    st.lists(st.integers(10, 60), min_size=2, max_size=4),
    st.sampled_from([1e-6, 1, 1e6]),
    st.sampled_from([1, 2, 30]),
    st.sampled_from([None, 0.01, 0.3, 100]),
    st.sampled_from([None, 0, 5]),
)
def test_every_cell_is_accounted_for(seed, sizes, scale, n_groups, relaxation, variance):
    rng, time = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    z = scale * (1000 + rng.standard_t(2, (len(time), 3)).round() + 20 * rng.integers(3, size=(len(time), 1)))
    adata = as_cells(z, time, group=rng.integers(n_groups, size=len(time)), prior=3 * rng.normal(size=len(time)))
    experiment = Experiment.read(adata, Keys("time", "X_flatscvi", couple_within="group", growth_key="prior"))
    settings = Settings(min_landmarks=30, max_landmarks=30)
    coupling = IslandTransport(experiment, experiment.course(), settings, relaxation=relaxation)
    for k, size in enumerate(sizes[:-1]):
        forward, backward = coupling.link(k, None if variance is None else variance * scale**2)
        assert coupling.landmarks[k].weight[~coupling.landmarks[k].carried].sum() == pytest.approx(size)
        assert forward.min() >= 0 and forward.sum(axis=1).min() > 0 and np.isfinite(coupling.log_growth[k]).all()
        assert np.allclose(backward.sum(axis=1), backward.sum(axis=1) > 0)


def test_growth_is_the_change_in_share_where_the_data_supports_it():
    flow = fit_flow(adata := lineages.static())
    rates = adata.obs.assign(rate=flow.get_growth_rate()).groupby(["time", "lineage"])["rate"].mean()
    assert rates[0].tolist() == pytest.approx(np.log([250 / 400, 250 / 100]), abs=0.08)


def test_samples_an_hour_apart_do_not_give_growth():
    adata = types({"a": [250, 250, 100, 380, 250, 250], "b": [250, 250, 400, 120, 250, 250]})
    adata.obs["time"] = np.array([0, 1, 1.04, 1.08, 2, 3])[adata.obs["time"].astype(int)]
    assert np.abs(fit_flow(adata).get_growth_rate()).max() < 0.1


@pytest.mark.parametrize("n_middle", [30, 3000])
def test_a_thin_time_point_gives_a_still_population_no_speed(n_middle):
    time = np.repeat([0.0, 1, 2], [3000, n_middle, 3000])
    z = np.random.default_rng(0).normal(size=(len(time), 10))
    flow = fit_flow(as_cells(z, time))
    assert np.linalg.norm(flow.get_velocity()[:3000], axis=1).mean() < 0.5  # of √10 between a cell and the centre
    assert flow.transport(z[:3000], 0, 1).std() == pytest.approx(1, abs=0.1)


def test_a_strong_prior_does_not_make_cells_cross():
    adata = lineages.mixed()
    adata.obs["prior"] = 3 * np.random.default_rng(0).normal(size=adata.n_obs) - 3 * (adata.obs["lineage"] == "a")
    assert kept(brief(adata, growth_key="prior")).min() > 0.99


def test_groups_of_several_columns_are_never_left():
    rng = np.random.default_rng(0)
    adata = types({"a": [400] * 3}, donor=rng.choice(["x", "y"], 1200), gate=rng.choice([1, 2], 1200))
    adata.obs["lineage"] = adata.obs["donor"] + adata.obs["gate"].astype(str)
    flow = brief(adata, couple_within=["donor", "gate"])
    assert np.allclose(kept(flow), 1)
    sources = flow.sample(0.5, group=("y", 1), return_sources=True)[1]
    assert set(adata.obs["lineage"].iloc[sources]) == {"y1"}


def test_a_gate_that_one_time_point_lacks_continues():
    adata = types({"a": [200, 200, 200], "b": [200, 0, 200]})
    assert kept(brief(adata, couple_within="lineage")).min() > 0.99


@pytest.mark.parametrize("group", [np.arange(1500) % 400, np.arange(1500) // 250])
def test_groups_that_can_have_no_effect_are_named_at_set_up(group):
    adata = lineages.static()
    adata.obs["clone"] = group
    with pytest.warns(UserWarning, match="no effect on 100% of the cells"):
        LatentFlowModel.setup_anndata(adata, "time", couple_within="clone")
        flow = brief(adata, couple_within="clone")
    assert kept(flow).min() > 0.99

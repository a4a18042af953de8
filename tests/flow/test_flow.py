import numpy as np
import pytest
import truths
from fitting import as_cells, fit_flow, fit_vae

from flatscvi import LatentFlowModel, metrics
from flatscvi.flow._pairs import FROM_SOURCE, FROM_TARGET, draw_pairs


def clouds(times=(0, 1, 3), n=150, **obs):
    time = np.repeat(times, n).astype(float)
    return as_cells(time[:, None] * [1, 0.5] + 0.3 * np.random.default_rng(0).normal(size=(len(time), 2)), time, **obs)


@pytest.mark.parametrize("model", [{}, {"interpolation": "spline"}, {"interpolation": "linear", "unbalanced": False}])
def test_a_known_drift_at_uneven_times_is_recovered(model):
    assert truths.drift(model)["velocity error per cell"] < 0.1


@pytest.mark.parametrize("model", [{}, {"interpolation": "spline"}])
def test_a_second_sample_an_hour_later_changes_little(model):
    assert max(truths.second_sample(model).values()) < 0.2


@pytest.mark.parametrize("prior", [True, False])
def test_a_lineage_that_doubles_is_not_mistaken_for_migration(prior):
    found = truths.doubling(prior)
    assert found["crossing over"] <= 0.05 and found["composition error"] <= 0.06
    assert found["growth difference / log 2"] == pytest.approx(1, abs=0.15)


def test_arms_that_part_are_each_recovered():
    assert max(truths.parting_arms().values()) < 0.1


@pytest.mark.parametrize(("interpolation", "height"), [("smooth", 2.25), ("linear", 2.5)])
def test_smooth_paths_follow_a_parabola_and_linear_ones_its_chord(interpolation, height):
    adata = clouds((0, 1, 2, 3), 400)
    adata.obsm["X_flatscvi"][:, 1] += adata.obs["time"] ** 2 - 0.5 * adata.obs["time"]
    flow = fit_flow(adata, model={"interpolation": interpolation})
    assert flow.sample(1.5).mean(axis=0) == pytest.approx([1.5, height], abs=0.06)


@pytest.mark.parametrize("interpolation", ["smooth", "spline"])
def test_arms_do_not_differ_before_they_part(interpolation):
    adata = clouds((0, 1, 2, 2), 400, arm=np.repeat(["untreated", "untreated", "up", "down"], 400))
    adata.obsm["X_flatscvi"][800:, 1] += np.repeat([3, -3], 400)
    flow = fit_flow(adata, model={"interpolation": interpolation}, condition_key="arm")
    for arm in ("up", "down"):
        assert flow.sample(0.6, condition=arm).mean(axis=0) == pytest.approx([0.6, 0.3], abs=0.06)


@pytest.mark.slow
def test_cells_pushed_through_many_time_points_stay_among_the_data():
    found = truths.long_course()
    assert found["W1 / W1 without moving"] < 0.25 and found["spread / true spread"] == pytest.approx(1, abs=0.3)


def test_units_of_time_and_space_do_not_matter():
    days, hours = clouds(), clouds()
    hours.obs["time"] = [f"{24 * t:g} h" for t in days.obs["time"]]
    hours.obsm["X_flatscvi"] = 1000 * days.obsm["X_flatscvi"] + 1e6
    a, b = fit_flow(days, max_epochs=4), fit_flow(hours, max_epochs=4)
    assert b.time_points == {"0 h": 0, "24 h": 24, "72 h": 72}
    assert np.allclose(a.sample(2), (b.sample("2d") - 1e6) / 1000, atol=1e-3)
    assert np.allclose(a.get_velocity(), 24 * b.get_velocity() / 1000, atol=1e-3)
    ends = [f.transport(f.experiment.cells.z[:150], 0, t, diffusion=1) for f, t in ((a, 3), (b, 72))]
    assert np.allclose(ends[0], (ends[1] - 1e6) / 1000, atol=1e-2)


def test_paths_are_reversible_and_independent_of_other_cells(trained):
    adata, _, flow = trained
    z = adata.obsm["X_flatscvi"]
    there = flow.transport(z, 0.5, 8)
    error = np.abs(flow.transport(there, 8, 0.5) - z).max(axis=1) / z.std()
    # Where paths converge, going back magnifies rounding errors, so the worst of 3,000 cells is far off the rest.
    assert np.percentile(error, 95) < 1e-3 and error.max() < 0.05
    assert np.abs(flow.transport(z[7], 0.5, 8) - there[7]).max() < 1e-3 * z.std()
    path = flow.get_trajectories(z[:9], [0.5, 2.2, 1, 8])
    assert np.allclose(path[0], z[:9]) and np.abs(path[3] - there[:9]).max() < 2e-3 * z.std()


def test_sampling_is_exact_at_observed_times(trained):
    adata, _, flow = trained
    for day in (0, 3, 8):
        assert sorted(flow.sample(day).tolist()) == sorted(adata.obsm["X_flatscvi"][adata.obs["day"] == day].tolist())


def test_diffusion_gives_many_futures_and_keeps_the_population(trained):
    adata, _, flow = trained
    first, last = (adata.obsm["X_flatscvi"][adata.obs["day"] == day] for day in (0, 8))
    for start, end, times in ((first, last, (0, 8)), (last, first, (8, 0))):
        a, b = (flow.transport(start, *times, diffusion=2, seed=seed) for seed in (0, 1))
        assert np.linalg.norm(a - b, axis=1).mean() > np.sqrt(end.var(axis=0).sum()) / 2
        assert metrics.energy_distance(a, end) < 0.03 * metrics.energy_distance(start, end)
        assert a.var(axis=0).sum() == pytest.approx(end.var(axis=0).sum(), rel=0.2)


def test_groups_are_coupled_within_where_they_can_be():
    share = np.repeat([0.8, 0.2, 0.0], 300)
    donor = np.where(np.tile(np.arange(300) / 300, 3) < share, "a", "b")
    adata = clouds(n=300, donor=donor)
    adata.obsm["X_flatscvi"][donor == "a", 1] += 4
    flow, z = fit_flow(adata, model={"unbalanced": False}, couple_within="donor"), adata.obsm["X_flatscvi"]
    assert (flow.transport(z[:240], 0, 1)[:, 1] > 2.5).mean() > 0.98
    assert flow.sample(0.5, group="a").mean(axis=0) == pytest.approx([0.5, 4.25], abs=0.15)
    # "a" is gone by time 3, so it goes to the nearest fifth there. "b" fills that too, which leaves "a" the top ninth.
    assert flow.transport(z[300:360], 1, 3).mean(axis=0) == pytest.approx([3, 1.5 + 1.7 * 0.3], abs=0.15)


def test_an_overwritten_embedding_is_refused_but_a_subset_is_not():
    adata = clouds()
    flow = fit_flow(adata, max_epochs=1)
    assert np.allclose(flow.get_velocity(adata[[400, 3]]), flow.get_velocity()[[400, 3]], atol=1e-3)
    adata.obsm["X_flatscvi"] *= -1
    with pytest.raises(ValueError, match="no longer the embedding"):
        flow.get_velocity()


def test_questions_without_an_answer_are_refused(trained_arms):
    flow = trained_arms[2]
    for call, message in [
        (lambda: flow.sample(9, condition="control"), "outside the observed range"),
        (lambda: flow.sample(4), "condition.*'control', 'treated'"),
        (lambda: flow.transport(np.zeros((2, 3)), 0, 1, "control"), "shape"),
        (lambda: flow.sample(4, condition="control", start_time=1), "No cells were observed"),
        (lambda: flow.get_velocity(z=np.zeros((2, 10))), "time"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("adata", "keys", "message"),
    [
        (clouds([2]), {}, "at least two time points"),
        (clouds()[:302].copy(), {}, "only 2 cells"),
        (clouds(rate=50.0), {"growth_key": "rate"}, "unit"),
        (clouds(arm=["a"] * 440 + [None] * 10), {"condition_key": "arm"}, "no condition"),
        (as_cells(np.full((20, 2), np.nan), np.arange(20) % 2), {}, "NaN"),
    ],
)
def test_unusable_designs_are_refused_at_set_up(adata, keys, message):
    with pytest.raises(ValueError, match=message):
        LatentFlowModel.setup_anndata(adata, "time", **keys)


@pytest.mark.parametrize("keys", [{"batch_key": "plate"}, {"categorical_covariate_keys": ["plate"]}])
def test_batches_nested_in_time_are_refused_unless_allowed(small, keys):
    small.obs["plate"] = small.obs["day"].astype(str) + small.obs["sample"].astype(str)
    fit_vae(small, max_epochs=1, **keys)
    with pytest.raises(ValueError, match="allow_confounded_batches"):
        LatentFlowModel.setup_anndata(small, "day")
    assert fit_flow(small, "day", max_epochs=1, allow_confounded_batches=True).is_trained


def test_a_stray_point_moves_as_the_nearest_cells_do():
    time = np.repeat([0.0, 1.0], 400)
    side = np.tile([-1, 1], 400)
    z = np.column_stack([side * (2 + time), 0 * time]) + 0.1 * np.random.default_rng(0).normal(size=(800, 2))
    strays = np.array([[5.0, 0], [-5, 0], [3, 2], [-3, -2]])
    moved = fit_flow(as_cells(z, time)).transport(strays, 0, 1) - strays
    assert np.abs(moved - np.sign(strays) * [1, 0]).max() < 0.15


def test_a_large_time_point_has_the_same_cells_in_both_its_intervals():
    flow = fit_flow(clouds(n=6000), max_epochs=1)
    pairs = draw_pairs(
        flow.experiment, {None: flow._couplings.of(flow.experiment.course(), flow.diffusion)}, "linear", 0
    )
    arriving, leaving = pairs.target[0, FROM_TARGET].unique(), pairs.source[1, FROM_SOURCE].unique()
    assert len(np.union1d(arriving, leaving)) <= 1500 and len(np.intersect1d(arriving, leaving)) > 1500 * 0.9

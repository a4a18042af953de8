import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import truths
from fitting import as_cells, fit_flow, fit_vae
from scipy import stats

from flatscvi import datasets, tl
from flatscvi.tl._arms import difference_of_means


def check_fates(found):
    assert found["graded share"] > 0.3 and found["composition error"] <= 0.06
    assert found["AUROC short of the best"] <= 0.03 and found["Brier over the best"] <= 0.04


def test_fates_in_a_noisy_bifurcation_are_near_the_best_possible():
    check_fates(truths.bifurcation())


def test_fates_gene_velocities_and_drivers_are_recovered_from_counts(trained):
    found = truths.from_counts(*trained)
    check_fates(found)
    assert (
        found["lowest gene velocity correlation"] >= 0.9
        and 0.75 <= found["lowest slope"] <= found["highest slope"] <= 1.25
    )
    assert found["fewest true drivers in a top 10"] >= 8


def test_gene_velocity_is_the_derivative_of_the_decoder(trained):
    adata, vae, flow = trained
    z, v = adata.obsm["X_flatscvi"][[9, 2000]].astype(float), flow.get_velocity(indices=[9, 2000])
    expected = (vae.decode(z + 1e-5 * v) - vae.decode(z - 1e-5 * v))[:, [7, 3]] / 2e-5
    assert np.allclose(tl.gene_velocity(flow, vae, ["cell_9", "cell_2000"], ["gene_7", "gene_3"]), expected, rtol=1e-3)


def test_predicted_cells_match_an_unseen_day_and_get_its_labels(trained):
    _, vae, flow = trained
    real = datasets.simulate(6000, times=(0, 5.25, 8))
    real = real[real.obs["day"] == 5.25]
    predicted = tl.predict(flow, vae, 5.25, 2000, library_size=400)
    assert np.allclose(predicted.layers["mean"], vae.decode(predicted.obsm["X_flatscvi"], 400))
    assert np.corrcoef(*(np.log1p(a.X.toarray().mean(axis=0)) for a in (predicted, real)))[0, 1] > 0.99
    assert set(predicted.obs["source_time"]) == {4.5, 6}
    assert set(tl.predict(flow, vae, 5.25, start_time=3).obs["source_time"]) == {3}
    labels = tl.transfer_labels(flow, predicted, "cell_type")["cell_type"].to_numpy()
    source = flow.adata.obs.loc[predicted.obs["source_cell"], "cell_type"].to_numpy()
    committed = (source != "progenitor") & (labels != "progenitor")
    assert committed.mean() > 0.4 and (labels == source)[committed].mean() > 0.95


def test_another_vae_is_refused_but_subsets_and_query_cells_are_not(small):
    other = fit_vae(small.copy(), seed=1, max_epochs=2)
    vae = fit_vae(small[::2].copy(), max_epochs=2)
    for cells in (small[::4].copy(), small[1::2].copy(), small):
        cells.obsm["X_flatscvi"] = vae.get_latent_representation(cells)
        flow = fit_flow(cells, "day", max_epochs=1)
        assert len(tl.driver_genes(flow, vae, "fate")) == 80
        with pytest.raises(ValueError, match="does not give the embedding"):
            tl.predict(flow, other, 2)


@pytest.fixture(scope="module")
def lineages():
    """Two separate lineages, with more cells than landmarks. "up" triples at each step."""
    time = np.repeat([0.0, 1, 2], 2500)
    up = np.tile(np.arange(2500) / 2500, 3) < 3**time / (3**time + 3)
    z = np.column_stack([time, 5.0 * up]) + 0.3 * np.random.default_rng(0).normal(size=(7500, 2))
    adata = as_cells(z, time, type=np.char.add(np.where(up, "up", "down"), time.astype(int).astype(str)), up=up)
    return adata, fit_flow(adata)


def test_transition_tables_say_which_way_they_run(lineages):
    _, flow = lineages
    onward, back = tl.transition_table(flow, "type", 0, 2), tl.transition_table(flow, "type", 2, 1)
    assert (onward.index.name, onward.columns.name) == ("from type at time 0", "to type at time 2")
    assert back.columns.name == "came from type at time 1"
    assert min(onward.loc["up0", "up2"], onward.loc["down0", "down2"], back.loc["up2", "up1"]) > 0.97
    step = tl.cluster_flows(flow, "type")[0, 1].set_index(["from", "to"]).loc["up0", "up1"]
    assert step.tolist() == pytest.approx([0.25, 0.5], abs=0.02)


def test_relatives_stay_in_their_lineage_and_are_weighted_by_growth(lineages):
    adata, flow = lineages
    obs = adata.obs
    assert tl.ancestors(flow, obs["type"] == "down2", 0)[~obs["up"]].sum() > 0.97
    assert tl.descendants(flow, obs.index[obs["time"] == 0], 2)[obs["up"]].sum() == pytest.approx(0.75, abs=0.05)
    between = flow.sample(0.5, relatives_of=obs["type"] == "up2")
    assert between.mean(axis=0) == pytest.approx([0.5, 5], abs=0.15)
    with pytest.raises(ValueError, match="tl.ancestors"):
        tl.descendants(flow, obs["time"] == 2, 0)


def test_trends_pass_through_the_data_and_part_by_lineage(trained):
    adata, vae, flow = trained
    genes = adata.var_names[adata.var["driver"] == "A"]
    a, b = (tl.gene_trends(flow, vae, genes, "cell_type", fate, 9).sum(axis=1) for fate in "AB")
    observed = tl.observed_trends(flow, vae, genes).sum(axis=1)
    assert np.allclose(tl.gene_trends(flow, vae, genes, times=observed.index).sum(axis=1), observed, rtol=0.1)
    final = adata[(adata.obs["day"] == 8) & (adata.obs["cell_type"] == "A")].to_df()
    expected = vae.reference_library_size * (final[genes].sum(axis=1) / final.sum(axis=1)).mean()
    assert tl.observed_trends(flow, vae, genes, "cell_type", "A").loc[8].sum() == pytest.approx(expected, rel=1e-4)
    assert a[7] / b[7] > max(2.5, 2 * a[0] / b[0])  # A's ancestors lean a little towards it from the start


def test_a_drivers_knock_out_lowers_its_fate_and_a_bystanders_does_not(trained):
    adata, vae, flow = trained
    drivers, others = (adata.var_names[adata.var["driver"] == kind][:10] for kind in ("A", "none"))
    down, up, none = (
        tl.perturb(flow, vae, "cell_type", **change)["A"].mean()
        for change in ({"knock_out": drivers}, {"overexpress": drivers}, {"knock_out": others})
    )
    assert down < -0.04 and up > 0.04 and abs(none) < 0.015


def test_arms_are_compared_over_samples(trained_arms):
    adata, vae, flow = trained_arms
    fates = tl.compare_fates(flow, "cell_type", "control").set_index(["time", "fate"])
    shares = adata.obs.query("day == 8").eval("a = cell_type == 'A'").groupby("sample", observed=True)["a"].mean()
    interval = stats.ttest_ind(
        shares.filter(like="treated"), shares.filter(like="control"), equal_var=False
    ).confidence_interval()
    assert fates.loc[(8, "A"), ["low", "high"]].tolist() == pytest.approx(interval) and interval.low > 0
    assert fates.loc[(5, "A"), "low"] > 0 and 0 not in fates.index.get_level_values("time")
    gene = adata.var_names[adata.var["driver"] == "B"][0]
    assert tl.compare_trends(flow, vae, "control", [gene]).query("time == 8")["high"].item() < 0
    first = adata.obs_names[adata.obs["day"] == 0]
    control, treated = (
        tl.fate_probabilities(flow, "cell_type", condition=c)["A"][first].mean() for c in flow.conditions
    )
    assert treated - control == pytest.approx(fates.loc[(8, "A"), "difference"], abs=0.06)


def test_intervals_hold_their_level_and_say_when_samples_are_too_few():
    a, b = (
        pd.DataFrame(x, index=list(names))
        for x, names in zip(np.random.default_rng(0).normal(size=(2, 4, 2000)), ("abcd", "efgh"), strict=True)
    )
    for other in (b, b.set_axis(a.index)):
        table = difference_of_means(a, other)
        assert 0.02 < ((table["low"] > 0) | (table["high"] < 0)).mean() < 0.07
    few = difference_of_means(a[:2], b)
    assert few["low"].isna().all() and "too few samples" in few["note"][0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["velocity", "real_time"])
def test_cellrank_finds_both_fates(trained, kind):
    cellrank = pytest.importorskip("cellrank")
    adata = trained[0][::3].copy()
    estimator = cellrank.estimators.GPCCA(tl.cellrank_kernel(fit_flow(adata, "day"), kind))
    estimator.compute_schur(6, method="brandts").compute_macrostates(2, cluster_key="cell_type")
    estimator.set_terminal_states().compute_fate_probabilities(
        use_petsc=False, solver="direct", show_progress_bar=False
    )
    assert set(estimator.terminal_states.cat.categories) == {"A", "B"}
    assert np.corrcoef(estimator.fate_probabilities["A"].X[:, 0], adata.obs["fate_probability"])[0, 1] > 0.8
    if kind == "real_time":
        estimator.compute_macrostates(3, cluster_key="cell_type").predict_terminal_states().predict_initial_states()
        assert set(estimator.terminal_states.cat.categories) == {"A", "B"}
        assert set(adata.obs["day"][estimator.initial_states.notna()]) == {0}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_velocity_kernel_is_the_one_that_scanpy_and_cellrank_would_make(trained):
    cellrank = pytest.importorskip("cellrank")
    kernel = tl.cellrank_kernel(fit_flow(trained[0][::6].copy(), "day", max_epochs=1))
    plain = kernel.adata.copy()
    sc.pp.neighbors(plain, 30, use="obsm.X_flatscvi", transformer="sklearn", method="gauss")
    for name in ("distances", "connectivities"):
        assert abs(kernel.adata.obsp[name] - plain.obsp[name]).max() < 1e-5
    expected = cellrank.kernels.VelocityKernel(plain, attr="obsm", xkey="X_flatscvi", vkey="velocity_flatscvi")
    expected.compute_transition_matrix(similarity="cosine", show_progress_bar=False)
    assert abs(kernel.transition_matrix - expected.transition_matrix).max() < 1e-6


@pytest.mark.slow
def test_the_main_job_on_real_cells(data_dir):
    adata = ad.read_h5ad(data_dir / "mesc_ra_semrau2017.h5ad")
    results = tl.holdout(adata, "time", [36], ["flat", "previous"])
    energy = tl.summarize_holdout(results).table.loc["all", "mean"]
    assert energy["flat"] < 0.7 * energy["previous"]

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from fitting import as_cells, fit_flow, fit_vae
from scipy import sparse

from flatscvi import datasets, pl, tl
from flatscvi.expression import log_residual
from flatscvi.prediction._intervals import half_width


def observed(adata, vae):
    counts = adata.X.toarray()
    return vae.reference_library_size * (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0)


@pytest.fixture(scope="module")
def without_day_4():
    whole = datasets.simulate(3500, 200, (0, 1.5, 3, 4, 5, 6.5, 8), depth=800)
    adata = whole[whole.obs["day"] != 4].copy()
    vae = fit_vae(adata, max_epochs=60, time_key="day")
    return whole[whole.obs["day"] == 4], vae, fit_flow(adata, "day", sample_key="sample")


@pytest.mark.parametrize("who", [{}, {"fate": "A"}, {"cluster": "progenitor"}])
def test_intervals_hold_a_left_out_sample_s_means(without_day_4, who):
    held, vae, flow = without_day_4
    for name, label in who.items():
        held = held[held.obs["fate" if name == "fate" else "cell_type"] == label]
    real, widths = observed(held, vae), []
    for level, least, most in ((0.5, 0.35, 0.75), (0.9, 0.8, 0.99)):
        table = tl.predict_expression(flow, vae, 4, level, cluster_key="cell_type" if who else None, **who)
        assert least < ((table["low"] <= real) & (real <= table["high"])).mean() < most
        widths.append(table["high"] - table["low"])
    assert (widths[0] < widths[1]).all() and np.median(widths[1] / table["mean"]) < 0.6


def test_trends_cells_and_the_plot_agree_with_the_table(without_day_4):
    _, vae, flow = without_day_4
    table, band = tl.predict_expression(flow, vae, 4), tl.gene_trends(flow, vae, times=[3, 4], n_cells=2000, level=0.9)
    assert np.allclose(pd.concat([frame.loc[4] for frame in band], axis=1), table)
    assert np.median(np.abs(np.log(tl.predict(flow, vae, 4, 4000).X.mean(axis=0).A1 / table["mean"]))) < 0.03
    assert (band.high - band.low).mean(axis=1).is_monotonic_increasing  # an observed time is surer
    ax = pl.gene_trends(tl.gene_trends(flow, vae, ["gene_0"], times=[3, 4], n_cells=2000, level=0.9))[0]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(band.high["gene_0"].max())


def test_half_widths_match_known_shifts():
    rng, times, none = np.random.default_rng(0), np.arange(9.0), np.zeros((8, 4000))
    roots = 5 + 0.3 * rng.normal(size=(9, 4000))
    seen = np.arange(9) != 4
    width = half_width(times[seen], roots[seen], none, none, time=4, level=0.9, has_replicates=False)
    assert np.mean(np.abs(roots[4] - (roots[3] + roots[5]) / 2) < width) == pytest.approx(0.88, abs=0.04)


def test_replicates_that_disagree_widen_an_observed_time_s_interval():
    rng, day, sample = np.random.default_rng(0), np.repeat([0, 1, 2, 3], 400), np.tile([0, 1, 2, 3], 400)
    effects = 0.5 * rng.normal(size=(4, 60))[sample] * (day == 1)[:, None]
    adata = ad.AnnData(rng.poisson(10 * np.exp(effects + 0.1 * day[:, None] * rng.normal(size=60))), obs={"day": day})
    adata.obs["sample"] = sample
    vae = fit_vae(adata, max_epochs=20, time_key="day")
    flow = fit_flow(adata, "day", max_epochs=1, sample_key="sample")
    _, low, high = tl.gene_trends(flow, vae, times=[1, 3], level=0.9)
    assert (high - low).loc[1].median() > 3 * (high - low).loc[3].median()


def test_two_time_points_give_no_interval(small):
    adata = small[small.obs["day"] != 1].copy()
    vae = fit_vae(adata, max_epochs=2)
    with pytest.warns(UserWarning, match="No interval is possible"):
        table = tl.predict_expression(fit_flow(adata, "day", max_epochs=1), vae, 1)
    assert table["mean"].sum() == pytest.approx(vae.reference_library_size, rel=1e-3) and table["low"].isna().all()


def test_a_residual_keeps_a_misfit_and_drops_noise():
    shares = np.full(200, 1 / 200)
    true = np.append(3 * shares[0], shares[1:] * 197 / 199)
    counts = sparse.csr_matrix(np.random.default_rng(0).multinomial(400, true, size=100).astype(np.float32))
    found = log_residual(counts, np.full(100, 400), np.tile(shares, (100, 1)).astype(np.float32))
    assert found[0] == pytest.approx(np.log(3), abs=0.1) and np.median(np.abs(found[1:])) == 0


def test_a_time_aware_model_decodes_what_is_particular_to_a_time_point():
    adata = datasets.simulate(900, 60, (0, 4, 8), depth=600)
    counts, rare = adata.X.toarray(), adata.X.mean(axis=0).argmin()
    counts[:, rare] += np.random.default_rng(0).poisson(0.5 * (adata.obs["day"] == 4))
    adata.X = sparse.csr_matrix(counts)
    vae = fit_vae(adata, max_epochs=5, time_key="day")  # too short for the decoder to learn it
    flow, real = fit_flow(adata, "day", max_epochs=1), observed(adata[adata.obs["day"] == 4], vae)[rare]
    assert vae.decode(flow.sample(4)).mean(axis=0)[rare] < 0.7 * real
    assert tl.predict(flow, vae, 4, 3000).X[:, rare].mean() == pytest.approx(real, rel=0.12)


@pytest.mark.parametrize(("jitter", "spreads"), [(0.0, False), (0.3, True)])
def test_cells_keep_their_own_pace_only_if_the_time_points_show_that_they_do(jitter, spreads):
    rng, time = np.random.default_rng(0), np.repeat(np.arange(5.0), 500)
    progress = time + jitter * np.array([0, 1, -1, 1, 0])[time.astype(int)]
    flow = fit_flow(as_cells(progress[:, None] * [1, 0] + 0.1 * rng.normal(size=(2500, 2)), time))
    z = flow.sample(0.5, 2000)
    assert (z[:, 0].std() > 0.25) if spreads else (z[:, 0].std() < 0.115)
    assert z[:, 1].std() == pytest.approx(0.1, abs=0.015) and abs(z[:, 0].mean() - (0.5 + jitter / 2)) < 0.12


def test_extrapolation_slows_down_and_stops_after_one_gap():
    time = np.repeat([0.0, 2, 4, 6], 300)
    flow = fit_flow(as_cells(time[:, None] * [1, -1] + 0.2 * np.random.default_rng(0).normal(size=(1200, 2)), time))
    for asked, reached in ((6.2, 6.19), (7, 6.75), (8, 7)):
        assert flow.sample(asked, extrapolate=True).mean(axis=0) == pytest.approx([reached, -reached], abs=0.05)
    for options in ({"time": 6.2}, {"time": 8.1, "extrapolate": True}, {"time": -1, "extrapolate": True}):
        with pytest.raises(ValueError, match="`extrapolate=True`.* to 8, and no further"):
            flow.sample(**options)


def test_intervals_widen_beyond_the_last_time(without_day_4):
    _, vae, flow = without_day_4
    mean, low, high = tl.gene_trends(flow, vae, times=[8, 8.5, 9.5], level=0.9, extrapolate=True)
    widths = ((high - low) / mean).median(axis=1)
    assert widths.is_monotonic_increasing and widths[9.5] > 1.5 * widths[8]
    assert tl.gene_trends(flow, vae, ["gene_0"], times=3, extrapolate=True).index[-1] == 9.5


def test_holdout_scores_intervals_and_the_last_time_point():
    adata = datasets.simulate(2000, 100, (0, 2, 4, 6, 8), depth=800)
    methods = [{"flat": {"vae_train": {"max_epochs": 60}}}, "mixture"]
    summary = tl.summarize_holdout(tl.holdout(adata, "day", [4], methods, extrapolate=True, progress=False))
    last = summary.table.loc["last time point"]
    assert (
        set(last.index) == {"flat", "previous", "noise_floor"} and last["mean"]["flat"] < 0.9 * last["mean"]["previous"]
    )
    assert 0.8 < summary.table.loc[("all", "flat"), "coverage"] <= 1 and 0 < last["width"]["flat"] < 1
    assert "beats assuming that nothing changes" in summary.verdict and "90% intervals held" in summary.verdict

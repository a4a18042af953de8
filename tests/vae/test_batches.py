import anndata as ad
import numpy as np
import pytest
import scvi
from fitting import fit_flow, fit_vae
from overlaps import development_kept, staggered
from scipy import sparse
from scipy.stats import median_abs_deviation
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from flatscvi import FlatSCVI, LatentFlowModel, datasets, tl
from flatscvi.experiment import _origin
from flatscvi.training import CellLoader


def course(effect):
    return staggered(datasets.simulate(1500, 120, (0, 2, 4, 6, 8), depth=1200), effect)


@pytest.fixture(scope="module", params=[0, 0.5])
def aware(request):
    adata = course(request.param)
    vae = fit_vae(adata, max_epochs=80, batch_key="batch", time_key="day")
    return adata, vae, fit_flow(adata, "day", max_epochs=2)


def test_staggered_batches_keep_the_development_and_mix(aware):
    found = development_kept(*aware)
    assert 0.85 < found["log fold changes kept"] < 1.15 and found["mixing"] > 0.9


def test_observed_trends_are_in_the_batch_of_the_model_s(aware):
    adata, vae, flow = aware

    def change(counts):
        shares = counts.toarray() / counts.sum(axis=1).A
        return np.log(shares[adata.obs["day"] == 8].mean(axis=0) / shares[adata.obs["day"] == 0].mean(axis=0))

    truth, common = change(adata.layers["clean"]), adata.X.mean(axis=0).A1 > 3
    uncorrected = median_abs_deviation(
        (change(adata.X) - truth)[common]
    )  # shares in any one batch differ by a constant
    for trend in (tl.observed_trends(flow, vae), tl.gene_trends(flow, vae, times=[0, 8])):
        assert median_abs_deviation((np.log(trend.loc[8] / trend.loc[0]) - truth)[common]) < max(
            0.15, 0.6 * uncorrected
        )


def test_a_time_aware_model_needs_no_time_after_training(aware, tmp_path):
    adata, vae, flow = aware
    bare = ad.AnnData(adata.X, obs=adata.obs[["batch"]].copy(), var=adata.var)
    vae.save(tmp_path / "vae")
    loaded = FlatSCVI.load(tmp_path / "vae", bare)
    assert np.allclose(loaded.get_latent_representation(), adata.obsm["X_flatscvi"], atol=1e-4)
    assert np.array_equal(tl.predict(flow, loaded, 3).layers["mean"], tl.predict(flow, vae, 3).layers["mean"])
    with pytest.raises(KeyError, match="no column 'day'"):
        loaded.train(1)

    batch = CellLoader(vae.adata_manager, np.arange(adata.n_obs), 128).sample(vae.device)
    ours = np.mean([sum(vae.module.sparse_elbo(batch)[:2]).item() for _ in range(5)])
    elbo = float(vae.get_elbo())
    assert ours == pytest.approx(-elbo, rel=2e-3)  # scvi-tools' own pass has the offsets too
    assert elbo < vae.get_marginal_ll(n_mc_samples=50) < elbo + 10

    query = bare[::3].copy()
    query.obs["batch"] = "new"
    mapped = FlatSCVI.load_query_data(query, tmp_path / "vae")
    mapped.train(3, enable_progress_bar=False)
    assert np.allclose(mapped.get_latent_representation(), adata.obsm["X_flatscvi"][::3], atol=1e-3)
    assert np.allclose(
        mapped.decode(z := adata.obsm["X_flatscvi"][:5], transform_batch="2"),
        vae.decode(z, transform_batch="2"),
        rtol=1e-3,
    )

    loaded.adata.obsm["m"], loaded.adata.obsm["v"] = loaded.get_latent_representation(return_dist=True)
    loaded.minify_adata(use_latent_qzm_key="m", use_latent_qzv_key="v")
    found, expected = (model.get_normalized_expression(n_samples=10).mean() for model in (loaded, vae))
    assert np.allclose(found, expected, rtol=0.05)


def test_the_flow_refuses_an_embedding_that_lost_time_whichever_model_was_set_up_last(tmp_path, monkeypatch):
    adata = course(0.5)
    fit_vae(adata, max_epochs=80, batch_key="batch")
    adata.obsm["erased"] = adata.obsm["X_flatscvi"]
    fit_vae(adata, max_epochs=10)
    elsewhere = ad.AnnData(obs=adata.obs[["day", "batch"]], obsm={"erased": adata.obsm["erased"]})
    with pytest.raises(ValueError, match="erased development.*Pass `time_key`"):
        LatentFlowModel.setup_anndata(elsewhere, "day", "erased")

    adata.obs["plate"] = adata.obs["day"].astype(str)
    scvi.model.SCVI.setup_anndata(adata, batch_key="plate")
    adata[::2].copy().write_h5ad(tmp_path / "data.h5ad")
    monkeypatch.setattr(_origin, "_RECENT", [])  # as in another process
    adata = ad.read_h5ad(tmp_path / "data.h5ad")
    LatentFlowModel.setup_anndata(adata, "day")
    with pytest.raises(ValueError, match="erased development"):
        LatentFlowModel.setup_anndata(adata, "day", "erased")


@pytest.mark.parametrize("time_key", [None, "day"])
def test_five_stray_cells_do_not_make_a_design(time_key):
    adata = datasets.simulate(600, 20, (0, 1, 3))
    adata.obs["plate"] = adata.obs["day"].astype(str).where(np.arange(600) >= 5, "1.0")
    fit_vae(adata, max_epochs=1, batch_key="plate", time_key=time_key)
    with pytest.raises(ValueError, match="belongs to one time point, but for a few cells"):
        LatentFlowModel.setup_anndata(adata, "day")


def test_an_interval_that_no_batch_spans_keeps_its_change_or_is_refused():
    adata = datasets.simulate(1200, 100, (0, 2, 6, 8), depth=1000)
    adata.obs["batch"], adata.layers["clean"] = np.where(adata.obs["day"] < 4, "early", "late"), adata.X
    fit_vae(adata, max_epochs=1, batch_key="batch")
    with pytest.raises(ValueError, match="spans the interval after time 2.0.*Pass `time_key`"):
        LatentFlowModel.setup_anndata(adata, "day")
    vae = fit_vae(adata, max_epochs=60, batch_key="batch", time_key="day")
    z = adata.obsm["X_flatscvi"][:5]
    assert np.allclose(vae.decode(z, transform_batch="early"), vae.decode(z, transform_batch="late"), rtol=0.02)


@pytest.mark.parametrize("model", [{}, {"n_layers": 2}, {"n_layers": 2, "deeply_inject_covariates": False}])
def test_covariates_that_only_tell_the_time_learn_nothing(small, model):
    small.obs["plate"], small.obs["hour"] = small.obs["day"].astype(str), 24 * small.obs["day"]
    keys = {"categorical_covariate_keys": ["plate"], "continuous_covariate_keys": ["hour"], "time_key": "day"}
    vae = fit_vae(small, model, max_epochs=5, batch_key="sample", **keys)
    first = vae.module.decoder.covariate_weights(10)[0]  # the hour, two samples, three plates
    assert first[:, [0, 3, 4, 5]].abs().max() == 0 < first[:, 1:3].abs().max()


def test_a_shallow_cell_is_where_it_would_have_been(trained):
    adata, vae, _ = trained
    is_thinned = np.arange(adata.n_obs) % 2 == 1
    counts = np.random.default_rng(0).binomial(adata.X.toarray().astype(int), np.where(is_thinned, 0.1, 1)[:, None])
    z = vae.encode(sparse.csr_matrix(counts))
    assert cross_val_score(LogisticRegression(), z, is_thinned, scoring="roc_auc").mean() < 0.6
    late = (adata.obs["day"] == 8).to_numpy()
    assert np.linalg.norm(z[late & is_thinned].mean(axis=0)) > 0.8 * np.linalg.norm(z[late & ~is_thinned].mean(axis=0))

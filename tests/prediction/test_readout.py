import anndata as ad
import numpy as np
import pytest
from fitting import fit_flow, fit_vae
from hidden import hidden_genes
from overlaps import staggered
from scipy.stats import median_abs_deviation
from sklearn.linear_model import PoissonRegressor

from flatscvi import FlatSCVI, LatentFlowModel, datasets, pp, tl
from flatscvi.expression._readout import _poisson_regression


def half_seen(adata, **keys):
    seen = adata[:, ::2].copy()
    vae = fit_vae(seen, max_epochs=60, time_key="day", **keys)
    adata.obsm["X_flatscvi"] = seen.obsm["X_flatscvi"]
    return adata, vae, fit_flow(adata, "day"), list(adata.var_names[1::2])


@pytest.fixture(scope="module")
def models():
    return half_seen(datasets.simulate(2000, 200, depth=800))


def test_the_regression_is_scikit_learn_s():
    rng = np.random.default_rng(0)
    x, exposure = np.column_stack([np.ones(300), rng.normal(size=(300, 4))]), rng.uniform(1, 5, (300, 1))
    counts = rng.poisson(exposure * np.exp(x @ [[0.5], [1], [-1], [0], [0.3]]))
    oracle = PoissonRegressor(alpha=1 / exposure.sum(), tol=1e-8).fit(
        x[:, 1:], (counts / exposure)[:, 0], exposure[:, 0]
    )
    assert np.allclose(_poisson_regression(x, counts, exposure)[:, 0], [oracle.intercept_, *oracle.coef_], atol=2e-3)


def test_hidden_genes_are_predicted_about_as_well_as_if_they_were_trained_on():
    adata = datasets.simulate(2500, 200, (0, 2, 4, 6, 8), depth=800)
    errors = hidden_genes(adata, "day", 4, adata.var_names[::4], max_epochs=60)
    assert errors["read out"] < 1.2 * errors["trained on"]


def test_any_gene_of_the_flow_s_data_can_be_asked_for(models):
    adata, vae, flow, unseen = models
    true = adata.varm["true_velocity"]
    found = tl.gene_velocity(flow, vae, gene_list=adata.var_names).groupby(adata.obs["day"]).mean().T.to_numpy()
    of_seen, of_unseen = (np.corrcoef(true[k::2].ravel(), found[k::2].ravel())[0, 1] for k in (0, 1))
    assert (
        of_unseen > max(0.85, of_seen - 0.1) and 0.7 < np.polyfit(true[1::2].ravel(), found[1::2].ravel(), 1)[0] < 1.1
    )

    counts = adata.to_df()
    scaled = counts.div(counts.iloc[:, ::2].sum(axis=1), axis=0) * vae.reference_library_size
    observed = tl.observed_trends(flow, vae)
    assert np.allclose(observed, scaled.groupby(adata.obs["day"]).mean(), rtol=1e-4)
    without_vae = tl.observed_trends(flow)
    assert np.allclose(without_vae.sum(axis=1), counts.sum(axis=1).median(), rtol=0.03)

    sets = {"mixed": ["gene_0", *unseen[:5]], "all": unseen}
    trend, single = (
        tl.gene_trends(flow, vae, sets, times=observed.index),
        tl.gene_trends(flow, vae, sets["mixed"], times=observed.index),
    )
    assert np.allclose(trend["mixed"], single.sum(axis=1), rtol=1e-3)
    assert np.allclose(trend["all"], observed[unseen].sum(axis=1), rtol=0.03)

    predicted, real = tl.predict(flow, vae, 8, 3000, gene_list=unseen).to_df(), scaled[unseen][adata.obs["day"] == 8]
    assert np.median((predicted.std() / real.std())[real.mean() > 1]) == pytest.approx(1, abs=0.12)
    assert vae.readout is None and tl.predict(flow, vae, 1, 5).n_vars == 100
    with pytest.raises(ValueError, match="not trained on 'gene_1'.*keep="):
        tl.perturb(flow, vae, "cell_type", "gene_1")


def test_a_read_out_is_saved_and_changes_nothing_else(models, tmp_path):
    adata, original, flow, _ = models
    original.save(tmp_path / "first")
    vae = FlatSCVI.load(tmp_path / "first", original.adata)
    adata.write_h5ad(tmp_path / "data.h5ad")
    vae.fit_readout(backed := ad.read_h5ad(tmp_path / "data.h5ad", "r"))
    vae.save(tmp_path / "vae")
    flow.save(tmp_path / "flow")
    assert b"pandas" not in (tmp_path / "vae/model.pt").read_bytes()
    with pytest.warns(UserWarning, match="could not be checked"):
        predicted = tl.predict(LatentFlowModel.load(tmp_path / "flow"), FlatSCVI.load(tmp_path / "vae"), 5)
    assert predicted.var_names.equals(adata.var_names)
    assert np.allclose(
        predicted.layers["mean"], tl.predict(flow, original, 5, gene_list=adata.var_names).layers["mean"], rtol=1e-3
    )
    assert (predicted[:, ::2].X != tl.predict(flow, original, 5).X).nnz == 0
    loaded = FlatSCVI.load(tmp_path / "vae", backed)
    assert np.allclose(loaded.get_latent_representation(), adata.obsm["X_flatscvi"], atol=1e-5)
    loaded.train(1, enable_progress_bar=False)
    assert loaded.readout is None


def test_unseen_genes_keep_their_development_under_staggered_batches():
    adata = staggered(datasets.simulate(2500, 200, (0, 4, 8), depth=3000), effect=0.5)
    adata, vae, flow, unseen = half_seen(adata, batch_key="batch")

    def change(layer):
        means = adata.to_df(layer)[unseen].groupby(adata.obs["day"]).mean()
        return np.log(means.loc[8] / means.loc[0])[means.min() > 1]

    trend, truth = tl.gene_trends(flow, vae, unseen, times=[0, 8]), change("clean")
    errors = [(found - truth).dropna() for found in (np.log(trend.loc[8] / trend.loc[0]), change(None))]
    assert median_abs_deviation(errors[0]) < 0.5 * median_abs_deviation(errors[1])

    vae.fit_readout(adata)
    query = vae.adata[::5].copy()
    query.obs["batch"] = "new"
    (mapped := FlatSCVI.load_query_data(query, vae)).train(1, enable_progress_bar=False)
    in_new = tl.gene_trends(flow, mapped, unseen, times=[0, 8], transform_batch="new")
    assert median_abs_deviation((np.log(in_new.loc[8] / in_new.loc[0]) - truth).dropna()) < 1.1 * median_abs_deviation(
        errors[0]
    )


def test_selection_keeps_named_genes(small):
    dropped = small.var_names.difference(pp.select_genes(small, 10).var_names)[:2]
    chosen = pp.select_genes(small, 10, keep=dropped)
    assert chosen.n_vars == 12 and dropped.isin(chosen.var_names).all()
    with pytest.raises(KeyError, match="Sftpb"):
        pp.select_genes(small, 10, keep=["Sftpb"])

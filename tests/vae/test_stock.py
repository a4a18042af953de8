import numpy as np
import pytest
import scvi
from fitting import fit_flow

from flatscvi import FlatSCVI, datasets, pl, tl
from flatscvi.training import as_decoder

QUIET = {"enable_progress_bar": False}


def stock(adata, max_epochs=2, model=None, **keys):
    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(adata, **keys)
    vae = scvi.model.SCVI(adata, **model or {})
    vae.train(max_epochs, plan_kwargs={"lr": 1e-2}, **QUIET)
    adata.obsm["X_scVI"] = vae.get_latent_representation()
    return vae


@pytest.fixture(scope="module")
def atlas():
    adata = datasets.simulate(1500, 60, (0, 3, 5, 8), depth=600)
    vae = stock(adata, 40, {"gene_likelihood": "nb"}, layer="counts")
    return adata, vae, fit_flow(adata, "day", latent_key="X_scVI")


def test_every_question_is_answered_with_a_stock_model(atlas):
    adata, vae, flow = atlas
    observed, genes = tl.observed_trends(flow, vae), list(adata.var_names[adata.var["driver"] == "A"])
    change = observed.loc[8] - observed.loc[0]
    trends = tl.gene_trends(flow, vae, times=[0, 8])
    assert np.corrcoef(trends.loc[8] - trends.loc[0], change)[0, 1] > 0.95
    assert np.corrcoef(tl.gene_velocity(flow, vae).mean(), change)[0, 1] > 0.9
    assert np.corrcoef(tl.predict(flow, vae, 5).X.mean(axis=0).A1, observed.loc[5])[0, 1] > 0.98
    assert tl.predict_expression(flow, vae, 4).eval("low <= mean <= high").all()
    assert tl.driver_genes(flow, vae, "cell_type").query("fate == 'A'")["gene"].iloc[0] in genes
    assert tl.perturb(flow, vae, "cell_type", genes)["A"].mean() < -0.02
    assert abs(tl.map_query(flow, vae, adata[adata.obs["day"] == 5].copy())["sample_time"].iloc[0] - 5) < 0.5
    assert len(pl.embedding(adata).collections[0].get_offsets()) == adata.n_obs  # there is no X_flatscvi


@pytest.mark.parametrize("kind", ["zinb", "poisson", "covariates", "scanvi", "minified"])
def test_a_stock_decoder_gives_scvis_own_means(small, kind):
    keys = {"batch_key": "sample", "categorical_covariate_keys": ["fate"], "continuous_covariate_keys": ["age"]}
    small.obs["age"] = (small.obs["age"] - 1000) / 100
    model = {
        "gene_likelihood": kind if kind in ("zinb", "poisson") else "nb",
        "encode_covariates": kind == "covariates",
    }
    vae = stock(small, model=model, **keys if kind == "covariates" else {})
    if kind == "scanvi":
        vae = scvi.model.SCANVI.from_scvi_model(vae, "progenitor", "cell_type")
        vae.train(1, **QUIET)
    z, cells = vae.get_latent_representation(), np.arange(small.n_obs)
    tensors = next(iter(vae._make_data_loader(small, batch_size=small.n_obs)))
    inferred = vae.module.inference(**vae.module._get_inference_input(tensors))
    given = vae.module._get_generative_input(tensors, inferred | {"z": inferred["qz"].loc})
    expected = vae.module.generative(**given)["px"].mean.numpy(force=True)
    if kind == "minified":
        small.obsm["X_latent_qzm"], small.obsm["X_latent_qzv"] = vae.get_latent_representation(return_dist=True)
        vae.minify_adata()
    decoder, sizes = as_decoder(vae), expected.sum(axis=1)
    assert np.allclose(decoder.encode(small.X, cells), z, atol=1e-4)
    assert np.allclose(decoder.decode(z, sizes, covariates_of=cells), expected, rtol=1e-3)
    drawn = decoder.decode(z, sizes, covariates_of=cells, sample_counts=True)
    assert drawn.sum() == pytest.approx(expected.sum(), rel=0.15)


def test_an_embedding_without_a_decoder_says_what_it_can_answer(atlas):
    adata, _, flow = atlas
    with pytest.raises(ValueError, match="work on any embedding"):
        tl.predict(flow, None, 4)
    assert tl.observed_trends(flow).shape == (4, adata.n_vars)


def test_a_taken_over_model_starts_from_scvis_encoder_and_ends_flat(atlas):
    adata, vae, _ = atlas
    flat = FlatSCVI.from_scvi_model(vae, adata.copy(), time_key="day")
    assert flat.get_setup_arg("layer") == "counts"
    weights = (model.module.z_encoder.mean_encoder.weight for model in (flat, vae))
    assert np.array_equal(*(weight.numpy(force=True) for weight in weights))
    flat.train(**QUIET)
    assert flat.get_geometry()["condition_number"].median() <= 2
    assert flat.get_elbo() > 1.01 * vae.get_elbo()
    assert np.array_equal(vae.get_latent_representation(), adata.obsm["X_scVI"])
    with pytest.raises(ValueError, match="architecture"):
        FlatSCVI.from_scvi_model(vae, n_latent=3)


def test_a_taken_over_model_keeps_batches_and_covariates(small, tmp_path):
    keys = {
        "batch_key": "sample",
        "categorical_covariate_keys": ["fate"],
        "continuous_covariate_keys": ["fate_probability"],
    }
    vae = stock(small, model={"n_layers": 2, "encode_covariates": True, "dispersion": "gene-batch"}, **keys)
    flat = FlatSCVI.from_scvi_model(vae)
    flat.train(2, **QUIET)
    flat.save(tmp_path)
    assert all(flat.get_setup_arg(key) == value for key, value in keys.items())
    assert np.allclose(FlatSCVI.load(tmp_path, small).get_latent_representation(), flat.get_latent_representation())

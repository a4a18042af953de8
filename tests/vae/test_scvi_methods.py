import numpy as np
import pytest
from fitting import fit_vae
from scipy import sparse

from flatscvi import FlatSCVI


def test_history_shows_a_finished_warm_up_and_a_falling_loss(trained):
    history = trained[1].history
    assert history["kl_weight"].iloc[0, 0] < 0.1 and history["kl_weight"].iloc[-1, 0] == 1
    for key in ("elbo_validation", "flatness_penalty_train"):
        assert history[key].iloc[-1, 0] < history[key].iloc[0, 0]
    assert np.isclose(history["alpha"]["alpha"], trained[1].alpha).any()
    held = trained[1].validation_indices
    assert -trained[1].get_elbo(indices=held).item() == pytest.approx(
        history["elbo_validation"].min().item(), rel=0.005
    )


def test_differential_expression_finds_the_drivers(trained):
    adata, vae, _ = trained
    table = vae.differential_expression(groupby="cell_type", group1="A", group2="B", mode="change", silent=True)
    assert (adata.var["driver"][table.query("raw_mean1 > 0.5").nlargest(10, "lfc_mean").index] == "A").all()


@pytest.mark.parametrize("likelihood", ["nb", "poisson"])
def test_expression_accessors_agree_with_the_data(small, likelihood):
    small.X = sparse.csr_array(small.X)
    FlatSCVI.setup_anndata(small)
    vae, means = FlatSCVI(small, gene_likelihood=likelihood), small.X.toarray().mean(axis=0)
    vae.train(150, train_size=1.0, enable_progress_bar=False)
    for found in (
        vae.get_normalized_expression(library_size="latent").to_numpy(),
        vae.posterior_predictive_sample(n_samples=20).todense().mean(axis=-1),
        vae.get_likelihood_parameters()["mean"],
    ):
        assert np.abs(found.mean(axis=0) - means).sum() < 0.1 * means.sum()
    table = vae.differential_expression(idx1=np.arange(20), idx2=np.arange(220, 240), weights="importance", silent=True)
    assert np.allclose(table["raw_mean1"][small.var_names], small.X[:20].toarray().mean(axis=0))
    assert np.isfinite(table["bayes_factor"]).all()


def test_a_batch_effect_is_decoded_where_it_is_asked_for(small):
    x, second = small.X.toarray(), np.arange(240) % 3 == 0
    x[second, 0] += 60
    small.X, small.obs["lab"] = x, np.where(second, "b", "a")
    vae = fit_vae(small, max_epochs=150, batch_key="lab")
    z = small.obsm["X_flatscvi"]
    assert np.array_equal(vae.decode(z), vae.decode(z, transform_batch="a"))
    assert vae.decode(z, transform_batch="b")[:, 0].mean() > 2 * vae.decode(z)[:, 0].mean()
    with pytest.raises(ValueError, match="transform_batch"):
        vae.decode(z, transform_batch="c")


def test_query_mapping_learns_the_new_batch_and_keeps_the_reference(small, tmp_path):
    reference = fit_vae(small, {"encode_covariates": True}, max_epochs=10, batch_key="sample")
    reference.save(tmp_path / "reference")
    query = small[::2].copy()
    query.obs["sample"] = "new"
    model = FlatSCVI.load_query_data(query, tmp_path / "reference")
    before = model.module.decoder.px_decoder.fc_layers[0][0].weight.clone()
    model.train(5, enable_progress_bar=False)
    assert not before.equal(model.module.decoder.px_decoder.fc_layers[0][0].weight.to(before))
    z = model.get_latent_representation(small.copy())
    assert np.allclose(z, small.obsm["X_flatscvi"], atol=1e-5)
    assert np.allclose(model.decode(z), reference.decode(z), rtol=1e-4) and model.alpha == reference.alpha

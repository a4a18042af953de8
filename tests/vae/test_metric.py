import numpy as np
import pytest
import torch
from fitting import fit_vae
from scipy import stats

from flatscvi import FlatSCVI, datasets
from flatscvi.training import CellLoader
from flatscvi.vae._module import BATCH, CATEGORICAL, CONTINUOUS, LABELS
from flatscvi.vae._sparse import is_sparse
from flatscvi.vae._thinning import thinned

COVARIATES = {"batch_key": "sample", "categorical_covariate_keys": ["fate"], "continuous_covariate_keys": ["age"]}
OPTIONS = [
    ({}, {}),
    ({"gene_likelihood": "poisson", "n_latent": 1}, {}),
    ({"n_layers": 3, "dispersion": "gene-batch", "encode_covariates": True}, COVARIATES),
    ({"n_layers": 2, "deeply_inject_covariates": False, "flatness": "absolute"}, COVARIATES),
    ({"dispersion": "gene-label", "flatness_weight": 0}, {"labels_key": "cell_type"}),
]


def stretched(adata, model=None, **keys):
    vae = fit_vae(adata, model, max_epochs=3, **keys)
    vae.module.log_scale.data.copy_(torch.linspace(-1.5, 1.5, vae.module.n_latent))
    return vae


@pytest.mark.parametrize(("model", "keys"), OPTIONS)
def test_the_metric_is_equation_16_and_the_hessian_of_the_kl_divergence(small, model, keys):
    vae, cell = stretched(small, model, **keys), 200
    found = vae.get_pullback_metric(indices=[cell])[0]
    z = torch.tensor(vae.get_latent_representation(indices=[cell])[0]).double()
    with torch.inference_mode():
        assert np.array_equal(vae.get_pullback_metric(indices=[cell])[0], found)
    assert np.allclose(vae.get_pullback_metric(indices=[3, cell, 1])[1], found, rtol=1e-4, atol=1e-6 * found.max())

    vae.to_device("cpu")
    module, context = vae.module.double(), vae._covariates(None, [cell])
    module.px_r.data = module.px_r.data.float()  # scvi-tools picks dispersions with a float32 matrix

    def likelihood(point):  # through scvi-tools' own generative process
        covariates = {"cont_covs": context.get(CONTINUOUS), "cat_covs": context.get(CATEGORICAL), "y": context[LABELS]}
        return module.generative(point[None] / module.scale, module.library_size.log(), context[BATCH], **covariates)[
            "px"
        ]

    mu, theta = likelihood(z).mu[0].detach(), likelihood(z).theta[0].detach()
    jacobian = torch.func.jacrev(lambda point: likelihood(point).mu[0])(z).detach()
    assert np.allclose(
        jacobian.T @ (jacobian / (mu + mu**2 / theta)[:, None]), found, rtol=1e-6, atol=1e-9 * found.max()
    )

    def divergence(point):
        other = likelihood(point).mu[0]
        rest = mu - other if theta.isinf().all() else (mu + theta) * ((mu + theta) / (other + theta)).log()
        return (mu * (mu / other).log() - rest).sum()

    assert np.allclose(torch.autograd.functional.hessian(divergence, z), found, rtol=1e-6, atol=1e-9 * found.max())


@pytest.mark.parametrize(("model", "keys"), OPTIONS)
def test_the_sparse_loss_has_the_value_and_gradient_of_scvis(small, model, keys):
    vae = stretched(small, model, **keys)
    module, batch = vae.module, CellLoader(vae.adata_manager, np.arange(240), 240).sample(vae.device)
    parameters = [p for name, p in module.named_parameters() if p.requires_grad and "log_" not in name]
    torch.manual_seed(0)
    ours = sum(module.sparse_elbo(batch)[:2])
    torch.manual_seed(0)
    theirs = module(batch[0].covariates | {"X": batch[0].dense(batch[0].counts, 40)})[2].loss
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    for a, b in zip(torch.autograd.grad(ours, parameters), torch.autograd.grad(theirs, parameters), strict=True):
        assert (a - b).norm() <= 2e-3 * b.norm() + 1e-5


@pytest.mark.parametrize("options", [{}, {"n_layers": 2, "use_layer_norm": "encoder"}])
def test_an_encoder_makes_the_same_of_a_list_of_counts_as_of_their_matrix(options):
    adata = datasets.simulate(60, 300, depth=40)
    vae = fit_vae(adata, options, max_epochs=1)
    vae.to_device("cpu")
    (batch,), encoder = CellLoader(vae.adata_manager, np.arange(60), 60).sample("cpu"), vae.module.z_encoder
    batch = batch._replace(counts=batch.counts * (batch.cells != 7))  # as if thinning had emptied a cell
    assert is_sparse(batch, 300)
    found = []
    for counts in (batch, batch.dense(batch.counts, 300)):
        mean, variance = vae.module._posterior([counts], batch.covariates)
        found.append([mean, variance, *torch.autograd.grad((mean * variance).sum(), list(encoder.parameters()))])
    assert all(torch.allclose(a, b, rtol=1e-4, atol=1e-4) for a, b in zip(*found, strict=True))


def test_axis_scales_change_neither_the_marginal_likelihood_nor_minified_decoding(small):
    vae = fit_vae(small, max_epochs=3)

    def seeded(method, **kwargs):
        torch.manual_seed(0)
        return method(**kwargs)

    before = seeded(vae.get_marginal_ll, n_mc_samples=10)
    vae.module.log_scale.data.copy_(torch.linspace(-2, 2, 10))
    assert seeded(vae.get_marginal_ll, n_mc_samples=10) == before
    full, (mean, variance) = seeded(vae.get_normalized_expression), vae.get_latent_representation(return_dist=True)
    assert ((vae.get_latent_representation(give_mean=False) - mean) ** 2 / variance).mean() == pytest.approx(1, abs=0.1)
    small.obsm["X_latent_qzm"], small.obsm["X_latent_qzv"] = mean, variance
    vae.minify_adata()
    assert vae.adata.X.nnz == 0
    assert np.allclose(seeded(vae.get_normalized_expression), full, rtol=1e-3)
    assert np.allclose(vae.get_latent_representation(), mean, atol=1e-5)


def test_the_default_space_is_flat(trained):
    adata, vae, _ = trained
    summary = vae.get_flatness_summary()
    assert summary["condition_number"] < 2 and summary["geodesic_spearman"] > 0.99
    assert summary["geodesic_ratio"] == pytest.approx(1, abs=0.1)
    plain = fit_vae(adata.copy(), {"flatness_weight": 0}, max_epochs=30)
    assert summary["vor"] < plain.get_geometry()["vor"].mean() / 5
    assert plain.alpha == pytest.approx(np.linalg.eigvalsh(plain.get_pullback_metric()).mean(), rel=0.05)


def test_a_short_geodesic_has_the_length_that_the_metric_gives(trained):
    adata, vae, _ = trained
    z, step = adata.obsm["X_flatscvi"][:5], 0.05 * np.random.default_rng(0).normal(size=(5, 10))
    expected = np.sqrt(np.einsum("ni,nij,nj->n", step, vae.get_pullback_metric(z=z + step / 2), step))
    with torch.inference_mode():
        assert np.allclose(vae.get_geodesic_distance(z, z + step), expected, rtol=5e-3)
    assert np.allclose(vae.get_geodesic(z, z[::-1])[:, [0, -1]], np.stack([z, z[::-1]], axis=1), atol=1e-5)


def test_decoded_counts_follow_the_likelihood(trained):
    adata, vae, _ = trained
    z = adata.obsm["X_flatscvi"][:1].repeat(5000, axis=0)
    mean, theta = vae.decode(z[:1], 2000)[0], vae.module.px_r.exp().numpy(force=True)
    counts = vae.decode(z, 2000, sample_counts=True)
    assert mean.sum() == pytest.approx(2000, rel=1e-4)
    assert np.abs((counts == 0).mean(axis=0) - stats.nbinom.pmf(0, theta, theta / (theta + mean))).max() < 0.03
    assert np.median(counts.var(axis=0) / (mean + mean**2 / theta)) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    "option",
    [
        {"gene_likelihood": "zinb"},
        {"dispersion": "gene-cell"},
        {"latent_distribution": "ln"},
        {"use_batch_norm": "both"},
    ],
)
def test_options_that_break_the_metric_are_refused(small, option):
    FlatSCVI.setup_anndata(small)
    with pytest.raises(ValueError, match="metric"):
        FlatSCVI(small, **option)


@pytest.mark.parametrize(("count", "kept"), [(1, 0.05), (3, 0.5), (8, 0.9), (40, 0.2), (5, 1.0)])
def test_thinned_counts_are_binomial(count, kept):
    drawn = thinned(torch.full((200_000,), float(count)), torch.full((200_000,), kept)).long()
    shares = drawn.bincount(minlength=count + 1).numpy() / len(drawn)
    assert np.abs(shares - stats.binom.pmf(range(count + 1), count, kept)).max() < 0.01

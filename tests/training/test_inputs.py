import anndata as ad
import numpy as np
import pytest
import scvi
import torch
from fitting import fit_flow, fit_vae
from scipy import sparse

from flatscvi import FlatSCVI, tl
from flatscvi.training import CellLoader, _loader


def backed(adata, path):
    adata.write_h5ad(path)
    return ad.read_h5ad(path, backed="r")


@pytest.mark.parametrize("buffer", [2**24, 2000])
def test_every_storage_gives_the_same_model(small, tmp_path, monkeypatch, buffer):
    monkeypatch.setattr(_loader, "BUFFER_VALUES", buffer)
    x, rows = small.X.toarray(), [9, 2, 5, 2]
    expected = fit_vae(small, max_epochs=2, layer="counts").get_latent_representation()
    forms = [x, np.asfortranarray(x, np.float64), x.astype(np.uint16), x.astype(np.float16)]
    forms += [sparse.csc_matrix(x), sparse.csr_array(x.astype(np.int64)), sparse.csc_array(x)]
    data = [ad.AnnData(form) for form in forms]
    data += [backed(ad.AnnData(form), tmp_path / f"{k}.h5ad") for k, form in enumerate([x, small.X, small.X.tocsc()])]
    for adata in data:
        assert np.allclose(
            fit_vae(adata, max_epochs=2).get_latent_representation(indices=rows), expected[rows], atol=1e-5
        )


def test_a_streamed_epoch_serves_each_cell_once_across_processes(small, monkeypatch):
    monkeypatch.setattr(_loader, "BUFFER_VALUES", 1500)
    monkeypatch.setattr(_loader, "RUNS_PER_BUFFER", 8)
    FlatSCVI.setup_anndata(small)
    loader = CellLoader(FlatSCVI(small).adata_manager, np.arange(1, 240), 16)
    shares = [list(loader.batches(np.random.default_rng(0), torch.device("cpu"), rank, 2)) for rank in (0, 1)]
    assert len(shares[0]) == len(shares[1]) == loader.n_batches(2)
    served = np.vstack([batch.dense(batch.counts, 40) for share in shares for (batch,) in share])
    assert sorted(served.tolist()) == sorted(small.X[1:].toarray().tolist())


def test_a_view_gets_scvis_advice(small):
    with pytest.raises(ValueError, match=r"copy\(\)"):
        FlatSCVI.setup_anndata(small[:100])


def awkward(kind):
    rng = np.random.default_rng(0)
    n_cells, n_genes = {"50 cells": (50, 30), "30,000 genes": (60, 30_000), "last batch of one": (129, 30)}.get(
        kind, (90, 30)
    )
    depth = np.geomspace(50, 1e6, n_cells)[:, None] if kind == "depths" else 300
    x = rng.poisson(depth * rng.dirichlet(np.ones(n_genes), n_cells)).astype(float)
    adata = ad.AnnData(x * rng.uniform(0.8, 1, x.shape) if kind == "fractional" else x)
    adata.obs["time"], adata.obs["lab"], adata.obs["type"] = (
        np.arange(n_cells) % 3,
        "a",
        rng.choice(["p", "q"], n_cells),
    )
    if kind == "zero genes":
        adata.X[:, :10] = 0
    if kind == "batch of one":
        adata.obs["lab"] = ["b"] + ["a"] * (n_cells - 1)
    if kind == "duplicate names":
        adata.obs_names, adata.var_names = ["c"] * n_cells, ["g"] * n_genes
    return adata


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        "50 cells",
        "30,000 genes",
        "last batch of one",
        "depths",
        "fractional",
        "zero genes",
        "batch of one",
        "duplicate names",
    ],
)
def test_awkward_data_trains_to_finite_values(kind):
    adata = awkward(kind)
    FlatSCVI.setup_anndata(adata, batch_key="lab")
    vae = FlatSCVI(adata)
    vae.train(8, train_size=1.0, enable_progress_bar=False)
    adata.obsm["X_flatscvi"] = vae.get_latent_representation()
    flow = fit_flow(adata, max_epochs=1)
    results = [
        vae.get_elbo().item(),
        vae.get_geometry(),
        tl.predict(flow, vae, 0.5).layers["mean"],
        tl.gene_velocity(flow, vae),
    ]
    results += [tl.fate_probabilities(flow, "type"), tl.driver_genes(flow, vae, "type")["correlation"]]
    assert all(np.isfinite(np.asarray(result)).all() for result in results)
    assert "elbo_validation" not in vae.history and len(vae.history["elbo_train"]) == 8


def test_other_genes_are_refused_everywhere(small, tmp_path):
    vae = fit_vae(small, max_epochs=1)
    vae.save(tmp_path / "vae")
    with pytest.raises(ValueError, match="another order"):
        vae.get_latent_representation(small[:, ::-1].copy())
    with pytest.raises(ValueError, match="another order"), pytest.warns(UserWarning):
        FlatSCVI.load(tmp_path / "vae", small[:, ::-1].copy())
    with pytest.raises(ValueError, match="lacks 1 of"):
        vae.get_elbo(small[:, 1:].copy())
    small.var_names = small.var_names[::-1]
    with pytest.raises(ValueError, match="another order"):
        vae.get_latent_representation()


def test_batch_codes_survive_other_models_on_the_same_data(small):
    vae = fit_vae(small, {"encode_covariates": True}, max_epochs=3, batch_key="sample")
    small.obs["sample"] = small.obs["sample"].cat.reorder_categories(["sample_2", "sample_1"])
    fit_flow(small, "day", max_epochs=1)
    scvi.model.SCVI.setup_anndata(small, batch_key="sample")
    assert np.array_equal(vae.get_latent_representation(), small.obsm["X_flatscvi"])


def test_a_result_too_large_for_memory_is_refused_at_once(trained):
    _, vae, flow = trained
    with pytest.raises(ValueError, match="GB.*n_cells"):
        tl.predict(flow, vae, 1, n_cells=10**10)
    with pytest.raises(ValueError, match="GB"):
        vae.get_normalized_expression(n_samples=10**7)

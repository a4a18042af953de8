import numpy as np
import pytest
import scvi
import torch
from fitting import fit_flow

from flatscvi import FlatSCVI, LatentFlowModel, tl
from flatscvi.training import _loader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_models_trained_on_a_gpu_give_the_same_on_a_cpu(small, tmp_path, precision):
    FlatSCVI.setup_anndata(small)
    (vae := FlatSCVI(small)).train(10, accelerator="gpu", precision=precision, enable_progress_bar=False)
    small.obsm["X_flatscvi"] = vae.get_latent_representation()
    flow = fit_flow(small, "day", max_epochs=2)
    assert vae.device.type == flow.device.type == "cuda"
    vae.save(tmp_path / "vae")
    flow.save(tmp_path / "flow")
    expected = tl.gene_velocity(flow, vae)
    on_cpu = [cls.load(tmp_path / name, small, "cpu") for cls, name in ((LatentFlowModel, "flow"), (FlatSCVI, "vae"))]
    assert np.allclose(tl.gene_velocity(*on_cpu), expected, atol=1e-2)
    # The devices draw other random numbers, so fates agree only closely.
    here, there = (tl.fate_probabilities(model, "cell_type") for model in (flow, on_cpu[0]))
    assert (here - there).abs().mean().max() < 0.05 < here["A"][small.obs["day"] < 3].std()


def velocities(adata, **plan):
    cells, options = adata[:239].copy(), {"plan_kwargs": plan, "enable_progress_bar": False}  # batches of two sizes
    scvi.settings.seed = 0
    FlatSCVI.setup_anndata(cells, batch_key="sample", continuous_covariate_keys=["age"])
    (vae := FlatSCVI(cells, dispersion="gene-batch", dropout_rate=0.1)).train(4, **options)
    cells.obsm["X_flatscvi"] = vae.get_latent_representation()
    LatentFlowModel.setup_anndata(cells, "day")
    (flow := LatentFlowModel(cells)).train(1, **options)
    return flow.get_velocity()


def test_replayed_steps_equal_plain_ones(small):
    assert np.allclose(velocities(small), velocities(small, cuda_graphs=True), atol=1e-4)


def test_counts_that_do_not_fit_on_the_gpu_give_the_same_model(small, monkeypatch):
    resident = velocities(small)
    monkeypatch.setattr(_loader, "RESIDENT_SHARE", 0)
    assert np.allclose(velocities(small), resident, atol=1e-4)

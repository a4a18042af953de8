import os
from pathlib import Path

import matplotlib
import pytest
import scvi
import torch
from fitting import fit_flow, fit_vae
from hypothesis import settings

from flatscvi import datasets

matplotlib.use("Agg")
torch.set_num_threads(1)  # so that seeded training, and the processes of `holdout`, don't depend on the cores
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    scvi.settings.seed = 0


@pytest.fixture(scope="session")
def data_dir():
    if "FLATSCVI_DATA" not in os.environ:
        pytest.skip("FLATSCVI_DATA is not set")
    return Path(os.environ["FLATSCVI_DATA"])


@pytest.fixture(scope="session")
def trained():
    """The default simulation with both models trained by default. Tests must not change them."""
    adata = datasets.simulate()
    vae = fit_vae(adata, layer="counts")
    return adata, vae, fit_flow(adata, "day")


@pytest.fixture(scope="session")
def trained_arms():
    adata = datasets.simulate(3000, 100, (0, 3, 5, 8), depth=600, arms={"control": 0, "treated": 0.8})
    vae = fit_vae(adata, max_epochs=30)
    return adata, vae, fit_flow(adata, "day", condition_key="condition", sample_key="sample")


@pytest.fixture(scope="session")
def _small():
    adata = datasets.simulate(240, 40, (0, 1, 3), depth=200, n_samples=2)
    adata.obs["age"] = 1000 + 100 * adata.obsm["true_state"][:, 2]
    return adata


@pytest.fixture
def small(_small):
    return _small.copy()

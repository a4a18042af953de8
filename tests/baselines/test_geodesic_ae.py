import numpy as np
import pytest
import torch
from fitting import fit_flow
from scipy.spatial.distance import cdist, pdist

from flatscvi import tl
from flatscvi.baselines import GeodesicAE
from flatscvi.baselines._module import diffusion_distances


def test_diffusion_distances_are_equation_36():
    x = np.random.default_rng(0).normal(size=(20, 3))
    squared = cdist(x, x, "sqeuclidean")
    kernel = np.exp(-squared / np.sort(np.sort(squared)[:, 5])[9])
    inverse = np.diag(1 / kernel.sum(axis=1))
    affinity = inverse @ kernel @ inverse
    degree = affinity.sum(axis=1, keepdims=True)
    powers = [np.linalg.matrix_power(affinity / degree, 2**k) for k in range(6)]
    expected = sum(2 ** (-(5 - k) * 0.49) * pdist(p, "cityblock") for k, p in enumerate(powers))
    assert np.allclose(diffusion_distances(torch.tensor(x)), expected + pdist(degree / degree.sum()) / 8)


def test_it_learns_diffusion_distances_and_serves_the_flow(small):
    GeodesicAE.setup_anndata(small)
    model = GeodesicAE(small)
    model.train(100, enable_progress_bar=False)
    small.obsm["X_flatscvi"] = z = model.get_latent_representation()
    target = diffusion_distances(model.module.cpu().logged(torch.tensor(small.X.toarray())))
    assert np.corrcoef(pdist(z), target)[0, 1] > 0.8
    predicted = tl.predict(fit_flow(small, "day", max_epochs=2), model, 3, 2000, library_size=500)
    counts, mean, real = predicted.X.toarray(), predicted.layers["mean"], small[small.obs["day"] == 3].X.toarray()
    assert np.corrcoef(counts.mean(axis=0), real.mean(axis=0))[0, 1] > 0.95
    assert ((counts - mean) ** 2).sum() / mean.sum() == pytest.approx(1, abs=0.05)  # Poisson

"""The geodesic autoencoder on tensors."""

import numpy as np
import torch
from scvi import REGISTRY_KEYS
from scvi.module.base import BaseModuleClass
from torch import Tensor, nn


def diffusion_distances(x: Tensor, n_neighbours: int = 5, n_scales: int = 5, alpha: float = 0.49) -> Tensor:
    """Return the diffusion geodesic distance (Eq. 35 and 36) of every pair of rows, in the order of ``torch.pdist``.

    The Gaussian kernel's scale ε is the median squared distance to a cell's ``n_neighbours``-th neighbour.
    """
    squared = torch.cdist(x, x).square()
    epsilon = squared.kthvalue(min(n_neighbours + 1, len(x)), dim=1).values.median().clamp_min(1e-12)
    kernel = torch.exp(-squared / epsilon)
    density = kernel.sum(dim=1)
    affinity = kernel / density / density[:, None]
    degree = affinity.sum(dim=1, keepdim=True)
    walk, distances = affinity / degree, 2 ** (-(n_scales + 1) / 2) * torch.pdist(degree / degree.sum(), p=1)
    for k in range(n_scales + 1):
        distances += 2 ** (-(n_scales - k) * alpha) * torch.pdist(walk, p=1)
        walk = walk @ walk
    return distances


class GeodesicAEModule(BaseModuleClass):
    """A deterministic autoencoder of log-normalised counts."""

    encode_covariates = False

    def __init__(self, n_genes: int, n_hidden: int, n_latent: int) -> None:
        super().__init__()
        self.n_latent = n_latent
        self.encoder, self.decoder = (
            nn.Sequential(nn.Linear(n_in, n_hidden), nn.BatchNorm1d(n_hidden), nn.ELU(), nn.Linear(n_hidden, n_out))
            for n_in, n_out in ((n_genes, n_latent), (n_latent, n_genes))
        )
        self.register_buffer("library_size", torch.zeros(()))
        self.register_buffer("posterior_variance", torch.zeros(n_latent))  # a code is exact

    def logged(self, counts: Tensor) -> Tensor:
        """Return log(1 + counts scaled to the reference library size)."""
        return torch.log1p(counts * (self.library_size / counts.sum(dim=1, keepdim=True)))

    def encode(self, counts: Tensor, covariates: dict) -> Tensor:
        """Return the codes."""
        return self.encoder(self.logged(counts))

    def loss(self, counts: Tensor) -> dict[str, Tensor]:
        """Return the squared reconstruction error per cell, and the geodesic loss (Eq. 37) within the mini-batch."""
        x = self.logged(counts)
        z = self.encoder(x)
        geodesic = 2 / len(x) * (torch.pdist(z) - diffusion_distances(x)).square().sum()
        return {"reconstruction_loss": (self.decoder(z) - x).square().sum() / len(x), "geodesic_loss": geodesic}

    def reference_covariates(self, n_cells: int) -> dict[str, Tensor]:
        """Return the only batch."""
        return {REGISTRY_KEYS.BATCH_KEY: torch.zeros(n_cells, 1, dtype=torch.int64, device=self.device)}

    def proportions(self, z: Tensor, covariates: dict, modality: int = 0) -> Tensor:
        """Undo the logarithm of the output, and scale it to sum to 1."""
        expression = self.decoder(z).clamp(1e-8, 30).expm1()
        return expression / expression.sum(dim=1, keepdim=True)

    def draw(
        self, z: Tensor, covariates: dict, mean: np.ndarray, rng: np.random.Generator, modality: int = 0
    ) -> np.ndarray:
        """Draw counts with the noise of sequencing alone, since the model has none of its own."""
        return rng.poisson(mean)

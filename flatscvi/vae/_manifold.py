"""What a trained VAE says about points of its latent space: metric, geodesics and rates of change."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy.stats import spearmanr
from torch import Tensor

from flatscvi import geometry
from flatscvi._checks import fits_in_memory, points, positions, whole
from flatscvi._scvi import DecodingModel
from flatscvi.vae._module import BATCH, FlatVAE


class ManifoldMixin(DecodingModel):
    """Geometry, for :class:`~flatscvi.FlatSCVI`. Every latent point is in flat coordinates."""

    module: FlatVAE

    @property
    def alpha(self) -> float:
        """The scale of the metric, M ≈ αI. It is learned, or at λ = 0 the mean eigenvalue over training cells."""
        return self.module.log_alpha.exp().item()

    @torch.no_grad()
    def decode_velocity(
        self, z: np.ndarray, velocity: np.ndarray, gene_list: Any = None, covariates_of: Any = None
    ) -> np.ndarray:
        """Return how fast mean counts change, cells × genes, when latent points move at the given velocities.

        Counts are at the reference library size. ``covariates_of`` is as in :meth:`decode`.
        """
        z, velocity = points(z, self.module.n_latent), points(velocity, self.module.n_latent, "velocity")
        genes = positions(gene_list, pd.Index(self.get_var_names()), "genes")
        fits_in_memory((len(z), len(genes)), 4, "Choose fewer cells with `indices`, or fewer genes with `gene_list`.")
        result = np.empty((len(z), len(genes)), np.float32)
        covariates = self._context(len(z), None, covariates_of)
        for rows, module, chunk, context in self._in_chunks(z, covariates, torch.float32):
            logits, change = module.push(chunk, context, torch.tensor(velocity[rows, None]).to(chunk))
            proportions, change = logits.softmax(dim=-1), change[:, 0]
            change = module.library_size * proportions * (change - (proportions * change).sum(dim=-1, keepdim=True))
            result[rows] = change.cpu().numpy()[:, genes]
        return result

    def _metrics(
        self, adata: AnnData | None, indices: Any, z: Any, transform_batch: Any
    ) -> tuple[int, Iterator[Tensor]]:
        if z is None:
            z, covariates = self.get_latent_representation(adata, indices), self._covariates(adata, indices)
            if transform_batch is not None:
                covariates[BATCH] = self._context(len(z), transform_batch)[BATCH]
        elif adata is not None or indices is not None:
            raise ValueError("Give either `z` or cells (`adata`, `indices`), not both.")
        else:
            z = points(z, self.module.n_latent)
            covariates = self._context(len(z), transform_batch)
        chunks = self._in_chunks(z, covariates, torch.float64, self.module.n_latent)
        return len(z), (module.metric(chunk, context).cpu() for _, module, chunk, context in chunks)

    @torch.no_grad()
    def get_pullback_metric(
        self, adata: AnnData | None = None, indices: Any = None, *, z: Any = None, transform_batch: Any = None
    ) -> np.ndarray:
        """Return the pullback metric (Eq. 16) at the reference library size: cells × d × d, in float64.

        It is taken at cells' posterior means, each with its own batch and covariates, or at the points ``z``.
        """
        n_cells, metrics = self._metrics(adata, indices, z, transform_batch)
        d = self.module.n_latent
        fits_in_memory((n_cells, d, d), 16, "Choose cells with `indices`, or summarise them with `get_geometry`.")
        return torch.cat([torch.empty(0, d, d, dtype=torch.float64), *metrics]).numpy()

    @torch.no_grad()
    def get_geometry(self, adata: AnnData | None = None, indices: Any = None) -> pd.DataFrame:
        """Return how flat the space is at each cell.

        Returns
        -------
        A row per cell, with

        - ``vor``: squared distance from the training cells' mean metric (Eq. 39); 0 if flat.
        - ``magnification_factor``: √det M (Eq. 38).
        - ``relative_magnification_factor``: √det (M/α); 1 if flat.
        - ``condition_number``: M's largest eigenvalue over its smallest; 1 if flat.
        """
        adata = self._validate_anndata(adata)
        mean = self.module.mean_metric.cpu().double()
        parts = [geometry.metric_statistics(m, mean, self.alpha) for m in self._metrics(adata, indices, None, None)[1]]
        columns = {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
        return pd.DataFrame(columns, index=adata.obs_names[positions(indices, adata.obs_names)])

    def _geodesics(
        self, z_start: Any, z_end: Any, n_points: int, transform_batch: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        d, n_points = self.module.n_latent, whole("n_points", n_points, 2)
        start, end = points(z_start, d, "z_start"), points(z_end, d, "z_end")
        if len(start) != len(end):
            raise ValueError(f"Geodesics join pairs, but `z_start` has {len(start)} points and `z_end` {len(end)}.")
        fits_in_memory((len(start), n_points, d), 8, "Ask for fewer pairs at a time.")
        curves, lengths = np.empty((len(start), n_points, d)), np.empty(len(start))
        with torch.inference_mode(False), torch.no_grad():
            module = deepcopy(self.module).float().requires_grad_(False)

            def embed(z: Tensor) -> Tensor:
                context = self._context(len(z), transform_batch)
                return geometry.isometry(module.library_size * module.proportions(z, context), module.theta(context))

            def metric(z: Tensor) -> Tensor:
                return module.metric(z, self._context(len(z), transform_batch))

            for rows, _, ends, _ in self._in_chunks(np.stack([start, end], axis=1), {}, torch.float32, n_points):
                found = geometry.geodesic(embed, metric, ends[:, 0], ends[:, 1], n_points)
                curves[rows], lengths[rows] = found.cpu().numpy(), geometry.curve_length(embed, found).cpu().numpy()
        return curves, lengths

    def get_geodesic(self, z_start: Any, z_end: Any, n_points: int = 17, transform_batch: Any = None) -> np.ndarray:
        """Return the shortest curve under the metric between each pair of points: pairs × ``n_points`` × d."""
        return self._geodesics(z_start, z_end, n_points, transform_batch)[0]

    def get_geodesic_distance(
        self, z_start: Any, z_end: Any, n_points: int = 17, transform_batch: Any = None
    ) -> np.ndarray:
        """Return the length of each pair's geodesic (Eq. 13). In a flat space it is √α times their distance."""
        return self._geodesics(z_start, z_end, n_points, transform_batch)[1]

    def get_flatness_summary(
        self, adata: AnnData | None = None, n_cells: int = 2000, n_pairs: int = 200, seed: int | None = 0
    ) -> pd.Series:
        """Summarise how Euclidean the space is, on random cells and random pairs of them.

        Returns
        -------
        The mean ``vor`` and the medians of :meth:`get_geometry`'s other columns; ``geodesic_spearman``, the rank
        correlation of geodesic with Euclidean distance; and ``geodesic_ratio``, the median of geodesic distance over
        √α × Euclidean distance. A flat space has a VoR of 0, and 1 for all but the plain magnification factor.
        """
        adata, rng = self._validate_anndata(adata), np.random.default_rng(seed)
        cells = np.sort(rng.permutation(adata.n_obs)[: whole("n_cells", n_cells, 2)])
        table, z = self.get_geometry(adata, cells), self.get_latent_representation(adata, cells)
        first = rng.integers(len(z), size=whole("n_pairs", n_pairs, 2))
        start, end = z[first], z[(first + rng.integers(1, len(z), size=n_pairs)) % len(z)]
        curved, straight = self.get_geodesic_distance(start, end), np.linalg.norm(end - start, axis=1)
        summary = table.median()
        summary["vor"] = table["vor"].mean()
        summary["geodesic_spearman"] = spearmanr(curved, straight).statistic
        summary["geodesic_ratio"] = np.median(curved[straight > 0] / straight[straight > 0]) / np.sqrt(self.alpha)
        return summary

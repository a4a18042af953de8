"""Between counts and latent points, for every model that encodes counts."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from scvi import REGISTRY_KEYS
from torch import Tensor

from flatscvi._checks import fits_in_memory, one_of, points
from flatscvi._counts import by_rows, chunks
from flatscvi._scvi._count_model import CountModel

BATCH = REGISTRY_KEYS.BATCH_KEY
CHUNK_VALUES = 2**21  # in the largest tensor of a chunk: small enough to stay in the CPU's cache

Covariates = dict[str, Tensor]


class DecodingModel(CountModel):
    """A model that encodes counts and decodes latent points.

    Its module has the buffers ``library_size`` and ``posterior_variance``, and the methods ``reference_covariates``,
    ``encode``, ``proportions`` and ``theta``.
    """

    @property
    def reference_library_size(self) -> float:
        """The median total count of the training cells."""
        return self.module.library_size.item()

    @torch.no_grad()
    def encode(self, counts: Any, covariates_of: Any = None) -> np.ndarray:
        """Return the latent points, cells × d, of a matrix of counts of the model's genes.

        ``covariates_of`` is as in :meth:`decode`, and matters only if the encoder sees covariates.
        """
        if counts.shape[1] != self.summary_stats.n_vars:
            raise ValueError(f"The model has {self.summary_stats.n_vars:,} genes, and the counts {counts.shape[1]:,}.")
        covariates, codes = self._context(counts.shape[0], None, covariates_of), []
        for rows, block in chunks(by_rows(counts)):
            x = torch.from_numpy(block.toarray()).to(self.module.library_size)
            codes.append(self.module.encode(x, {key: values[rows] for key, values in covariates.items()}))
        return torch.cat(codes).cpu().numpy()

    def _context(self, n_cells: int, transform_batch: Any = None, covariates_of: Any = None) -> Covariates:
        self._require_trained()
        if covariates_of is None:
            covariates = self.module.reference_covariates(n_cells)
        else:
            covariates = self._covariates(None, covariates_of)
            if len(covariates[BATCH]) != n_cells:
                raise ValueError(f"`covariates_of` selects {len(covariates[BATCH])} cells for {n_cells} points.")
        if transform_batch is not None:
            batches = self.get_state_registry(BATCH).categorical_mapping.tolist()
            one_of("transform_batch", transform_batch, batches)
            covariates[BATCH] = torch.full_like(covariates[BATCH], batches.index(transform_batch))
        return covariates

    def _in_chunks(
        self, z: np.ndarray, covariates: Covariates, dtype: torch.dtype, values_per_gene: int = 1
    ) -> Iterator[tuple[slice, Any, Tensor, Covariates]]:
        module = self.module if self.module.library_size.dtype == dtype else deepcopy(self.module).to(dtype)
        step = max(1, CHUNK_VALUES // (values_per_gene * self.summary_stats.n_vars))
        for start in range(0, len(z), step):
            rows = slice(start, start + step)
            chunk = torch.tensor(z[rows], dtype=dtype, device=self.device)
            yield rows, module, chunk, {key: values[rows] for key, values in covariates.items()}

    @torch.no_grad()
    def decode(
        self,
        z: np.ndarray,
        library_size: float | np.ndarray | None = None,
        transform_batch: Any = None,
        sample_counts: bool = False,
        seed: int | np.random.Generator | None = 0,
        covariates_of: Any = None,
        posterior_spread: bool = False,
    ) -> np.ndarray:
        """Return the expression of latent points, cells × genes.

        Parameters
        ----------
        z
            Latent points, cells × d. Float64 points are decoded in float64.
        library_size
            Total count, one for all cells or one each. By default :attr:`reference_library_size`.
        transform_batch
            The batch to decode in. By default the largest.
        sample_counts
            Draw counts from the likelihood instead of returning its means.
        seed
            Seed of the draws.
        covariates_of
            For each point, a cell of the model's data whose batch and covariates to use.
        posterior_spread
            Treat the points as posterior means, and draw each cell's state around its point with the training cells'
            mean posterior variance. Means alone vary less than the cells that they stand for.
        """
        precise = getattr(z, "dtype", None) in (np.float64, torch.float64)
        z = points(z, self.module.n_latent)
        covariates, rng = self._context(len(z), transform_batch, covariates_of), np.random.default_rng(seed)
        if posterior_spread:
            z = z + self.module.posterior_variance.sqrt().cpu().numpy() * rng.normal(size=z.shape)
        sizes = np.asarray(self.reference_library_size if library_size is None else library_size, dtype=float).ravel()
        if len(sizes) not in (1, len(z)) or not (np.isfinite(sizes) & (sizes > 0)).all():
            raise ValueError("`library_size` must be one positive number, or one for each cell.")
        sizes, shape = np.broadcast_to(sizes, len(z)), (len(z), self.summary_stats.n_vars)
        fits_in_memory(shape, 8 if precise else 4, "Decode fewer cells at a time.")
        result = np.empty(shape, np.float64 if precise else np.float32)
        for rows, module, chunk, context in self._in_chunks(z, covariates, torch.float64 if precise else torch.float32):
            mean = module.proportions(chunk, context).cpu().numpy() * sizes[rows, None]
            if sample_counts and (theta := module.theta(context)) is not None:
                shapes = theta.cpu().numpy()
                mean = rng.gamma(shapes, mean / shapes)
            result[rows] = rng.poisson(mean) if sample_counts else mean
        return result

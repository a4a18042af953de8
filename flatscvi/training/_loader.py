"""Mini-batches for training: read from disk in runs, and kept on the device or sent to it many at a time."""

from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import pairwise
from math import ceil
from operator import add
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from torch import Tensor

from flatscvi._counts import by_rows, chunks, read_rows, row_sums
from flatscvi.likelihoods import SparseBatch

BUFFER_VALUES = 2**24  # non-zero counts on the device at once: 128 MiB with their genes
RUNS_PER_BUFFER = 512  # a buffer is this many runs of neighbouring cells, so that sorted files still mix well
RESIDENT_SHARE = 0.25  # of a GPU's free memory, up to which all the counts stay on it
_COVARIATES = {
    REGISTRY_KEYS.BATCH_KEY: torch.int64,
    REGISTRY_KEYS.LABELS_KEY: torch.int64,
    REGISTRY_KEYS.CAT_COVS_KEY: torch.int64,
    REGISTRY_KEYS.CONT_COVS_KEY: torch.float32,
}


@lru_cache(8)
def _every_entry(n_cells: int, n_genes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    places = torch.arange(n_cells * n_genes, device=device)
    return places // n_genes, places % n_genes


def _in_full(counts: Tensor, covariates: dict[str, Tensor]) -> SparseBatch:
    places = _every_entry(*counts.shape, counts.device)
    return SparseBatch(*places, counts.flatten(), counts.sum(dim=1, keepdim=True), covariates)


def read_covariates(manager: AnnDataManager) -> dict[str, Tensor]:
    """Return every cell's batch, label and covariates."""
    return {
        key: torch.tensor(np.array(manager.get_from_registry(key), dtype=np.float64), dtype=dtype)
        for key, dtype in _COVARIATES.items()
        if key in manager.data_registry
    }


class CellLoader:
    """Serves the given cells in mini-batches of near-equal size, so that none is a lone cell."""

    def __init__(self, manager: AnnDataManager, cells: np.ndarray, batch_size: int) -> None:
        self.cells, self.batch_size = np.sort(cells), batch_size
        self._matrix = by_rows(manager.get_from_registry(REGISTRY_KEYS.X_KEY))
        self._covariates = read_covariates(manager)
        probe = read_rows(self._matrix, self.cells[:: ceil(len(cells) / 64)])
        self._buffer_cells = max(batch_size, BUFFER_VALUES * probe.shape[0] // max(1, probe.nnz))
        self._whole = read_rows(self._matrix, self.cells) if len(cells) <= self._buffer_cells else None
        self._resident: Tensor | None = None

    def annotate(self, key: str, values: np.ndarray) -> None:
        """Serve another covariate, given for every cell of the data."""
        self._covariates[key] = torch.tensor(values)

    def sums(self, group: np.ndarray) -> np.ndarray:
        """Return groups × genes: the total counts, given each served cell's group."""
        members = sparse.csc_matrix(
            (np.ones(len(group)), (group, self.cells)), (group.max() + 1, self._matrix.shape[0])
        )
        return reduce(add, ((members[:, rows] @ block).toarray() for rows, block in chunks(self._matrix)))

    def n_batches(self, world_size: int = 1) -> int:
        """Return the number of mini-batches in one process's pass."""
        n_cells = len(self.cells) // world_size
        return max(1, min(ceil(n_cells / self.batch_size), n_cells // 2))

    def batches(
        self, rng: np.random.Generator, device: torch.device, rank: int = 0, world_size: int = 1
    ) -> Iterator[SparseBatch]:
        """Yield this process's share of one shuffled pass. Every process must give the same ``rng``."""
        n_genes = self._matrix.shape[1]
        if device.type == "cuda" and self._resident is None:
            self._keep_on(device)
        run = 1 if self._whole is not None else ceil(self._buffer_cells / RUNS_PER_BUFFER)
        order = (rng.permutation(ceil(len(self.cells) / run))[:, None] * run + np.arange(run)).ravel()
        share = np.array_split(order[order < len(self.cells)], world_size)[rank]
        edges = np.linspace(0, len(share), self.n_batches(world_size) + 1).round().astype(int)
        n_buffers = min(len(edges) - 1, ceil(len(share) / self._buffer_cells))
        for numbers in np.array_split(np.arange(len(edges) - 1), n_buffers):
            bounds = edges[numbers[0] : numbers[-1] + 2]
            chosen, bounds = rng.permutation(share[bounds[0] : bounds[-1]]), bounds - bounds[0]
            if self._resident is not None:
                yield from self._gather(self._resident, chosen, bounds)
                continue
            for batch in self._serve(chosen, bounds, device):
                yield _in_full(batch.dense(batch.counts, n_genes), batch.covariates) if device.type == "cuda" else batch

    def _keep_on(self, device: torch.device) -> None:
        n_cells, n_genes = len(self.cells), self._matrix.shape[1]
        if 4 * n_cells * n_genes <= RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._resident = torch.empty(n_cells, n_genes, dtype=torch.float32, device=device)
            for chosen in np.array_split(np.arange(n_cells), ceil(n_cells / self._buffer_cells)):
                batch = next(self._serve(chosen, np.array([0, len(chosen)]), device))
                self._resident[chosen[0] : chosen[-1] + 1] = batch.dense(batch.counts, n_genes)

    def _gather(self, counts: Tensor, chosen: np.ndarray, bounds: np.ndarray) -> Iterator[SparseBatch]:
        covariates = {key: values[self.cells[chosen]].to(counts.device) for key, values in self._covariates.items()}
        rows = torch.from_numpy(chosen).to(counts.device)
        for start, stop in pairwise(bounds.tolist()):
            yield _in_full(counts[rows[start:stop]], {key: values[start:stop] for key, values in covariates.items()})

    def sample(self, device: Any, n_cells: int = 20_000) -> SparseBatch:
        """Return all the cells as one batch, or an evenly spread sample of them."""
        n_cells, run = min(n_cells, self._buffer_cells), 16  # short runs are much cheaper to read from disk than rows
        chosen = np.arange(len(self.cells))
        chosen = chosen[chosen // run % ceil(len(chosen) / n_cells) == 0]
        return next(self._serve(chosen, np.array([0, len(chosen)]), device))

    def _serve(self, chosen: np.ndarray, bounds: np.ndarray, device: Any) -> Iterator[SparseBatch]:
        rows = self.cells[chosen]
        block = read_rows(self._matrix, rows) if self._whole is None else self._whole[chosen]
        genes, counts, sizes, library_size = (
            torch.from_numpy(array).to(device)
            for array in (block.indices, block.data, np.diff(block.indptr), row_sums(block).astype(np.float32))
        )
        covariates = {key: values[rows].to(device) for key, values in self._covariates.items()}
        for start, stop in pairwise(bounds.tolist()):
            first, last = int(block.indptr[start]), int(block.indptr[stop])
            yield SparseBatch(
                torch.repeat_interleave(sizes[start:stop].long(), output_size=last - first),
                genes[first:last].long(),
                counts[first:last],
                library_size[start:stop, None],
                {key: values[start:stop] for key, values in covariates.items()},
            )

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
from flatscvi.experiment import read_modalities
from flatscvi.likelihoods import LOG_FACTORIALS, Batch, SparseBatch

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


def _in_full(parts: list[Tensor], covariates: dict[str, Tensor]) -> Batch:
    return tuple(
        SparseBatch(*_every_entry(*x.shape, x.device), x.flatten(), x.sum(dim=1, keepdim=True), covariates)
        for x in parts
    )


def read_covariates(manager: AnnDataManager, cells: Any = slice(None)) -> dict[str, Tensor]:
    """Return each cell's batch, label and covariates."""
    return {
        key: torch.tensor(np.asarray(manager.get_from_registry(key))[cells].astype(float), dtype=dtype)
        for key, dtype in _COVARIATES.items()
        if key in manager.data_registry
    }


class CellLoader:
    """Serves the given cells in mini-batches of near-equal size, so that none is a lone cell."""

    def __init__(self, manager: AnnDataManager, cells: np.ndarray, batch_size: int) -> None:
        self.cells, self.batch_size = np.sort(cells), batch_size
        self._matrix = by_rows(manager.get_from_registry(REGISTRY_KEYS.X_KEY))
        self._covariates = read_covariates(manager)
        self._covariates[LOG_FACTORIALS] = torch.full((self._matrix.shape[0], 1), torch.nan)  # until a cell is read
        modalities = read_modalities(manager.get_state_registry(REGISTRY_KEYS.X_KEY).get("modalities"))
        self._spans = [one.span for one in modalities.values()] or [slice(0, self._matrix.shape[1])]
        probe = read_rows(self._matrix, self.cells[:: ceil(len(cells) / 64)])
        self._buffer_cells = max(batch_size, BUFFER_VALUES * probe.shape[0] // max(1, probe.nnz))
        self._whole = self._read(self.cells) if len(cells) <= self._buffer_cells else None
        self._resident: list[Tensor] | None = None

    def _read(self, rows: np.ndarray) -> list[sparse.csr_matrix]:
        block = read_rows(self._matrix, rows)
        return [block] if len(self._spans) == 1 else [block[:, span] for span in self._spans]

    def _dense(self, batch: Batch) -> list[Tensor]:
        return [part.dense(part.counts, span.stop - span.start) for part, span in zip(batch, self._spans, strict=True)]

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
    ) -> Iterator[Batch]:
        """Yield this process's share of one shuffled pass. Every process must give the same ``rng``."""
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
                yield _in_full(self._dense(batch), batch[0].covariates) if device.type == "cuda" else batch

    def _keep_on(self, device: torch.device) -> None:
        n_cells, n_genes = len(self.cells), self._matrix.shape[1]
        if 4 * n_cells * n_genes <= RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._resident = [torch.empty(n_cells, span.stop - span.start, device=device) for span in self._spans]
            for chosen in np.array_split(np.arange(n_cells), ceil(n_cells / self._buffer_cells)):
                batch = next(self._serve(chosen, np.array([0, len(chosen)]), device))
                for kept, counts in zip(self._resident, self._dense(batch), strict=True):
                    kept[chosen[0] : chosen[-1] + 1] = counts

    def _gather(self, parts: list[Tensor], chosen: np.ndarray, bounds: np.ndarray) -> Iterator[Batch]:
        device = parts[0].device
        covariates = {key: values[self.cells[chosen]].to(device) for key, values in self._covariates.items()}
        rows = torch.from_numpy(chosen).to(device)
        for start, stop in pairwise(bounds.tolist()):
            own = {key: values[start:stop] for key, values in covariates.items()}
            yield _in_full([counts[rows[start:stop]] for counts in parts], own)

    def sample(self, device: Any, n_cells: int = 20_000) -> Batch:
        """Return all the cells as one batch, or an evenly spread sample of them."""
        n_cells, run = min(n_cells, self._buffer_cells), 16  # short runs are much cheaper to read from disk than rows
        chosen = np.arange(len(self.cells))
        chosen = chosen[chosen // run % ceil(len(chosen) / n_cells) == 0]
        return next(self._serve(chosen, np.array([0, len(chosen)]), device))

    def _serve(self, chosen: np.ndarray, bounds: np.ndarray, device: Any) -> Iterator[Batch]:
        rows = self.cells[chosen]
        blocks = self._read(rows) if self._whole is None else [block[chosen] for block in self._whole]
        if self._covariates[LOG_FACTORIALS][rows].isnan().any():
            self._covariates[LOG_FACTORIALS][rows] = torch.from_numpy(sum(map(_log_factorials, blocks))).float()[
                :, None
            ]
        covariates = {key: values[rows].to(device) for key, values in self._covariates.items()}
        return zip(*(_cut(block, covariates, bounds, device) for block in blocks), strict=True)


def _log_factorials(block: sparse.csr_matrix) -> Any:
    values = torch.from_numpy(block.data + 1).lgamma_().numpy()  # several times as fast as SciPy's
    return row_sums(sparse.csr_matrix((values, block.indices, block.indptr), block.shape))


def _cut(
    block: sparse.csr_matrix, covariates: dict[str, Tensor], bounds: np.ndarray, device: Any
) -> Iterator[SparseBatch]:
    genes, counts, sizes, library_size = (
        torch.from_numpy(array).to(device)
        for array in (block.indices, block.data, np.diff(block.indptr), row_sums(block).astype(np.float32))
    )
    for start, stop in pairwise(bounds.tolist()):
        first, last = int(block.indptr[start]), int(block.indptr[stop])
        yield SparseBatch(
            torch.repeat_interleave(sizes[start:stop].long(), output_size=last - first),
            genes[first:last].long(),
            counts[first:last],
            library_size[start:stop, None],
            {key: values[start:stop] for key, values in covariates.items()},
        )

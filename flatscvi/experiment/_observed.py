"""The observed counts of a model's cells, wherever a user's data has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from flatscvi import _keys
from flatscvi._checks import some
from flatscvi._counts import CHUNK_ENTRIES, check_counts, count_matrix, looks_like_counts, read_rows, row_sums

TYPICAL_CELLS = 1000
DENSE_GENES = 4000  # up to which a chunk is small enough to be made dense


@dataclass(frozen=True)
class Counts:
    """A matrix of counts, and the row in it of each of some cells. One that it lacks has −1, and no counts."""

    adata: AnnData
    layer: str | None
    rows: np.ndarray

    @classmethod
    def find(cls, adata: AnnData, rows: np.ndarray, layers: list[str | None]) -> Self | None:
        """Return the first of these layers, or ``X``, that holds counts."""
        for layer in layers:
            is_there = adata.n_vars and (adata.X is not None if layer is None else layer in adata.layers)
            if is_there and looks_like_counts((found := cls(adata, layer, rows)).sample):
                return found
        return None

    @classmethod
    def checked(cls, adata: AnnData, rows: np.ndarray, layer: str | None) -> Self:
        """Return this layer, or say why it is not counts and where they are."""
        if (found := cls.find(adata, rows, [layer])) is None:
            check_counts(adata, layer, allow_empty=_keys.MODALITY in adata.uns)
        return found or cls(adata, layer, rows)

    @classmethod
    def for_model(cls, adata: AnnData, rows: np.ndarray, layer: str | None, model_layer: str | None) -> Self:
        """Return the ``layer`` that a user names or, without one, the counts where a model or custom has them."""
        usual = None if layer else cls.find(adata, rows, [model_layer, None, "counts"])
        return usual or cls.checked(adata, rows, layer)

    @property
    def genes(self) -> pd.Index:
        """The genes."""
        return self.adata.var_names

    @cached_property
    def _matrix(self) -> Any:
        return count_matrix(self.adata, self.layer)

    @cached_property
    def sample(self) -> sparse.csr_matrix:
        """The counts of cells from all over."""
        held = self.rows[self.rows >= 0]
        return read_rows(self._matrix, held[:: 1 + len(held) // TYPICAL_CELLS])

    @property
    def typical_total(self) -> float:
        """The cells' median total count."""
        totals = row_sums(self.sample)
        return float(np.median(totals[totals > 0]))

    def among(self, cells: np.ndarray) -> np.ndarray:
        """Return those of some cells that have this modality."""
        if _keys.MODALITY not in self.adata.uns:
            return cells
        return cells[np.concatenate([np.diff(block.indptr) > 0 for _, block in self.blocks(cells)])]

    def places_of(self, genes: pd.Index) -> np.ndarray:
        """Return where a model's genes are among these."""
        if self.genes.equals(genes):
            return np.arange(len(genes))
        if len(missing := genes.difference(self.genes)):
            raise ValueError(f"The data lacks {len(missing):,} of the model's genes ({some(missing)}).")
        if (repeated := self.genes[self.genes.duplicated()].intersection(genes)).size or genes.has_duplicates:
            raise ValueError(
                f"Several genes are named {some(repeated)}. Call `adata.var_names_make_unique()` before choosing genes."
            )
        return self.genes.get_indexer_non_unique(genes)[0]

    def as_anndata(self, genes: pd.Index, layer: str | None) -> AnnData:
        """Return the cells with only these genes, in memory, and their counts in ``X`` and any ``layer``."""
        own, adata, rows = self.places_of(genes), self.adata, self.rows
        matrix = sparse.vstack([block[:, own] for _, block in self.blocks(np.arange(len(rows)))], format="csr")
        parts = {
            "obsm": {key: getattr(value, "iloc", value)[rows] for key, value in adata.obsm.items()},
            "layers": {layer: matrix} if layer else {},
        }
        return AnnData(matrix, adata.obs.iloc[rows].copy(), adata.var.iloc[own].copy(), **parts)

    def blocks(self, cells: np.ndarray) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        """Yield some cells' counts in chunks, each with its place in ``cells``."""
        per_cell = max(min(len(self.genes), DENSE_GENES), 2 * self.sample.nnz // self.sample.shape[0])
        step = max(1, CHUNK_ENTRIES // per_cell)
        for start in range(0, len(cells), step):
            rows = self.rows[cells[start : start + step]]
            block = read_rows(self._matrix, np.maximum(rows, 0))
            if (rows < 0).any():
                block.data *= np.repeat(rows >= 0, np.diff(block.indptr))
                block.eliminate_zeros()
            yield slice(start, start + step), block

"""Matching the flow's cells with their annotations, and with the VAE that embedded them."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi._checks import obs_column, some
from flatscvi._counts import CHUNK_ENTRIES, count_matrix, read_rows
from flatscvi.flow import LatentFlowModel

CHECKED_CELLS = 32


def annotations(flow: LatentFlowModel) -> pd.DataFrame:
    """Return ``obs`` for the flow's cells, in their order."""
    cells = flow.cells
    if flow.adata is None:
        raise ValueError("This needs the cells' annotations. Pass the data when loading: `load(folder, adata)`.")
    rows = cells.rows_in(flow.adata.obs_names)
    if (rows < 0).any():
        raise ValueError(
            f"The flow's data lacks {(rows < 0).sum():,} of the cells that it was trained on, or repeats their names "
            f"({some(cells.names[rows < 0], 3)}). Load the flow with all of them."
        )
    return flow.adata.obs.iloc[rows]


def clusters(flow: LatentFlowModel, key: str) -> pd.Categorical:
    """Return a column of labels for the flow's cells. Missing ones become a cluster of their own."""
    obs = annotations(flow)
    obs_column(flow.adata, key)
    labels = pd.Categorical(obs[key])
    if len(labels.categories) > 1000:
        raise ValueError(f"obs[{key!r}] has {len(labels.categories):,} distinct values. Give a column of clusters.")
    if labels.isna().any():
        labels = labels.add_categories({"unlabelled"} - set(labels.categories)).fillna("unlabelled")
    return labels


class Join:
    """The counts behind a flow's cells. Making one checks that this VAE gives the flow's embedding."""

    def __init__(self, flow: LatentFlowModel, vae: Any) -> None:
        if not isinstance(flow, LatentFlowModel) or not hasattr(vae, "decode"):
            raise ValueError("Pass the LatentFlowModel first and the FlatSCVI model second.")
        self.vae, self.cells = vae, flow.cells
        self.genes = pd.Index(vae.get_var_names())
        self._matrix: Any = None
        self._rows = np.full(len(self.cells.z), -1)  # of the flow's cells, in the matrix
        self._in_vae = False
        verdicts = []
        for adata in (vae.adata, flow.adata):  # the flow may be of a subset of the VAE's cells, or of query cells
            if adata is not None and (verdict := self._try(flow, adata)) is not None:
                verdicts.append(verdict)
                if verdict and (self._rows >= 0).all():
                    break
        if (verdicts and not any(verdicts)) or vae.module.n_latent != self.cells.z.shape[1]:
            raise ValueError(
                "This VAE does not give the embedding that the flow was trained on: it is another model, or trained "
                "further since. Use the original, or store `vae.get_latent_representation()` and train a new flow."
            )
        if not verdicts:
            warnings.warn(
                "The models share no cells with counts, so they could not be checked against each other.", stacklevel=3
            )

    def _try(self, flow: LatentFlowModel, adata: Any) -> bool | None:
        """Return whether the VAE embeds this data's cells as the flow has them, or None if it can't tell."""
        vae, layer = self.vae, self.vae.get_setup_arg("layer")
        rows, is_own = self.cells.rows_in(adata.obs_names), adata is vae.adata
        shared = np.flatnonzero(rows >= 0)[:: max(1, (rows >= 0).sum() // CHECKED_CELLS)]
        has_counts = adata.var_names.equals(self.genes) and (layer in adata.layers if layer else adata.X is not None)
        if not len(shared) or not (is_own or has_counts):
            return None
        matrix = count_matrix(adata, layer)
        counts = read_rows(matrix, rows[shared])
        if not is_own and (not counts.nnz or getattr(vae.module, "encode_covariates", False)):
            return None
        z = vae.get_latent_representation(indices=rows[shared]) if is_own else vae.encode(counts)
        if agrees := flow.is_embedding(z, shared):
            self._matrix, self._rows, self._in_vae = matrix if counts.nnz else None, rows, is_own
        return agrees

    def covariates_of(self, cells: np.ndarray) -> np.ndarray | None:
        """Return the flow's cells as positions in the VAE's data, if they are all there."""
        return self._rows[cells] if self._in_vae and (self._rows[cells] >= 0).all() else None

    def counts(self, cells: np.ndarray) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        """Yield the counts of the flow's cells in chunks, each with its place in ``cells``."""
        if self._matrix is None or (self._rows[cells] < 0).any():
            raise ValueError("This needs the cells' counts. Load the VAE with its full data: `load(folder, adata)`.")
        step = max(1, CHUNK_ENTRIES // len(self.genes))
        for start in range(0, len(cells), step):
            yield slice(start, start + step), read_rows(self._matrix, self._rows[cells[start : start + step]])

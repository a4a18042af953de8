"""Matching a flow's cells with the decoder that embedded them, and with their counts."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from flatscvi._counts import check_counts, count_matrix, read_rows
from flatscvi.experiment._experiment import Experiment
from flatscvi.experiment._match import is_embedding, locate, rows_in, some_found
from flatscvi.experiment._observed import Counts
from flatscvi.experiment._protocols import Decoder

CHECKED_CELLS = 32


def all_counts(experiment: Experiment, flow_data: AnnData | None, vae: Any, layer: str | None = None) -> Counts:
    """Return the counts of every gene of the flow's data or, if it has none, of the data of ``vae``: any scVI model."""
    if vae is not None and not hasattr(vae, "get_setup_arg"):
        raise ValueError(f"The second argument is the VAE, or None, and not {type(vae).__name__}. Name the others.")
    if layer is not None:
        return Counts.checked(*locate(experiment, flow_data), layer)
    layers = [None if vae is None else vae.get_setup_arg("layer"), None, "counts"]
    for adata in (flow_data, getattr(vae, "adata", None)):
        is_whole = adata is not None and (rows := rows_in(experiment, adata.obs_names)).min() >= 0
        if is_whole and (found := Counts.find(adata, rows, layers)):
            return found
    if vae is None and flow_data is not None and flow_data.n_vars:
        return Counts.checked(*locate(experiment, flow_data), None)
    raise ValueError("This needs the cells' counts. Load the models with their full data: `load(folder, adata)`.")


class Join:
    """A flow's cells and a VAE. Making one checks that this VAE gives the flow's embedding."""

    def __init__(self, experiment: Experiment, flow_data: AnnData | None, vae: Decoder) -> None:
        self.vae, self.experiment, self.cells = vae, experiment, experiment.cells
        self.genes = pd.Index(vae.get_var_names())
        self._counts: Counts | None = None
        self._rows = np.full(len(self.cells.z), -1)  # of the flow's cells, in the data that has their counts
        self._in_vae = False
        verdicts = []
        for adata in (vae.adata, flow_data):  # the flow may be of a subset of the VAE's cells, or of query cells
            if adata is not None and (verdict := self._try(adata)) is not None:
                verdicts.append(verdict)
                if verdict and (self._rows >= 0).all():
                    break
        if (verdicts and not any(verdicts)) or vae.n_latent != self.cells.z.shape[1]:
            raise ValueError(
                "This VAE does not give the embedding that the flow was trained on: it is another model, or trained "
                "further since. Use the original, or store `vae.get_latent_representation()` and train a new flow."
            )
        if not verdicts:
            warnings.warn(
                "The models share no cells with counts, so they could not be checked against each other.", stacklevel=4
            )

    def _try(self, adata: AnnData) -> bool | None:
        """Return whether the VAE embeds this data's cells as the flow has them, or None if it can't tell."""
        vae, layer = self.vae, self.vae.get_setup_arg("layer")
        rows, is_own = rows_in(self.experiment, adata.obs_names), adata is vae.adata
        shared = some_found(rows, CHECKED_CELLS)
        has_counts = adata.var_names.equals(self.genes) and (layer in adata.layers if layer else adata.X is not None)
        if not len(shared) or not (is_own or has_counts):
            return None
        counts = read_rows(count_matrix(adata, layer), rows[shared])
        if not is_own and (not counts.nnz or vae.encodes_covariates):
            return None
        z = vae.get_latent_representation(indices=rows[shared]) if is_own else vae.encode(counts)
        if agrees := is_embedding(self.experiment, z, shared):
            self._counts, self._rows, self._in_vae = Counts(adata, layer, rows) if counts.nnz else None, rows, is_own
        elif not is_own:
            check_counts(adata, layer)  # or the VAE would be blamed for data that was normalised
        return agrees

    @property
    def has_counts(self) -> bool:
        """Whether the counts of all the flow's cells are at hand."""
        return self._counts is not None and bool((self._rows >= 0).all())

    def covariates_of(self, cells: np.ndarray) -> np.ndarray | None:
        """Return the flow's cells as positions in the VAE's data, if they are all there."""
        return self._rows[cells] if self._in_vae and (self._rows[cells] >= 0).all() else None

    def counts(self, cells: np.ndarray) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        """Yield the counts of the VAE's genes in chunks, each with its place in ``cells``."""
        if self._counts is None or (self._rows[cells] < 0).any():
            raise ValueError("This needs the cells' counts. Load the VAE with its full data: `load(folder, adata)`.")
        return self._counts.blocks(cells)

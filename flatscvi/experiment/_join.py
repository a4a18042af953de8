"""Matching a flow's cells with the decoder that embedded them, and with their counts."""

import warnings
from collections.abc import Iterator
from copy import copy
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from flatscvi import _keys
from flatscvi._checks import modalities_of, one_of
from flatscvi._counts import check_counts, count_matrix, read_rows
from flatscvi.experiment._experiment import Experiment
from flatscvi.experiment._match import is_embedding, locate, rows_in, some_found
from flatscvi.experiment._modalities import part_of, rows_of_part, side_by_side
from flatscvi.experiment._observed import Counts
from flatscvi.experiment._one_modality import OneModality, narrowed
from flatscvi.experiment._protocols import Decoder

CHECKED_CELLS = 32


def all_counts(
    experiment: Experiment, flow_data: AnnData | None, vae: Any, layer: str | None = None, modality: str | None = None
) -> Counts:
    """Return the counts of every gene of the flow's data or, if it has none, of the data of ``vae``: any scVI model."""
    if vae is not None and not hasattr(vae, "get_setup_arg"):
        raise ValueError(f"The second argument is the VAE, or None, and not {type(vae).__name__}. Name the others.")
    if isinstance(vae, Decoder) and vae.modalities and modality in (None, *vae.modalities):
        vae = narrowed(vae, modality)
    elif modality is not None:
        one_of("modality", modality, list(modalities_of(flow_data)), "They are those of the flow's MuData.")
        vae = None
    flow_data = _data_for(flow_data, vae) if isinstance(vae, OneModality) else part_of(flow_data, modality)

    def rows_of(adata: AnnData | None) -> tuple[AnnData, np.ndarray]:
        may_lack = adata is not None and _keys.MODALITY in adata.uns
        return (adata, rows_in(experiment, adata.obs_names)) if may_lack else locate(experiment, adata)  # type: ignore[union-attr]

    if layer is not None:
        return Counts.checked(*rows_of(flow_data), layer)
    layers = [None if vae is None else vae.get_setup_arg("layer"), None, "counts"]
    for is_models in (False, True):
        if (adata := getattr(vae, "adata", None) if is_models else flow_data) is not None:
            has = (rows := rows_in(experiment, adata.obs_names)) >= 0
            if (has.any() if _keys.MODALITY in adata.uns else has.all()) and (
                found := Counts.find(adata, rows, layers)
            ):
                return found
    if vae is None and flow_data is not None and flow_data.n_vars:
        return Counts.checked(*rows_of(flow_data), None)
    raise ValueError("This needs the cells' counts. Load the models with their full data: `load(folder, adata)`.")


def _data_for(data: AnnData | None, vae: Any) -> AnnData | None:
    """Return the part of some data that a decoder is of."""
    return vae.part_of(data) if isinstance(vae, OneModality) else part_of(data, None)


class Join:
    """A flow's cells and a VAE. Making one checks that this VAE gives the flow's embedding.

    :attr:`vae`, :attr:`genes`, :attr:`data` and :meth:`counts` are of one ``modality``, by default the first.
    """

    def __init__(
        self, experiment: Experiment, flow_data: AnnData | None, vae: Decoder, modality: str | None = None
    ) -> None:
        self.model, self.experiment, self.cells, self._flow_data = vae, experiment, experiment.cells, flow_data
        self._narrow(modality)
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

    def _narrow(self, modality: str | None) -> None:
        self.vae: Decoder = narrowed(self.model, modality)
        self.genes, self.data = pd.Index(self.vae.get_var_names()), _data_for(self._flow_data, self.vae)
        one = self.vae.modality if isinstance(self.vae, OneModality) else None
        self._span: slice | None = None if one is None else one.span
        self.kind = "rna" if one is None else one.kind

    def of(self, modality: str | None) -> Self:
        """Return the same for another modality."""
        (other := copy(self))._narrow(modality)
        return other

    @property
    def parts(self) -> list[Self]:
        """The same for each modality, in order."""
        return [self.of(name) for name in self.model.modalities] or [self]

    def counts_in(self, data: AnnData, layer: str | None) -> Counts | None:
        """Return this modality's counts for each cell of any data, or None if it has no such modality."""
        if (part := _data_for(data, self.vae)) is None:
            return None
        return Counts.for_model(part, rows_of_part(data, part), layer, self.vae.get_setup_arg("layer"))

    def _try(self, adata: Any) -> bool | None:
        """Return whether the VAE embeds this data's cells as the flow has them, or None if it can't tell."""
        vae, layer, genes = self.model, self.model.get_setup_arg("layer"), pd.Index(self.model.get_var_names())
        if modalities_of(adata) and not vae.modalities:
            adata = self.data
        elif modalities_of(adata) and all(
            name in adata.mod and one.features(genes).isin(adata.mod[name].var_names).all()
            for name, one in vae.modalities.items()
        ):
            adata = side_by_side(adata, list(vae.modalities.values()), [], genes)
        rows, is_own = rows_in(self.experiment, adata.obs_names), adata is vae.adata
        shared = some_found(rows, CHECKED_CELLS)
        has_counts = adata.var_names.equals(genes) and (layer in adata.layers if layer else adata.X is not None)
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
        blocks = self._whole(cells)
        return blocks if self._span is None else ((part, block[:, self._span]) for part, block in blocks)

    def encode(self, counts: Any, cells: np.ndarray) -> np.ndarray:
        """Return where some cells would be with these counts, and their own of any other modality."""
        if self._span is not None:
            own = sparse.vstack([block for _, block in self._whole(cells)], format="csr")
            counts = sparse.hstack([own[:, : self._span.start], sparse.csr_matrix(counts), own[:, self._span.stop :]])
        return self.model.encode(counts, covariates_of=self.covariates_of(cells))

    def _whole(self, cells: np.ndarray) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        if self._counts is None or (self._rows[cells] < 0).any():
            raise ValueError("This needs the cells' counts. Load the VAE with its full data: `load(folder, adata)`.")
        return self._counts.blocks(cells)

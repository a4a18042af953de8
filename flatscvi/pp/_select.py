"""Cutting data to its most informative features."""

import logging
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from flatscvi import _keys
from flatscvi._checks import positions, some
from flatscvi._counts import check_counts, chunks, count_matrix, read_rows
from flatscvi.pp._genes import variable_genes
from flatscvi.pp._peaks import variable_peaks

RANKING_CELLS = 20_000

Quota = tuple[str, slice, int]  # a modality's kind, its columns, and how many of them to keep


def quotas(modalities: Iterable[Any], n_top_genes: int, n_top_peaks: int) -> list[Quota]:
    """Return what to keep of some modalities or, if there are none, of RNA."""
    found = [(one.kind, one.span, n_top_peaks if one.kind == "atac" else n_top_genes) for one in modalities]
    return found or [("rna", slice(0, None), n_top_genes)]


def cut_to_variable(
    matrix: Any, wanted: list[Quota], ranked_on: np.ndarray, seed: int | None, also: Any = ()
) -> tuple[sparse.csr_matrix, list[np.ndarray]]:
    """Return the counts of the features that vary most among the rows ``ranked_on``, and each modality's columns."""
    sample = read_rows(matrix, np.sort(np.random.default_rng(seed).permutation(ranked_on)[:RANKING_CELLS]))
    chosen = []
    for kind, span, n_top in wanted:
        own, columns = sample[:, span], np.arange(matrix.shape[1])[span]
        best = (variable_peaks if kind == "atac" else variable_genes)(own[np.diff(own.indptr) > 0], n_top)
        chosen.append(np.union1d(columns[best], np.intersect1d(also, columns)).astype(int))
    return sparse.vstack([block[:, np.concatenate(chosen)] for _, block in chunks(matrix)], format="csr"), chosen


def with_counts(counts: sparse.csr_matrix, names: pd.Index) -> np.ndarray:
    """Return which cells have any counts left, and say that the others are dropped."""
    if not (keep := np.diff(counts.indptr) > 0).all():
        logging.getLogger(_keys.LOGGER).warning(
            f"Dropped {(~keep).sum():,} cells with no counts in the chosen genes: {some(names[~keep])}."
        )
    return keep


def _select(adata: AnnData, kind: str, n_top: int, layer: str | None, seed: int | None, keep: Any) -> AnnData:
    check_counts(adata, layer, allow_empty=kind == "atac")
    also = () if keep is None else positions(keep, adata.var_names, "genes")
    wanted, everyone = [(kind, slice(0, None), n_top)], np.arange(adata.n_obs)
    counts, (features,) = cut_to_variable(count_matrix(adata, layer), wanted, everyone, seed, also)
    cells = everyone if kind == "atac" else np.flatnonzero(with_counts(counts, adata.obs_names))
    return AnnData(
        counts if len(cells) == adata.n_obs else counts[cells],
        obs=adata.obs.iloc[cells].copy(),
        var=adata.var.iloc[features].copy(),
        obsm={key: getattr(value, "iloc", value)[cells] for key, value in adata.obsm.items()},
        uns={key: deepcopy(value) for key, value in adata.uns.items() if not key.startswith("_scvi")},
    )


def select_genes(
    adata: AnnData, n_top_genes: int = 2000, layer: str | None = None, seed: int | None = 0, *, keep: Any = None
) -> AnnData:
    """Return a copy of the data with the raw counts of only its most variable genes.

    Genes are ranked by :func:`variable_genes`, on at most 20,000 random cells. A cell with no counts in the chosen
    genes is dropped, with a message.

    Parameters
    ----------
    adata
        Raw counts, which are not changed. The data may be backed.
    n_top_genes
        Keep at most this many genes for their variability.
    layer
        The layer with the counts, if they are not in ``X``.
    seed
        Seed of the choice of cells on which genes are ranked.
    keep
        Genes to keep as well, however little they vary.

    Returns
    -------
    A new AnnData in memory, with sparse counts in ``X`` and the genes in their original order. ``obs``, ``var``,
    ``obsm`` and ``uns`` (but for scvi-tools' own entries) are kept; layers, graphs, ``varm`` and ``raw`` are not.

    Examples
    --------
    >>> selected = pp.select_genes(adata, n_top_genes=20, layer="counts")
    >>> adata.n_vars, selected.n_vars
    (40, 20)
    """
    return _select(adata, "rna", n_top_genes, layer, seed, keep)


def select_peaks(
    adata: AnnData, n_top_peaks: int = 20_000, layer: str | None = None, seed: int | None = 0, *, keep: Any = None
) -> AnnData:
    """Return a copy of ATAC data with only the peaks that differ most between kinds of cell.

    One cell has too few fragments to show whether a peak varies. So like cells are pooled, by latent semantic indexing,
    and peaks are ranked by their Poisson deviance over the pools. A peak that is open everywhere scores nothing.

    Parameters
    ----------
    adata
        Counts of fragments or reads, which are not changed. The data may be backed.
    n_top_peaks
        Keep at most this many peaks for their variability.
    layer, seed, keep
        As for :func:`select_genes`.

    Returns
    -------
    What :func:`select_genes` does, but with every cell: one with no counts left is used for its other modalities.
    """
    return _select(adata, "atac", n_top_peaks, layer, seed, keep)

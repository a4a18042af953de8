"""Choosing variable genes."""

import logging
import warnings
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from threadpoolctl import threadpool_limits

from flatscvi import _keys
from flatscvi._checks import positions, some, whole
from flatscvi._counts import check_counts, chunks, count_matrix, normalised, read_rows, row_sums

logger = logging.getLogger(_keys.LOGGER)

RANKING_CELLS = 20_000
MIN_SHARE_OF_CELLS = 0.001


def variable_genes(counts: sparse.csr_matrix, n_top_genes: int) -> np.ndarray:
    """Find the most variable genes, by scanpy's default method on log-normalised counts.

    Genes seen in under 3 cells, or under 0.1% of them, are not considered. For an AnnData, use :func:`select_genes`.

    Parameters
    ----------
    counts
        Raw counts, cells × genes, as a sparse CSR matrix.
    n_top_genes
        How many genes to choose. If the matrix has no more than this, all are returned, however rarely seen.

    Returns
    -------
    The genes' positions in increasing order: fewer than ``n_top_genes`` if too few are seen often enough.
    """
    import scanpy as sc

    if counts.shape[1] <= whole("n_top_genes", n_top_genes):
        return np.arange(counts.shape[1])
    n_cells = np.bincount(counts.indices, minlength=counts.shape[1])
    seen = np.flatnonzero(n_cells >= max(3, MIN_SHARE_OF_CELLS * counts.shape[0]))
    if len(seen) <= n_top_genes:
        return seen
    logged = AnnData(normalised(counts, float(np.median(row_sums(counts))))[:, seen].log1p())
    # scanpy starts numba, whose OpenMP layer would leave PyTorch with every core, whatever OMP_NUM_THREADS says.
    with warnings.catch_warnings(), threadpool_limits(None):
        warnings.simplefilter("ignore")
        table = sc.pp.highly_variable_genes(logged, n_top_genes=n_top_genes, inplace=False)
    return np.sort(seen[np.argsort(-table["dispersions_norm"].to_numpy(), kind="stable")[:n_top_genes]])


def cut_to_variable_genes(
    matrix: Any, names: pd.Index, ranked_on: np.ndarray, n_top_genes: int, seed: int | None, also: Any = ()
) -> tuple[sparse.csr_matrix, np.ndarray, np.ndarray]:
    """Return the counts of the genes that vary most among the rows ``ranked_on``, and the cells and genes kept."""
    sample = np.sort(np.random.default_rng(seed).permutation(ranked_on)[:RANKING_CELLS])
    genes = np.union1d(variable_genes(read_rows(matrix, sample), n_top_genes), also).astype(int)
    counts = sparse.vstack([block[:, genes] for _, block in chunks(matrix)], format="csr")
    keep = np.diff(counts.indptr) > 0
    if not keep.all():
        logger.warning(f"Dropped {(~keep).sum():,} cells with no counts in the chosen genes: {some(names[~keep])}.")
        counts = counts[keep]
    return counts, keep, genes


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
    check_counts(adata, layer)
    matrix, everyone = count_matrix(adata, layer), np.arange(adata.n_obs)
    also = () if keep is None else positions(keep, adata.var_names, "genes")
    counts, cells, genes = cut_to_variable_genes(matrix, adata.obs_names, everyone, n_top_genes, seed, also)
    return AnnData(
        counts,
        obs=adata.obs[cells].copy(),
        var=adata.var.iloc[genes].copy(),
        obsm={key: value[cells] for key, value in adata.obsm.items()},
        uns={key: deepcopy(value) for key, value in adata.uns.items() if not key.startswith("_scvi")},
    )

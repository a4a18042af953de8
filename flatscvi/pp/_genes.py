"""Choosing variable genes."""

import warnings

import numpy as np
from anndata import AnnData
from scipy import sparse
from threadpoolctl import threadpool_limits

from flatscvi._checks import whole
from flatscvi._counts import normalised, row_sums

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

"""Choosing variable peaks."""

import numpy as np
from scipy import sparse
from scipy.special import xlogy
from sklearn.cluster import KMeans
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from flatscvi._checks import whole
from flatscvi._counts import membership

MIN_CELLS = 3
N_COMPONENTS = 15
MAX_POOLS, POOL_CELLS = 30, 100


def variable_peaks(counts: sparse.csr_matrix, n_top_peaks: int) -> np.ndarray:
    """Return the positions of the peaks that differ most between pools of like cells, in increasing order."""
    if counts.shape[1] <= whole("n_top_peaks", n_top_peaks):
        return np.arange(counts.shape[1])
    seen = np.flatnonzero(np.bincount(counts.indices, minlength=counts.shape[1]) >= MIN_CELLS)
    if len(seen) <= n_top_peaks:
        return seen
    is_open = counts[:, seen].sign()  # the same for reads as for fragments
    lsi = TruncatedSVD(min(N_COMPONENTS, *is_open.shape), random_state=0)
    components = lsi.fit_transform(TfidfTransformer().fit_transform(is_open))[:, 1:]  # the first is depth
    pools = KMeans(int(np.clip(len(components) // POOL_CELLS, 2, MAX_POOLS)), n_init=1, random_state=0)
    observed = (membership(pools.fit_predict(normalize(components))) @ is_open).toarray()
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    deviance = xlogy(observed, observed / np.maximum(expected, 1e-30)).sum(axis=0)
    return np.sort(seen[np.argsort(-deviance, kind="stable")[:n_top_peaks]])

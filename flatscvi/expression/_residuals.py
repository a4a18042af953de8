"""What a decoder misses of a time point."""

import numpy as np
import pandas as pd
from scipy import sparse

MAX_CELLS, MIN_CELLS, ALL_CELLS = 2000, 200, 30_000  # of each time point, and of all together


def by_time(times: np.ndarray, rng: np.random.Generator) -> dict[float, np.ndarray]:
    """Return the places of each time's cells, or of as many random ones as a residual needs."""
    places = pd.Series(times).groupby(times).indices
    n_cells = int(np.clip(ALL_CELLS / len(places), MIN_CELLS, MAX_CELLS))
    return {time: np.sort(rng.permutation(own)[:n_cells]) for time, own in places.items()}


def log_residual(counts: sparse.csr_matrix, depths: np.ndarray, proportions: np.ndarray) -> np.ndarray:
    """Return the log ratio, for each gene, of some cells' observed mean share to their decoded one.

    The prior and the penalty both pull a small or outlying population towards the others. The misfit is large in a few
    genes and noise in most, so a gene keeps only what exceeds its sampling noise (the non-negative garrote).
    """
    shares = sparse.csr_array(sparse.diags_array(1 / depths) @ counts)
    observed, expected = shares.sum(axis=0), proportions.sum(axis=0, dtype=float) + 1e-30
    ratio, squares = observed / expected, np.einsum("ij,ij->j", proportions, proportions, dtype=float)
    scatter = shares.power(2).sum(axis=0) - 2 * ratio * shares.multiply(proportions).sum(axis=0) + ratio**2 * squares
    noise = np.maximum(scatter, (1 / depths).astype(np.float32) @ proportions)
    excess = observed - expected
    kept = excess * np.maximum(0, 1 - noise / np.maximum(excess**2, 1e-30))
    return np.log1p(kept / (expected + 1 / np.median(depths))).astype(np.float32)

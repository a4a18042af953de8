"""Measures built on nearest neighbours."""

from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from flatscvi._checks import one_of, points, whole
from flatscvi.metrics._distances import MAX_CELLS, subsampled


def density_and_coverage(
    real: Any, generated: Any, k: int = 10, n_pcs: int | None = 50, max_cells: int = MAX_CELLS, seed: int | None = 0
) -> tuple[float, float]:
    """Return density (Eq. 40) and coverage (Eq. 41) after Naeem et al. (2020). Both are near 1 for a perfect match.

    Populations with more than ``n_pcs`` dimensions are projected on one basis, the real cells' principal components.
    At most ``max_cells`` random cells of each are used.
    """
    real, generated = subsampled(real, generated, max_cells, seed)
    if len(real) <= whole("k", k):
        raise ValueError(f"{k} neighbours need more than {k} real cells, and there are {len(real)}. Lower `k`.")
    if n_pcs is not None and real.shape[1] > n_pcs:
        basis = PCA(min(n_pcs, len(real) - 1), random_state=0).fit(real)
        real, generated = basis.transform(real), basis.transform(generated)
    inside = cdist(real, generated) < np.partition(cdist(real, real), k, axis=1)[:, k, None]
    return float(inside.sum() / (k * len(generated))), float(inside.any(axis=1).mean())


def velocity_consistency(
    z: Any,
    velocity: Any,
    k: int = 30,
    similarity: Literal["cosine", "pearson"] = "cosine",
    max_cells: int = 50_000,
    seed: int | None = 0,
) -> float:
    """Return the mean similarity of a cell's velocity to those of its ``k`` nearest neighbours.

    ``"pearson"`` is Eq. 42 as printed. It centres each vector over the latent axes, so it changes when the space is
    rotated; ``"cosine"`` does not. At most ``max_cells`` random cells are used.
    """
    one_of("similarity", similarity, ["cosine", "pearson"])
    z, velocity = points(z), points(velocity, name="velocity")
    if len(z) != len(velocity) or len(z) <= whole("k", k):
        raise ValueError(
            f"`z` and `velocity` need the same cells, more than {k}; they have {len(z)} and {len(velocity)}."
        )
    rows = np.random.default_rng(seed).permutation(len(z))[:max_cells]
    z, velocity = z[rows], velocity[rows]
    if similarity == "pearson":
        velocity = velocity - velocity.mean(axis=1, keepdims=True)
    unit = velocity / np.maximum(np.linalg.norm(velocity, axis=1, keepdims=True), np.finfo(float).tiny)
    neighbours = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(z - z.mean(axis=0)).kneighbors_graph()
    return float((unit * (neighbours @ unit)).sum(axis=1).mean() / k)

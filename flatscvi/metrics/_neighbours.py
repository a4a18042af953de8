"""Measures built on nearest neighbours."""

from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

from flatscvi._checks import one_of, points, whole
from flatscvi._neighbours import nearest
from flatscvi.metrics._distances import MAX_CELLS, subsampled


def density_and_coverage(
    real: Any, generated: Any, k: int = 10, n_pcs: int | None = 50, max_cells: int = MAX_CELLS, seed: int | None = 0
) -> tuple[float, float]:
    """Measure whether generated cells lie among the real ones, and whether they reach all of them.

    A real cell's neighbourhood extends to its ``k``-th nearest real cell. Density (Eq. 40) is the mean number of
    neighbourhoods that hold a generated cell, divided by ``k``. Coverage (Eq. 41) is the share of neighbourhoods that
    hold any generated cell. Both are after Naeem et al. (2020).

    Parameters
    ----------
    real, generated
        The two populations, each cells × dimensions.
    k
        The number of neighbours. There must be more real cells than this.
    n_pcs
        Populations with more dimensions than this are projected on one basis, the real cells' first ``n_pcs`` principal
        components. With ``None`` they are never projected.
    max_cells
        Use at most this many random cells of each population.
    seed
        Seed of that choice of cells.

    Returns
    -------
    The density and the coverage. Both are near 1 for a perfect match.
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
    """Return the mean similarity of a cell's velocity to those of its nearest neighbours.

    Parameters
    ----------
    z
        The cells' positions, cells × dimensions, among which neighbours are found.
    velocity
        The velocities of the same cells, in the same order.
    k
        The number of neighbours. There must be more cells than this.
    similarity
        ``"cosine"`` or ``"pearson"``, which is Eq. 42 as printed. ``"pearson"`` centres each vector over the latent
        axes, so it changes when the space is rotated; ``"cosine"`` does not.
    max_cells
        Use at most this many random cells.
    seed
        Seed of that choice of cells.

    Returns
    -------
    A number from −1 to 1. It is 1 if neighbours all move in the same direction.
    """
    one_of("similarity", similarity, ["cosine", "pearson"])
    z, velocity = points(z), points(velocity, name="velocity")
    if len(z) != len(velocity) or len(z) <= whole("k", k):
        raise ValueError(
            f"`z` and `velocity` need the same cells, more than {k}; they have {len(z)} and {len(velocity)}."
        )
    rows = np.random.default_rng(seed).permutation(len(z))[: whole("max_cells", max_cells, k + 1)]
    z, velocity = z[rows], velocity[rows]
    if similarity == "pearson":
        velocity = velocity - velocity.mean(axis=1, keepdims=True)
    unit = velocity / np.maximum(np.linalg.norm(velocity, axis=1, keepdims=True), np.finfo(float).tiny)
    neighbours = nearest(z, k)[1]
    return float(np.mean([(unit * unit[column]).sum(axis=1).mean() for column in neighbours.T]))

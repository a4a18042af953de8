"""Distances between two populations."""

from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist, pdist

from flatscvi._checks import fits_in_memory, one_of, points, whole
from flatscvi.transport import solve_exact

MAX_CELLS = 5000


def subsampled(x: Any, y: Any, max_cells: int, seed: int | None, min_cells: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return two populations, checked, each cut to a random ``max_cells`` if it is larger."""
    x = points(x, name="x")
    y, rng = points(y, x.shape[1], "y"), np.random.default_rng(seed)
    if min(len(x), len(y), whole("max_cells", max_cells)) < min_cells:
        raise ValueError(f"Each population needs at least {min_cells} cells, and they have {len(x)} and {len(y)}.")
    x, y = (a if len(a) <= max_cells else a[rng.choice(len(a), max_cells, replace=False)] for a in (x, y))
    fits_in_memory((max(len(x), len(y)),) * 2, 48, "Lower `max_cells`.")
    return x, y


def wasserstein(x: Any, y: Any, p: Literal[1, 2] = 2, max_cells: int = MAX_CELLS, seed: int | None = 0) -> float:
    """Return the exact Wasserstein distance: how far cells must move to turn one population into the other.

    It raises a ``RuntimeError`` if the solver does not converge.

    Parameters
    ----------
    x, y
        The two populations, each cells × dimensions. Their numbers of cells may differ.
    p
        1 for W1, the mean Euclidean distance moved, or 2 for W2, its root mean square.
    max_cells
        Use at most this many random cells of each population.
    seed
        Seed of that choice of cells.

    Returns
    -------
    The distance, in the units of ``x`` and ``y``.

    Examples
    --------
    A population that is shifted as a whole is as far away as the shift is long.

    >>> x = np.random.default_rng(0).normal(size=(100, 2))
    >>> round(metrics.wasserstein(x, x + [3, 4]), 3)
    5.0
    """
    one_of("p", p, [1, 2])
    cost = cdist(*subsampled(x, y, max_cells, seed)) ** p
    return float((solve_exact(cost).plan * cost).sum() ** (1 / p))


def energy_distance(x: Any, y: Any, max_cells: int = MAX_CELLS, seed: int | None = 0) -> float:
    """Return the energy distance: how much further apart cells are between two populations than within them.

    It is 2 E‖x − y‖ − E‖x − x′‖ − E‖y − y′‖, estimated by the unbiased U-statistic.

    Parameters
    ----------
    x, y
        The two populations, each cells × dimensions. Their numbers of cells may differ, and must be at least 2.
    max_cells
        Use at most this many random cells of each population.
    seed
        Seed of that choice of cells.

    Returns
    -------
    The distance. For two samples of one population it scatters around 0, so it can be negative.

    Examples
    --------
    >>> z, day = adata.obsm["true_state"], adata.obs["day"]
    >>> metrics.energy_distance(z[day == 0], z[day == 8]) > metrics.energy_distance(z[day == 0], z[day == 2])
    True
    >>> metrics.energy_distance([[0], [1]], [[10], [11]])
    18.0
    """
    x, y = subsampled(x, y, max_cells, seed, 2)
    return float(2 * cdist(x, y).mean() - pdist(x).mean() - pdist(y).mean())


def mmd(
    x: Any,
    y: Any,
    kernel: Literal["rbf", "polynomial"] = "rbf",
    bandwidth: float | None = None,
    degree: int = 2,
    max_cells: int = MAX_CELLS,
    seed: int | None = 0,
) -> float:
    """Return the unbiased squared maximum mean discrepancy (MMD) between two populations.

    Parameters
    ----------
    x, y
        The two populations, each cells × dimensions. Their numbers of cells may differ, and must be at least 2.
    kernel
        The similarity of two cells a and b in d dimensions. ``"rbf"`` is exp(−‖a − b‖² / 2h²), and ``"polynomial"`` is
        (a·b / d + 1)^``degree``.
    bandwidth
        The width h of the ``"rbf"`` kernel. By default it is the median distance within ``x``, so give the real cells
        first.
    degree
        The power of the ``"polynomial"`` kernel.
    max_cells
        Use at most this many random cells of each population.
    seed
        Seed of that choice of cells.

    Returns
    -------
    The squared discrepancy. For two samples of one population it scatters around 0, so it can be negative.
    """
    one_of("kernel", kernel, ["rbf", "polynomial"])
    x, y = subsampled(x, y, max_cells, seed, 2)
    width = bandwidth or (np.median(pdist(x)) if kernel == "rbf" else 1) or 1

    def mean_kernel(a: np.ndarray, b: np.ndarray, same: bool) -> float:
        values = (
            np.exp(-cdist(a, b, "sqeuclidean") / (2 * width**2))
            if kernel == "rbf"
            else (a @ b.T / a.shape[1] + 1) ** degree
        )
        return float((values.sum() - values.trace()) / (len(a) * (len(a) - 1)) if same else values.mean())

    return mean_kernel(x, x, True) + mean_kernel(y, y, True) - 2 * mean_kernel(x, y, False)


def mean_distance(x: Any, y: Any) -> float:
    """Return the Euclidean distance between the means of two populations.

    Parameters
    ----------
    x, y
        The two populations, each cells × dimensions. All their cells are used.

    Returns
    -------
    The distance, in the units of ``x`` and ``y``.
    """
    x = points(x, name="x")
    return float(np.linalg.norm(x.mean(axis=0) - points(y, x.shape[1], "y").mean(axis=0)))

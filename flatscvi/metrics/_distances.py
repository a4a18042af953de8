"""Distances between two populations."""

from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist, pdist

from flatscvi._checks import fits_in_memory, one_of, points, whole
from flatscvi.transport import exact_plan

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
    """Return the exact Wasserstein distance W1 or W2, between at most ``max_cells`` random cells of each population.

    It raises if the solver does not converge.
    """
    one_of("p", p, [1, 2])
    cost = cdist(*subsampled(x, y, max_cells, seed)) ** p
    return float(np.vdot(exact_plan(cost), cost) ** (1 / p))


def energy_distance(x: Any, y: Any, max_cells: int = MAX_CELLS, seed: int | None = 0) -> float:
    """Return 2 E‖x − y‖ − E‖x − x′‖ − E‖y − y′‖, on at most ``max_cells`` random cells of each population.

    It is the unbiased U-statistic, so for two samples of one population it scatters around 0 and can be negative.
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
    """Return the unbiased squared maximum mean discrepancy, on at most ``max_cells`` random cells of each population.

    The ``"rbf"`` kernel is exp(−‖a − b‖² / 2h²), where the ``bandwidth`` h is by default the median distance within
    ``x``, so give the real cells first. The ``"polynomial"`` kernel is (a·b / d + 1)^``degree``.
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
    """Return the Euclidean distance between the means of two whole populations."""
    x = points(x, name="x")
    return float(np.linalg.norm(x.mean(axis=0) - points(y, x.shape[1], "y").mean(axis=0)))

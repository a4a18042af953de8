"""Paths through matched cells."""

import numpy as np
from scipy.interpolate import CubicSpline
from torch import Tensor


def secant_slopes(times: np.ndarray) -> np.ndarray:
    """Return S such that ``S @ y`` is, at each time, the slope from the time point before to the one after.

    These are Catmull and Rom's slopes. A short gap counts for little in them, so its noise is not carried far.
    """
    points = np.arange(len(times))
    before, after, identity = np.maximum(points - 1, 0), np.minimum(points + 1, points[-1]), np.eye(len(times))
    return (identity[after] - identity[before]) / (times[after] - times[before])[:, None]


def spline_slopes(times: np.ndarray, gap: float) -> np.ndarray:
    """Return S such that ``S @ y`` is the slope, at each time, of the natural cubic spline through ``y``.

    Times much closer than the typical ``gap`` count as one knot, at their mean: the slope between them would be
    sampling noise divided by a tiny gap, and the spline would overshoot far on both sides.
    """
    knots = np.concatenate([[0], np.cumsum(np.diff(times) >= gap / 4)])
    average = np.eye(knots[-1] + 1)[:, knots]
    average /= average.sum(axis=1, keepdims=True)
    return CubicSpline(average @ times, average, bc_type="natural")(times, 1)


def hermite(x0: Tensor, x1: Tensor, s: Tensor, slopes: tuple[Tensor, ...] | None = None) -> tuple[Tensor, Tensor]:
    """Return the position and its derivative at ``s`` in [0, 1], on a path from ``x0`` to ``x1``.

    The path is straight (Eq. 9 and 10), or the cubic with the given ``slopes`` at its two ends.
    """
    step = x1 - x0
    if slopes is None:
        return x0 + s * step, step
    leave, arrive = slopes[0] - step, slopes[1] - step
    position = x0 + s * step + s * (1 - s) * ((1 - s) * leave - s * arrive)
    return position, step + (1 - s) * (1 - 3 * s) * leave - s * (2 - 3 * s) * arrive

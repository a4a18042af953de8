"""The population at any time, from observed cells that are pushed to it."""

import numpy as np

from flatscvi._checks import some
from flatscvi.experiment import Course
from flatscvi.flow._dynamics import NetworkDynamics
from flatscvi.transport import systematic_sample


def source_shares(course: Course, time: float, start: float | None, chosen: np.ndarray | None) -> dict[float, float]:
    """Return the time points from which a population is pushed to ``time``, with their shares.

    They are both neighbours, weighted by nearness; or ``start``; or those of the ``chosen`` cells (a mask).
    """
    if start is not None:
        return {start: 1.0}
    if chosen is not None:
        return {t: float(chosen[rows].sum()) for t, rows in zip(course.times, course.populations, strict=True)}
    if time > course.times[-1]:
        return {course.times[-1]: 1.0}
    segment = course.segment_at(time)
    s = (time - segment.start) / segment.gap
    return {segment.start: 1 - s, segment.end: s}


def population(
    dynamics: NetworkDynamics,
    course: Course,
    time: float,
    *,
    shares: dict[float, float],
    eligible: np.ndarray,
    n_cells: int | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``eligible`` cells (a mask) pushed to ``time``, and the observed cell that each comes from."""
    pools = {t: np.intersect1d(course.populations[course.knot(t)], np.flatnonzero(eligible)) for t in shares}
    shares = {t: share + 1e-12 for t, share in shares.items() if len(pools[t])}
    if not shares:
        raise ValueError(f"This arm has no such cells at time {some(pools)}, from which to reach {time:g}.")
    weights = np.array(list(shares.values())) / sum(shares.values())
    n_cells = round(weights @ [len(pools[t]) for t in shares]) if n_cells is None else n_cells
    counts = np.diff(np.round(np.cumsum([0, *weights]) * n_cells)).astype(int)
    drawn = [_draw(dynamics, pools[t], course, t, time, n, rng) for t, n in zip(shares, counts, strict=True) if n]
    order = rng.permutation(n_cells)
    return np.concatenate([z for z, _ in drawn])[order], np.concatenate([rows for _, rows in drawn])[order]


def _draw(
    dynamics: NetworkDynamics,
    rows: np.ndarray,
    course: Course,
    start: float,
    end: float,
    n: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``n`` of the cells ``rows`` moved from ``start`` to ``end``, weighted by their growth on the way."""
    z, log_weights = dynamics.experiment.cells.z, np.zeros(len(rows))
    if dynamics.grows:
        rows = rng.permutation(rows)[: max(4 * n, dynamics.settings.min_pool)]
        log_weights = dynamics.log_growth_along(z[rows], course, start, start, min(end, course.times[-1]))
    chosen = rows[systematic_sample(np.exp(log_weights - log_weights.max()), n, rng)]
    return dynamics.carry(z[chosen], course, start, end, (np.arange(n) + 0.5) / n), chosen

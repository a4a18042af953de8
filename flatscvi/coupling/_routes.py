"""Routes: which islands descend from which, and in what shares."""

from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from flatscvi._settings import Settings
from flatscvi.transport import relaxed_plan


class Shore:
    """One end of an interval: points, their masses, and their islands."""

    def __init__(self, x: np.ndarray, mass: np.ndarray, island: np.ndarray, reach: int) -> None:
        self.x, self.mass, self.reach = x, mass / mass.sum(), reach
        self.island = np.unique(island, return_inverse=True)[1]
        self.members = [np.flatnonzero(self.island == k) for k in range(self.island.max() + 1)]
        self.shares, self.sizes = np.bincount(self.island, self.mass), np.bincount(self.island)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sum rows of ``values``, one for each point, by island."""
        return np.stack([values[rows].sum(axis=0) for rows in self.members])

    def distance_to(self, cost: np.ndarray) -> np.ndarray:
        """Turn squared distances, these points × others, into islands × others: the mean over the nearest few."""
        return np.stack([_least(cost[rows], self.reach).mean(axis=0) for rows in self.members])

    def quartile(self, values: np.ndarray) -> np.ndarray:
        """Return each island's lower quartile of the rows of ``values``."""
        return np.stack([np.quantile(values[rows], 0.25, axis=0) for rows in self.members])

    def strays_of(self, chosen: np.ndarray) -> np.ndarray:
        """Return which islands are of a few cells only, and lie nearest to one of the ``chosen`` islands."""
        is_stray = self.sizes <= self.reach
        return is_stray & chosen[np.where(is_stray, np.inf, cdist(self.centres, self.centres)).argmin(axis=1)]

    @cached_property
    def centres(self) -> np.ndarray:
        """Each island's mean."""
        return self.total(self.x * self.mass[:, None]) / self.shares[:, None]

    @cached_property
    def spacing(self) -> np.ndarray:
        """The typical squared distance between neighbours, in each island."""
        within = (cdist(self.x[rows], self.x[rows], "sqeuclidean") for rows in self.members)
        return np.array([np.median(_least(cost, self.reach + 1).sum(axis=0)) / self.reach for cost in within])


def _least(values: np.ndarray, n: int) -> np.ndarray:
    return values if len(values) <= n else np.partition(values, n - 1, axis=0)[:n]


def find_routes(earlier: Shore, later: Shore, relaxation: float, settings: Settings) -> np.ndarray:
    """Return the share of the later cells on each route, earlier islands × later islands.

    Each later cell names the earlier island that is nearest to it, so an island's share is free to change; only a
    small price, set by ``relaxation``, holds it to its prior. An island with no route is lost, or new.
    """
    if len(earlier.shares) == len(later.shares) == 1:
        return np.ones((1, 1))
    shift = _common_shift(earlier, later, settings)
    cost = cdist(earlier.x + shift, later.x, "sqeuclidean")
    back, onward = earlier.distance_to(cost), later.distance_to(cost.T)
    price = relaxation * settings.price_of_growth * (earlier.x.var(axis=0).sum() + later.x.var(axis=0).sum()) + 1e-12

    tempting, allowed = _plausible(earlier, later, shift, gaps=(back, onward), slack=price, settings=settings)

    # An island of n cells grows at most n²-fold, or a few that are ahead of the rest would be everyone's ancestors.
    # A low prior doesn't lower that limit: it is about how little a few cells can show.
    most = np.maximum(earlier.shares, earlier.sizes / len(earlier.x)) * earlier.sizes**2
    plan = relaxed_plan(np.where(allowed[:, later.island], back, np.inf), earlier.shares, later.mass, price, most)
    named = later.total(plan.T).T
    nearest = np.where(tempting[earlier.island], onward.T, np.inf).argmin(axis=1)
    sought = earlier.total(np.eye(len(later.shares))[nearest] * earlier.mass[:, None]) * tempting

    # The few cells at an island's edge that look the other way would leak at every interval, and the leaks add up.
    is_main = (sought > 0) & (sought >= np.minimum(settings.main_route * earlier.shares, sought.max(axis=1))[:, None])
    is_named = named >= np.minimum(settings.least_route * later.shares, named.max(axis=0))
    routes = np.maximum(named * (is_named | is_main), settings.least_growth * sought * is_main)
    return routes * later.shares / np.maximum(routes.sum(axis=0), np.finfo(float).tiny)


def _plausible(
    earlier: Shore, later: Shore, shift: np.ndarray, *, gaps: tuple, slack: float, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the routes that an earlier island may seek, and the wider set that a later cell may name."""
    back, onward = gaps
    # A route is too long if one of its islands has a counterpart that is far nearer.
    gap = np.minimum(later.quartile(back.T).T, earlier.quartile(onward.T))
    apart = cdist(earlier.centres + shift, later.centres, "sqeuclidean")
    moves = shift @ shift + np.minimum.outer(
        _move(apart, settings.room * earlier.shares, later.shares),
        _move(apart.T, settings.room * later.shares, earlier.shares),
    )
    spacing = np.maximum.outer(earlier.spacing, later.spacing)
    allowed = gap <= settings.far_moves * moves + settings.far_spacings * spacing + slack
    # A type that vanishes has not turned into one that appears, if they are as far apart as unrelated types are.
    refused = settings.distinct * np.where(allowed, np.inf, apart)
    tempting = allowed & (apart < refused.min(axis=1, keepdims=True))
    allowed = tempting | (allowed & (apart < refused.min(axis=0)))
    # A stray cell or two are no type of their own: they are lost, or new, only with the island beside them.
    tempting |= earlier.strays_of(allowed.any(axis=1))[:, None] & (gap == gap.min(axis=1, keepdims=True))
    allowed |= tempting | (later.strays_of(allowed.any(axis=0)) & (gap == gap.min(axis=0)))
    return tempting, allowed


def _move(apart: np.ndarray, needed: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Return how far each row's island must look for islands that have the ``needed`` share between them."""
    order = np.argsort(apart, axis=1)
    enough = (np.cumsum(available[order], axis=1) >= needed[:, None]).argmax(axis=1)
    return np.take_along_axis(apart, order, axis=1)[np.arange(len(apart)), enough]


def _common_shift(earlier: Shore, later: Shore, settings: Settings) -> np.ndarray:
    """Return the shift that best lays the earlier cells on the later, lest a row of islands be matched one off.

    The means also differ when only shares have changed, so a shift must fit much better than none.
    """
    cost, step = cdist(earlier.x, later.x, "sqeuclidean"), later.mass @ later.x - earlier.mass @ earlier.x
    ahead = np.subtract.outer(earlier.x @ step, later.x @ step)

    def misfit(s: float) -> float:
        shifted = cost + 2 * s * ahead
        # Types come and go, so a good fit at one end is enough.
        ends = np.array([earlier.mass @ shifted.min(axis=1), later.mass @ shifted.min(axis=0)]) + s**2 * step @ step
        return float(np.sqrt(np.abs(ends.prod()))) * (settings.shift_gain if s else 1)

    return min(np.linspace(0, 1, settings.n_shifts), key=misfit) * step

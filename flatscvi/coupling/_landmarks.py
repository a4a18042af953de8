"""Weighted samples of cells that cover the space."""

import numpy as np

from flatscvi._neighbours import nearest
from flatscvi._settings import Settings


def cover(
    x: np.ndarray, weight: np.ndarray, n: int, settings: Settings, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of at most ``n`` points, and the weight that each stands for.

    A point is likelier to be chosen where points are sparse, and then stands for less, so that the sample is unbiased
    and yet holds every rare type. The draw is spread evenly over regions, which keeps their shares almost exact.
    """
    if len(x) <= n:
        return np.arange(len(x)), weight
    pilots = x[rng.choice(len(x), min(settings.pilots, len(x)), replace=False)]
    distances, closest = nearest(pilots, settings.pilot_rank, x)
    remote = distances[:, -1] / (np.median(distances[:, -1]) or 1)
    remote = np.minimum(remote, 4) ** 6
    chance = _capped(weight / weight.sum() + np.minimum(remote, remote * len(x) / (4 * remote.sum())) / len(x), n)
    region = nearest(pilots[: settings.regions], 1, x)[1][:, 0]
    order = np.lexsort((rng.random(len(x)), closest[:, 0], region))
    chosen = np.unique(order[np.searchsorted(np.cumsum(chance[order]), np.arange(n) + rng.uniform(0.01, 0.99))])
    stands_for = weight[chosen] / chance[chosen]
    return chosen, stands_for * weight.sum() / stands_for.sum()


def _capped(priority: np.ndarray, n: int) -> np.ndarray:
    """Return chances that sum to ``n``: in proportion to ``priority``, but at most 1."""
    ranked = np.sort(priority)[::-1]
    rest = np.cumsum(ranked[::-1])[::-1][:n]
    return np.minimum(1, priority * ((n - np.arange(n)) / rest).max())

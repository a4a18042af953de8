"""Islands: the populations of one time point that don't touch."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from flatscvi._neighbours import nearest
from flatscvi._settings import Settings
from flatscvi.coupling._landmarks import cover


class _Piece(NamedTuple):
    rows: np.ndarray
    mean: np.ndarray
    scatter: np.ndarray


def _piece(x: np.ndarray, rows: np.ndarray) -> _Piece:
    mean = x[rows].mean(axis=0)
    return _Piece(rows, mean, (x[rows] - mean).T @ (x[rows] - mean))


def find_islands(x: np.ndarray, weight: np.ndarray, settings: Settings) -> np.ndarray:
    """Return each point's island, numbered from 0.

    The points are cut into small parts, and the nearest two pieces that touch are merged until none do. Overlap is
    judged whatever their sizes, so that a rare type beside a common one stays apart.
    """
    islands, n_parts = np.zeros(len(x), int), min(settings.max_parts, len(x) // settings.part_cells)
    if n_parts < 2:
        return islands
    part = fcluster(linkage(x, "ward"), n_parts, "maxclust")
    pieces = {int(name): _piece(x, np.flatnonzero(part == name)) for name in np.unique(part)}
    within = sum(piece.scatter for piece in pieces.values()) / len(x)
    # In few dimensions the parts are so small that a chance gap between them would look wide.
    variance = max(np.trace(within), settings.least_spread * x.var(axis=0).sum()) / x.shape[1] + 1e-12
    prior = settings.prior_cells * settings.prior_spread * (within + variance * np.eye(x.shape[1])) / 2

    def distance(a: int, b: int) -> float:
        return float(np.square(pieces[a].mean - pieces[b].mean).sum())

    untried = {pair: distance(*pair) for pair in combinations(pieces, 2)}
    while untried:
        a, b = min(untried, key=untried.__getitem__)
        del untried[a, b]
        if _touch(x, weight, pieces[a], pieces[b], prior, settings):
            pieces[a] = _piece(x, np.concatenate([pieces[a].rows, pieces.pop(b).rows]))
            untried = {pair: value for pair, value in untried.items() if a not in pair and b not in pair}
            untried |= {(a, other): distance(a, other) for other in pieces if other != a}
    for number, piece in enumerate(pieces.values()):
        islands[piece.rows] = number
    return islands


def large_islands(x: np.ndarray, settings: Settings, least: int, rng: np.random.Generator) -> np.ndarray:
    """Return the islands of any number of points. One of under ``least`` points is joined to its nearest."""
    rows, weight = cover(x, np.ones(len(x)), settings.max_landmarks, settings, rng)
    island = find_islands(x[rows], weight, settings)
    sizes = np.bincount(island, weight)
    kept = sizes[island] >= min(least, sizes.max())
    return np.unique(island[kept][nearest(x[rows[kept]], 1, x)[1][:, 0]], return_inverse=True)[1]


def _touch(x: np.ndarray, weight: np.ndarray, a: _Piece, b: _Piece, prior: np.ndarray, settings: Settings) -> bool:
    """Return whether, along Fisher's discriminant, two pieces overlap or have no valley between them.

    A few cells can always be told from a few others, so each piece's scatter is padded with a ``prior``, or with
    the pair's own spread if that is wider.
    """
    direction = np.linalg.solve(a.scatter + b.scatter + prior, b.mean - a.mean)
    sizes, scatters = np.array([[len(p.rows), direction @ p.scatter @ direction] for p in (a, b)]).T
    padding = max(direction @ prior @ direction, settings.prior_cells * scatters.sum() / sizes.sum())
    variances = (scatters + padding) / (sizes + settings.prior_cells)
    if direction @ (b.mean - a.mean) <= settings.separation * np.sqrt(variances.mean()):
        return True

    # A long arm's mean is far from its trunk's, though cells lie all the way.
    n, rows = min(settings.bridge_cells, len(a.rows) // 2, len(b.rows) // 2), np.concatenate([a.rows, b.rows])
    if n < 2:
        return False
    rows = rows[np.argsort(x[rows] @ direction)]
    along, mass = x[rows] @ direction, np.cumsum(weight[rows])
    between = (along[n:] >= a.mean @ direction) & (along[:-n] <= b.mean @ direction)
    thinner = min(np.array([weight[p.rows].sum() for p in (a, b)]) / np.sqrt(12 * variances))
    return bool((mass[n:] - mass[:-n] > settings.bridge * thinner * (along[n:] - along[:-n]))[between].all())

"""Noticing cells that a decoder cannot explain."""

import numpy as np
from sklearn.preprocessing import normalize

from flatscvi._neighbours import nearest

NEIGHBOURS, ALLIES = 80, 12
FITTING_ROUNDS = 2
MAX_EFFECT = 1.0  # of a batch on a gene's log. A new type's markers are far beyond, so it can't pass for a batch.


def _allies(counts: np.ndarray, means: np.ndarray, near: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cells' residuals, the neighbours whose residuals are most alike, and their mean cosine."""
    means = means * (counts.sum(axis=1, keepdims=True) / means.sum(axis=1, keepdims=True))
    directions = normalize(residuals := np.arcsinh((counts - means) / np.sqrt(means + means**2 / 2 + 0.02)))
    cosines = np.take_along_axis(directions @ directions.T, near, axis=1)
    best = np.argsort(cosines, axis=1)[:, -ALLIES:]
    return residuals, np.take_along_axis(near, best, axis=1), np.take_along_axis(cosines, best, axis=1).mean(axis=1)


def _of_most(scores: np.ndarray, allies: np.ndarray) -> np.ndarray:
    """Return the score that most of each cell's allies reach."""
    return np.quantile(scores[allies], 0.3, axis=1)


def _backed(scores: np.ndarray, allies: np.ndarray) -> np.ndarray:
    """Ask that most allies miss too: a new type may lie among known cells, and be allied with some by chance."""
    return (scores + _of_most(scores, allies)) / 2


def misfit(z: np.ndarray, counts: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return how far each cell of one sample departs from its decoded means as some of its neighbours do.

    Noise is a cell's own, but a type that the decoder cannot make misses in the same genes in all its cells. What the
    sample's better half misses is put down to its batch.
    """
    if len(z) <= ALLIES:
        return np.zeros(len(z))
    residuals, allies, cosines = _allies(counts, means, near := nearest(z, NEIGHBOURS)[1])
    for _ in range(FITTING_ROUNDS):
        better = ((scores := _backed(cosines, allies)) <= np.median(scores)).astype(np.float32)
        effect = np.clip((better @ counts + 1) / (better @ means + 1), np.exp(-MAX_EFFECT), np.exp(MAX_EFFECT))
        residuals, allies, cosines = _allies(counts, means * effect.astype(np.float32), near)
    # A type differs from its kin in a few markers, so a gene counts by the square of the allies' excess in it.
    excess = np.maximum(sum(residuals[column] for column in allies.T) / ALLIES, 0)
    own = np.sqrt(np.maximum(np.vecdot(residuals, excess * normalize(excess, "max")), 0))
    # A known cell with a stray count of a marker is allied with the new type, but shows far less of it than they do.
    return _backed(own, allies) * (2 * own > _of_most(own, allies))

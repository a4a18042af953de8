"""Noticing cells that a decoder cannot explain."""

import numpy as np
from sklearn.preprocessing import normalize

from flatscvi._neighbours import nearest

NEIGHBOURS, ALLIES = 40, 8
FITTING_ROUNDS = 2
MAX_EFFECT = 1.0  # of a batch on a gene's log. A new type's markers are far beyond, so it can't pass for a batch.


def _agreement(counts: np.ndarray, means: np.ndarray, near: np.ndarray) -> np.ndarray:
    means = means * (counts.sum(axis=1, keepdims=True) / means.sum(axis=1, keepdims=True))
    residuals = normalize(np.arcsinh((counts - means) / np.sqrt(means + means**2 / 2 + 0.02)))
    cosines = np.take_along_axis(residuals @ residuals.T, near, axis=1)
    allies = np.argsort(cosines, axis=1)[:, -ALLIES:]
    own = np.take_along_axis(cosines, allies, axis=1).mean(axis=1)
    # Most allies must miss too: a new type may lie among known cells, and be allied with some of them by chance.
    return (own + 2 * np.quantile(own[np.take_along_axis(near, allies, axis=1)], 0.3, axis=1)) / 3


def misfit(z: np.ndarray, counts: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return how far each cell of one sample departs from its decoded means as some of its neighbours do.

    Noise is a cell's own, but a type that the decoder cannot make misses in the same genes in all its cells. What the
    sample's better half misses is put down to its batch.
    """
    if len(z) <= ALLIES:
        return np.zeros(len(z))
    scores = _agreement(counts, means, near := nearest(z, NEIGHBOURS)[1])
    for _ in range(FITTING_ROUNDS):
        better = (scores <= np.median(scores)).astype(np.float32)
        effect = np.clip((better @ counts + 1) / (better @ means + 1), np.exp(-MAX_EFFECT), np.exp(MAX_EFFECT))
        scores = _agreement(counts, means * effect.astype(np.float32), near)
    return scores

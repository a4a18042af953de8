"""Exact nearest neighbours."""

import numpy as np
from sklearn.neighbors import NearestNeighbors


def nearest(known: np.ndarray, k: int, queries: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and positions, each queries × k, of the nearest ``known`` points, nearest first.

    Without ``queries`` they are each known point's nearest others. Where there are fewer than ``k``, all are returned.
    """
    centre = known.mean(axis=0)  # distances come from inner products, which lose digits far from the origin
    search = NearestNeighbors(n_neighbors=min(k, len(known) - (queries is None)), algorithm="brute")
    return search.fit(known - centre).kneighbors(None if queries is None else queries - centre)

"""Exact nearest neighbours."""

import numpy as np
from scipy.spatial import KDTree
from sklearn.neighbors import NearestNeighbors

TREE_POINTS, TREE_DIMENSIONS = 20_000, 12  # over and up to which a tree beats comparing all pairs
FEW_PAIRS = 2**19  # up to which it does too, since scikit-learn's threads would wait longer for NumPy's than they work


def nearest(known: np.ndarray, k: int, queries: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and positions, each queries × k, of the nearest ``known`` points, nearest first.

    Without ``queries`` they are each known point's nearest others. Where there are fewer than ``k``, all are returned.
    """
    k = min(k, len(known) - (queries is None))
    is_small = len(known) * len(known if queries is None else queries) <= FEW_PAIRS
    if is_small or (queries is None and len(known) > TREE_POINTS and known.shape[1] <= TREE_DIMENSIONS):
        tree = KDTree(known, leafsize=32)
        if queries is not None:
            return tree.query(queries, range(1, k + 1))
        # In the tree's order, which stays in the cache.
        found = tree.query(known[tree.indices], range(1, k + 2), workers=1 if is_small else -1)
        distances, places = (part[np.argsort(tree.indices)] for part in found)
        is_other = places != np.arange(len(known))[:, None]
        is_other[is_other.all(axis=1), -1] = False  # among points that coincide, it may not have found itself
        return distances[is_other].reshape(len(known), k), places[is_other].reshape(len(known), k)
    centre = known.mean(axis=0)  # distances come from inner products, which lose digits far from the origin
    search = NearestNeighbors(n_neighbors=k, algorithm="brute")
    return search.fit(known - centre).kneighbors(None if queries is None else queries - centre)

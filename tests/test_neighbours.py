import numpy as np
from scipy.spatial.distance import cdist

from flatscvi import _neighbours


def test_the_tree_finds_each_points_nearest_others_even_where_points_coincide(monkeypatch):
    monkeypatch.setattr(_neighbours, "TREE_POINTS", 0)
    z = np.random.default_rng(0).normal(size=(200, 3))
    z[:20] = 0
    (distances, places), apart = _neighbours.nearest(z, 5), cdist(z, z) + np.diag(np.full(200, np.inf))
    assert np.allclose(distances, np.sort(apart)[:, :5])
    assert np.allclose(distances, np.take_along_axis(apart, places, axis=1))

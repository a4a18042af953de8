import numpy as np
import pytest
from scipy.spatial.distance import cdist

from flatscvi import _neighbours


@pytest.mark.parametrize("limits", [{}, {"FEW_PAIRS": 0}, {"FEW_PAIRS": 0, "TREE_POINTS": 0}])
@pytest.mark.parametrize("k", [1, 5])
def test_every_search_finds_the_nearest_even_where_points_coincide(monkeypatch, limits, k):
    for name, value in limits.items():
        monkeypatch.setattr(_neighbours, name, value)
    z, others = np.random.default_rng(0).normal(size=(2, 200, 3))
    z[:20] = 0
    for queries, apart in ((None, cdist(z, z) + np.diag(np.full(200, np.inf))), (others, cdist(others, z))):
        distances, places = _neighbours.nearest(z, k, queries)
        assert np.allclose(distances, np.sort(apart)[:, :k])
        assert np.allclose(distances, np.take_along_axis(apart, places, axis=1))

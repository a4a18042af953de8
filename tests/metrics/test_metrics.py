import numpy as np
import pytest
from scipy import stats
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.neighbors import KDTree

from flatscvi import metrics

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(1500, 1)), rng.normal(1, 1, (1200, 1))


def test_wasserstein():
    assert metrics.wasserstein(X[:400], Y[:300], 1) == pytest.approx(stats.wasserstein_distance(X[:400, 0], Y[:300, 0]))
    cloud = np.random.default_rng(1).normal(size=(200, 2)) + 1e6
    assert metrics.wasserstein(cloud, cloud + [3, 4], 2) == pytest.approx(5)


def test_energy_distance_is_scipys_without_its_bias():
    bias = sum(np.abs(a - a.T).mean() / (len(a) - 1) for a in (X, Y))
    assert metrics.energy_distance(X, Y) == pytest.approx(stats.energy_distance(X[:, 0], Y[:, 0]) ** 2 - bias)


def test_mmd():
    normal = stats.norm.ppf(np.arange(0.5, 2000) / 2000)[:, None]
    assert metrics.mmd(normal, normal + 1, bandwidth=1) == pytest.approx(
        2 / 3**0.5 * (1 - np.exp(-1 / 6)), abs=1e-3
    )  # for Gaussians
    a, b = X.reshape(-1, 3), Y.reshape(-1, 3)
    within = sum(polynomial_kernel(c, degree=2)[np.triu_indices(len(c), 1)].mean() for c in (a, b))
    assert metrics.mmd(a, b, "polynomial") == pytest.approx(within - 2 * polynomial_kernel(a, b, degree=2).mean())


def test_mean_distance():
    assert metrics.mean_distance([[0, 0], [2, 0]], [[4, 4]]) == 5


def test_density_and_coverage():
    real, fake = X.reshape(-1, 3), Y.reshape(-1, 3)
    inside = KDTree(fake).query_radius(real, KDTree(real).query(real, 6)[0][:, -1], count_only=True)
    assert metrics.density_and_coverage(real, fake, 5) == pytest.approx((inside.sum() / 5 / 400, (inside > 0).mean()))
    wide = np.random.default_rng(1).normal(size=(300, 80))
    assert metrics.density_and_coverage(wide, wide + 50 * wide[0]) == (0, 0)  # separate bases would hide the shift


def test_velocity_consistency():
    z, velocity = np.random.default_rng(1).normal(size=(2, 40, 4)) + [2, 0, 1, 0]
    nearest = KDTree(z).query(z, 6)[1][:, 1:]
    expected = np.take_along_axis(np.corrcoef(velocity), nearest, axis=1).mean()
    assert metrics.velocity_consistency(z, velocity, 5, "pearson") == pytest.approx(expected)
    turn = stats.ortho_group.rvs(4, random_state=0)
    assert metrics.velocity_consistency(z @ turn, velocity @ turn, 5) == pytest.approx(
        metrics.velocity_consistency(z, velocity, 5)
    )
    assert metrics.velocity_consistency(z, np.ones_like(z), 5) == pytest.approx(1)


def test_subsampling_follows_the_seed_and_bad_input_is_refused():
    first, again, other = (metrics.energy_distance(X, Y, 100, seed) for seed in (0, 0, 1))
    assert first == again != other
    with pytest.raises(ValueError, match="NaN"):
        metrics.wasserstein(X * np.nan, Y)

import numpy as np
import pytest
import torch
from scipy import stats

from flatscvi.likelihoods import LIKELIHOODS

MEAN, THETA = np.array([0.1, 3.0, 40.0]), np.array([0.3, 2.0, 50.0])
ORACLES = {"poisson": stats.poisson, "nb": lambda mean: stats.nbinom(THETA, THETA / (THETA + mean))}


@pytest.fixture(params=LIKELIHOODS)
def pair(request):
    kind = LIKELIHOODS[request.param]
    return kind(torch.tensor(np.log(THETA))) if kind.has_dispersion else kind(), ORACLES[request.param]


def test_fisher_weights_are_the_variance_of_the_score(pair):
    likelihood, oracle = pair
    counts = np.arange(400)[:, None]
    score = (oracle(MEAN * np.exp(1e-5)).logpmf(counts) - oracle(MEAN * np.exp(-1e-5)).logpmf(counts)) / 2e-5
    assert np.allclose(likelihood.fisher_weights(torch.tensor(MEAN)), (oracle(MEAN).pmf(counts) * score**2).sum(axis=0))


def test_the_isometry_has_the_fisher_information_as_its_squared_slope(pair):
    likelihood, log_mean = pair[0], torch.tensor(np.log(MEAN), requires_grad=True)
    (slope,) = torch.autograd.grad(likelihood.isometry(log_mean.exp()).sum(), log_mean)
    assert torch.allclose(slope**2, likelihood.fisher_weights(log_mean.exp()))


def test_samples_have_the_distribution(pair):
    likelihood, oracle = pair
    counts = likelihood.sample(np.tile(MEAN, (20_000, 1)), np.random.default_rng(0))
    for limit in (0, 3, 40):
        assert np.allclose((counts <= limit).mean(axis=0), oracle(MEAN).cdf(limit), atol=0.015)

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigh

from flatscvi import geometry
from flatscvi.likelihoods import NegativeBinomial, Poisson


@given(st.integers(0, 10_000), st.integers(1, 6), st.integers(2, 30), st.floats(0, 8), st.booleans())
def test_the_metric_is_symmetric_and_positive_semidefinite(seed, d, n_genes, spread, poisson):
    rng = np.random.default_rng(seed)
    logits, jacobian = (torch.tensor(spread * rng.normal(size=shape)) for shape in ((3, n_genes), (3, d, n_genes)))
    likelihood = Poisson() if poisson else NegativeBinomial(torch.tensor(rng.normal(0, 3, n_genes)))
    metric = geometry.pullback_metric(logits, jacobian, torch.tensor(1e3), likelihood.fisher_weights)
    size = metric.abs().max() + 1e-300
    assert (metric - metric.mT).abs().max() <= 1e-12 * size
    assert torch.linalg.eigvalsh(metric).min() >= -1e-12 * size


def test_statistics_follow_their_equations():
    a, b = (m @ m.T for m in np.random.default_rng(0).normal(size=(2, 4, 6)))
    found = geometry.metric_statistics(torch.tensor(a)[None], torch.tensor(b), 2.0)
    assert found["vor"].item() == pytest.approx((np.log(eigh(a, b)[0]) ** 2).sum())
    assert found["magnification_factor"].item() == pytest.approx(np.linalg.det(a) ** 0.5)
    assert found["relative_magnification_factor"].item() == pytest.approx(np.linalg.det(a / 2) ** 0.5)
    assert found["condition_number"].item() == pytest.approx(np.linalg.cond(a))


def test_geodesics_on_a_sphere_are_great_circles():
    def sphere(z):
        return torch.stack([z[:, 0].cos() * z[:, 1].cos(), z[:, 0].cos() * z[:, 1].sin(), z[:, 0].sin()], dim=1)

    def metric(z):
        return torch.diag_embed(torch.stack([torch.ones(len(z)), z[:, 0].cos() ** 2], dim=1))

    start, end = (
        torch.tensor([[0.9, -1.0], [0.2, 0.0], [0.5, 0.5]]),
        torch.tensor([[0.9, 1.0], [-0.7, 2.0], [0.5, 0.5]]),
    )
    curves = geometry.geodesic(sphere, metric, start, end, 33)
    arcs = 2 * torch.asin((sphere(start) - sphere(end)).norm(dim=1) / 2)
    assert torch.allclose(geometry.curve_length(sphere, curves), arcs, rtol=1e-3, atol=1e-6)
    assert (sphere(curves[0]) @ torch.linalg.cross(sphere(start)[0], sphere(end)[0])).abs().max() < 0.01
    assert torch.allclose(geometry.geodesic(sphere, metric, start[:1], end[:1], 33), curves[:1], atol=1e-4)


@pytest.mark.parametrize("poisson", [True, False])
def test_the_gradient_of_the_metric_is_that_by_finite_differences(poisson):
    def metric(logits, jacobian, log_theta):
        likelihood = Poisson() if poisson else NegativeBinomial(log_theta)
        return geometry.pullback_metric(logits, jacobian, torch.tensor(20.0), likelihood.fisher_weights)

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 7), (2, 3, 7), (7,))]
    assert torch.autograd.gradcheck(metric, inputs)

import numpy as np
import ot
import pytest
import torch
import torchdiffeq
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from flatscvi import transport
from flatscvi.transport import _coupling


@given(st.integers(0, 10_000), st.integers(3, 40), st.integers(3, 40), st.sampled_from([1e-6, 1, 1e6]))
def test_plans_have_their_marginals(seed, n, m, scale):
    rng = np.random.default_rng(seed)
    x0, x1 = (scale * (1000 + rng.standard_t(2, (k, 3))) for k in (n, m))
    a, b = rng.dirichlet(np.ones(n)), rng.dirichlet(np.ones(m))
    plan = transport.solve_exact(cdist(x0, x1, "sqeuclidean"), a, b).plan
    assert plan.min() >= 0 and np.allclose(plan.sum(axis=1), a) and np.allclose(plan.sum(axis=0), b)
    rows = np.arange(n).repeat(3)
    assert (plan.toarray()[rows, transport.draw_partners(plan, rows, rng)] > 0).all()


@pytest.mark.parametrize("blur", [0.3, 3])
def test_the_blurred_plan_is_that_of_pot(blur):
    rng = np.random.default_rng(0)
    cost, a = (
        cdist(rng.normal(size=(80, 3)), 5 + rng.normal(size=(60, 3)), "sqeuclidean"),
        rng.dirichlet(np.full(80, 5)),
    )
    expected = ot.sinkhorn(a, np.full(60, 1 / 60), cost, blur, "sinkhorn_log", numItermax=5000)
    assert np.abs(transport.blurred_plan(cost, transport.solve_exact(cost, a), blur, 50) - expected).sum() < 0.01


def test_the_exact_plan_is_the_optimal_assignment():
    cost = np.random.default_rng(0).random((60, 60))
    assert (transport.solve_exact(cost).plan * cost).sum() == pytest.approx(cost[linear_sum_assignment(cost)].mean())


@pytest.mark.filterwarnings("ignore:numItermax")
def test_a_solver_that_fails_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="NaN"):
        transport.solve_exact(np.full((3, 3), np.nan))
    monkeypatch.setattr(_coupling, "MAX_ITERATIONS", 5)
    with pytest.raises(RuntimeError, match="did not converge"):
        transport.solve_exact(np.random.default_rng(0).random((50, 50)))


@pytest.mark.parametrize("price", [0.1, 0.3, 3])
def test_the_relaxed_plan_is_that_of_pot(price):
    rng = np.random.default_rng(0)
    cost, prior, target = rng.random((6, 150)), rng.dirichlet(np.ones(6)), rng.dirichlet(np.full(150, 5))
    expected = ot.sinkhorn_unbalanced(prior, target, cost, price / 10, (price, np.inf), stopThr=1e-12, numItermax=9000)
    assert np.abs(transport.relaxed_plan(cost, prior, target, price, np.ones(6)) - expected).sum() < 0.01
    assert transport.relaxed_plan(cost, prior, target, price, 1.1 * prior).sum(axis=1).max() < 1.101 * prior.max()


def test_hermite_paths_with_spline_slopes_are_the_natural_cubic_spline():
    times, y = np.array([0, 1, 3, 4, 6.0]), np.random.default_rng(0).normal(size=5)
    spline, slopes = CubicSpline(times, y, bc_type="natural"), 2 * transport.spline_slopes(times, 1) @ y
    s = np.linspace(0, 1, 7)
    position, velocity = transport.hermite(y[1], y[2], s, (slopes[1], slopes[2]))
    assert np.allclose(position, spline(1 + 2 * s)) and np.allclose(velocity / 2, spline(1 + 2 * s, 1))


def test_a_tiny_gap_does_not_blow_up_the_spline():
    times = np.array([0, 1, 2, 2.01, 3, 4])
    assert np.allclose(transport.spline_slopes(times, 1) @ times, 1)
    assert np.abs(transport.spline_slopes(times, 1)).max() < 2


def swirl(s, x):
    return torch.stack([-x[:, 1], x[:, 0]], dim=1) * (1 + 3 * s) + torch.sin(x)


@pytest.mark.parametrize(("start", "end"), [(0.0, 1.0), (0.9, 0.2), (0.5, 0.5 + 1e-6)])
def test_integration_agrees_with_torchdiffeq(start, end):
    x = torch.randn(50, 2)
    expected = torchdiffeq.odeint(swirl, x.double(), torch.tensor([start, end]).double(), rtol=1e-9, atol=1e-9)[1]
    assert (transport.integrate(swirl, x, start, end, 1e-5) - expected).abs().max() < 1e-3


def test_a_moving_cell_stays_accurate_among_still_ones():
    x = torch.cat([torch.ones(1, 2), torch.zeros(100_000, 2)])
    assert (
        transport.integrate(swirl, x, 0, 1, 1e-5)[0] - transport.integrate(swirl, x[:1], 0, 1, 1e-5)[0]
    ).abs().max() < 2e-3


@pytest.mark.parametrize("field", [lambda s, x: x * torch.nan, lambda s, x: 50 * x**2, lambda s, x: -1e7 * x])
def test_a_diverging_or_endless_ode_is_an_error(field):
    with pytest.raises(RuntimeError, match="diverged"):
        transport.integrate(field, torch.ones(3, 2), 0, 1, 1e-5)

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


@given(
    st.integers(0, 10_000), st.integers(3, 40), st.integers(3, 40), st.sampled_from([1e-6, 1, 1e6]), st.floats(0.01, 10)
)
def test_couplings_have_their_marginals(seed, n, m, scale, relaxation):
    rng = np.random.default_rng(seed)
    x0, x1 = (scale * (1000 + rng.standard_t(2, (k, 3))) for k in (n, m))
    mass = transport.relaxed_marginal(x0, x1, rng.lognormal(size=n), relaxation)
    plan = transport.exact_plan(cdist(x0, x1, "sqeuclidean"), mass)
    assert mass.min() > 0 and plan.min() >= 0
    assert np.allclose(plan.sum(axis=1), mass) and np.allclose(plan.sum(axis=0), 1 / m)
    rows = np.arange(n).repeat(3)
    assert (plan[rows, transport.draw_partners(plan, rows, rng)] > 0).all()


def test_the_exact_plan_is_the_optimal_assignment():
    cost = np.random.default_rng(0).random((60, 60))
    assert (transport.exact_plan(cost) * cost).sum() == pytest.approx(cost[linear_sum_assignment(cost)].mean())


@pytest.mark.filterwarnings("ignore:numItermax")
def test_a_solver_that_fails_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="NaN"):
        transport.exact_plan(np.full((3, 3), np.nan))
    monkeypatch.setattr(_coupling, "MAX_ITERATIONS", 5)
    with pytest.raises(RuntimeError, match="did not converge"):
        transport.exact_plan(np.random.default_rng(0).random((50, 50)))


@pytest.mark.parametrize("relaxation", [0.1, 0.3, 3])
def test_the_relaxed_marginal_is_that_of_pot(relaxation):
    rng = np.random.default_rng(0)
    x0, x1 = (rng.normal(size=(150, 3)) + 5 * (rng.random((150, 1)) < share) for share in (0.2, 0.6))
    prior, unit = rng.dirichlet(np.full(150, 5)), x0.var(axis=0).sum() + x1.var(axis=0).sum()
    mass = prior
    for _ in range(2):
        cost = cdist(x0 - mass @ x0, x1 - x1.mean(axis=0), "sqeuclidean") / unit
        weights = (relaxation / 10, (relaxation, np.inf))
        mass = ot.sinkhorn_unbalanced(prior, np.full(150, 1 / 150), cost, *weights, stopThr=1e-10).sum(axis=1)
    assert np.abs(transport.relaxed_marginal(x0, x1, prior, relaxation) - mass).sum() < 0.01


def test_a_drift_is_not_read_as_growth():
    x = np.random.default_rng(0).normal(size=(200, 2))
    mass = transport.relaxed_marginal(x, x + [10, 0], np.ones(200), 0.25)
    assert abs(mass @ x[:, 0] - x[:, 0].mean()) < 0.02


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

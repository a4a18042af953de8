"""Couplings, interpolants and integration, on arrays. No other package imports the solvers."""

from flatscvi.transport._coupling import balance, draw_partners, exact_plan, relaxed_marginal, systematic_sample
from flatscvi.transport._integrate import integrate, integrate_stochastic
from flatscvi.transport._interpolants import hermite, secant_slopes, spline_slopes

__all__ = [
    "balance",
    "draw_partners",
    "exact_plan",
    "hermite",
    "integrate",
    "integrate_stochastic",
    "relaxed_marginal",
    "secant_slopes",
    "spline_slopes",
    "systematic_sample",
]

"""Couplings, interpolants and integration, on arrays. No other package imports the solvers."""

from flatscvi.transport._coupling import (
    ExactPlan,
    blurred_plan,
    draw_partners,
    relaxed_plan,
    solve_exact,
    systematic_sample,
)
from flatscvi.transport._integrate import integrate, integrate_stochastic
from flatscvi.transport._interpolants import hermite, secant_slopes, spline_slopes

__all__ = [
    "ExactPlan",
    "blurred_plan",
    "draw_partners",
    "hermite",
    "integrate",
    "integrate_stochastic",
    "relaxed_plan",
    "secant_slopes",
    "solve_exact",
    "spline_slopes",
    "systematic_sample",
]

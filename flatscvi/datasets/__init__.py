"""A simulated time course with known truth, and public data."""

from flatscvi.datasets._embryoid_body import embryoid_body
from flatscvi.datasets._simulate import simulate

__all__ = ["embryoid_body", "simulate"]

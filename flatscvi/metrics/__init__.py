"""Distances between populations of cells, and the consistency of velocities. All take arrays, cells × dimensions."""

from flatscvi.metrics._distances import energy_distance, mean_distance, mmd, wasserstein
from flatscvi.metrics._neighbours import density_and_coverage, velocity_consistency

__all__ = ["density_and_coverage", "energy_distance", "mean_distance", "mmd", "velocity_consistency", "wasserstein"]

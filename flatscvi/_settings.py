"""The constants that change what a trained flow answers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """They are saved with each flow, so that a new default here changes only flows that are made after it."""

    score_noise: float = 0.1  # a population has no score until it is blurred
    min_steps: int = 12  # of a stochastic path over a whole interval
    tolerance: float = 1e-5  # of the ODE solver
    min_pool: int = 2000  # cells among which a population is drawn by growth
    min_group_cells: int = 5  # at a time point, for a group to count as seen there
    diffusion: float = 1.0  # of fates
    max_landmarks: int = 2000  # per time point
    paths_per_interval: int = 16_000  # in each direction
    paths_per_arm: int = 192_000  # a long chain needs fewer in each link, since their noise averages out
    path_neighbours: int = 3  # landmarks at which a path ends
    cell_neighbours: int = 10  # landmarks that stand for another cell
    balancing_rounds: int = 10

"""The simulation's fate decision: a diffusion in a well that splits in two, solved exactly on a grid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np

GRID = np.linspace(-2, 2, 201)  # the branch coordinate; fate A is the positive side
VARIANCE = 0.2  # of the noise, over the whole course
N_STEPS = 200
SPLITS_AT = 0.25


@dataclass(frozen=True)
class Branching:
    """Tables of steps × grid points. Time runs from 0 to 1."""

    density: np.ndarray
    velocity: np.ndarray  # the mean velocity of the cells at a point: drift − ½ variance ∇ log density
    fate: np.ndarray  # the share of a cell's final descendants that have fate A
    step: Callable[[int], np.ndarray]  # gives a step's grid points × grid points: the expected offspring

    def ancestors(self, branch: np.ndarray, steps: np.ndarray, at: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw where cells that are at ``branch`` after ``steps`` were at the earlier steps ``at``."""
        place = np.abs(branch[:, None] - GRID).argmin(axis=1)
        for start, end in reversed(list(pairwise(np.union1d(steps, at)))):
            joint = self.density[start][:, None] * reduce(np.matmul, map(self.step, range(start, end)))
            moving, ends = (at <= start) & (steps >= end), np.cumsum(joint.T, axis=1)
            place[moving] = (ends[place[moving]] < rng.random((moving.sum(), 1)) * ends[place[moving], -1:]).sum(axis=1)
        return GRID[place]

    def descendants(self, branch: np.ndarray, start: int, end: int, rng: np.random.Generator) -> np.ndarray:
        """Draw where a descendant of each cell that is at ``branch`` after ``start`` steps is after ``end``."""
        offspring = reduce(np.matmul, map(self.step, range(start, end)), np.eye(len(GRID)))
        ends = np.cumsum(offspring, axis=1)[np.abs(branch[:, None] - GRID).argmin(axis=1)]
        return GRID[(ends < rng.random((len(ends), 1)) * ends[:, -1:]).sum(axis=1)]


def growth_rate(branch: np.ndarray, growth: float) -> np.ndarray:
    """Return log growth over the whole course: ``growth`` on branch A, and none on B."""
    return growth / (1 + np.exp(-6 * branch))


def solve(bias: float, growth: float) -> Branching:
    """Evolve the population forward and its fates backward. ``bias`` is a constant push towards fate A."""
    progress = np.arange(N_STEPS + 1)[:, None] / N_STEPS
    drift = 5 * (np.clip(4 * (progress - SPLITS_AT), -1, 1) * GRID - GRID**3) + bias
    offspring = np.exp(growth_rate(GRID, growth) / N_STEPS)[:, None]

    def step(k: int) -> np.ndarray:
        kernel = np.exp(-((GRID - (GRID + drift[k] / N_STEPS)[:, None]) ** 2) / (2 * VARIANCE / N_STEPS))
        return offspring * kernel / kernel.sum(axis=1, keepdims=True)

    density, descendants = [np.exp(-(GRID**2) / (2 * 0.15**2))], [np.stack([(1 + np.sign(GRID)) / 2, GRID * 0 + 1], 1)]
    for k in range(N_STEPS):
        density.append(density[-1] @ step(k))
        descendants.append(step(N_STEPS - 1 - k) @ descendants[-1])
    table, pulled = np.array(density), np.array(descendants[::-1])
    velocity = drift - VARIANCE / 2 * np.gradient(np.log(table + 1e-300), GRID, axis=1)
    return Branching(table / table.sum(axis=1, keepdims=True), velocity, pulled[..., 0] / pulled[..., 1], step)

"""Sparse couplings of the observed cells, from paths of the trained flow."""

from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi._neighbours import nearest
from flatscvi._settings import Settings
from flatscvi.experiment import Course, Dynamics, Experiment, Part, Segment
from flatscvi.transport import balance


def shares(totals: np.ndarray) -> np.ndarray:
    """Scale each row to sum to 1."""
    return totals / np.maximum(totals.sum(axis=1, keepdims=True), np.finfo(float).tiny)


class Link(NamedTuple):
    """How one time point's landmarks lead to the next one's."""

    forward: sparse.csr_array  # earlier × later: descendants, so that a row sums to the cell's relative growth
    backward: sparse.csr_array  # later × earlier: the probability of each ancestor


class Lineage:
    """One arm as a Markov chain over its cells.

    Paths are simulated forward and backward over each interval, and end at the nearest observed cells. A large time
    point is represented by random landmarks, and its other cells by their nearest landmarks, so that time and memory
    are linear in the number of cells.
    """

    def __init__(
        self, experiment: Experiment, dynamics: Dynamics, course: Course, settings: Settings, seed: Any
    ) -> None:
        self.cells, self.dynamics, self.course, self.settings = experiment.cells, dynamics, course, settings
        self._seed = int(np.random.default_rng(seed).integers(2**31))
        rng = np.random.default_rng(self._seed)
        self.landmarks = [self._choose(rows, settings.max_landmarks, rng) for rows in course.populations]
        self._links: dict[int, Link] = {}

    def _choose(self, rows: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
        codes = pd.factorize(self.cells.group[rows])[0]
        groups = [rng.permutation(rows[codes == code]) for code in np.unique(codes)]
        return np.sort(np.concatenate([g[: max(20, ceil(limit * len(g) / len(rows)))] for g in groups]))

    def link(self, k: int) -> Link:
        """Return the link from time point ``k`` to the next."""
        if k not in self._links:
            self._links[k] = self._couple(self.course.segments[k], *self.landmarks[k : k + 2])
        return self._links[k]

    def _couple(self, segment: Segment, earlier: np.ndarray, later: np.ndarray) -> Link:
        rng = np.random.default_rng([self._seed, segment.number])
        budget = min(self.settings.paths_per_interval, self.settings.paths_per_arm // len(self.course.segments))
        n_paths = 1 if self.settings.diffusion == 0 else int(np.clip(budget // max(len(earlier), len(later)), 2, 32))
        forward = backward = sparse.csr_array((len(earlier), len(later)))
        for part in segment.parts:
            i, j = np.flatnonzero(np.isin(earlier, part.source)), np.flatnonzero(np.isin(later, part.target))
            plan = self._plan(segment, Part(earlier[i], later[j]), n_paths, rng).tocoo()
            placed = sparse.csr_array((plan.data, (i[plan.row], j[plan.col])), shape=forward.shape)
            forward, backward = forward + placed * part.forward, backward + placed * part.backward
        return Link(forward, sparse.csr_array((backward / backward.sum(axis=0)).T))

    def _plan(self, segment: Segment, part: Part, n_paths: int, rng: np.random.Generator) -> sparse.csr_array:
        z0, z1 = self.cells.z[part.source], self.cells.z[part.target]

        def hits(z: np.ndarray, start: float, end: float, observed: np.ndarray) -> sparse.csr_array:
            ends = self.dynamics.move(
                np.repeat(z, n_paths, axis=0), self.course, start, end, diffusion=self.settings.diffusion, seed=rng
            )
            return _rows_of(
                nearest(observed, self.settings.path_neighbours, ends)[1].reshape(len(z), -1), len(observed)
            )

        log_growth = self.dynamics.log_growth(z0, segment)
        growth = np.exp(np.maximum(log_growth - log_growth.max(), -30))
        growth /= growth.mean()
        pushed, pulled = hits(z0, segment.start, segment.end, z1), hits(z1, segment.end, segment.start, z0)
        return balance(
            sparse.csr_array(pushed * growth[:, None] / len(z0) + pulled.T / len(z1)),
            growth,
            self.settings.balancing_rounds,
        )

    def near(self, z: np.ndarray, k: int) -> sparse.csr_array:
        """Return points × landmarks: weights that place any points among time point ``k``'s landmarks."""
        landmarks = self.landmarks[k]
        return _rows_of(nearest(self.cells.z[landmarks], self.settings.cell_neighbours, z)[1], len(landmarks))

    @cached_property
    def members(self) -> list[sparse.csr_array]:
        """For each time point, cells × landmarks: a landmark is itself, and another cell is its nearest landmarks."""
        members = []
        for k, (rows, landmarks) in enumerate(zip(self.course.populations, self.landmarks, strict=True)):
            others = np.setdiff1d(rows, landmarks)
            blocks = [sparse.eye_array(len(landmarks))]
            blocks += [self.near(self.cells.z[others], k)] if len(others) else []
            members.append(sparse.csr_array(sparse.vstack(blocks))[np.argsort(np.concatenate([landmarks, others]))])
        return members

    def pull(self, values: np.ndarray, end: int, start: int = 0) -> dict[int, np.ndarray]:
        """Sum values of time point ``end``'s cells over the descendants of each landmark, back to ``start``."""
        is_landmark = np.isin(self.course.populations[end], self.landmarks[end])
        totals = {end: values[is_landmark]}
        for k in range(end - 1, start - 1, -1):
            totals[k] = self.link(k).forward @ totals[k + 1]
        return totals

    def spread(self, mass: np.ndarray, k: int) -> np.ndarray:
        """Share masses (landmarks × sets) at time point ``k`` among the cells that each landmark stands for."""
        return self.members[k] @ (mass / self.members[k].sum(axis=0)[:, None])

    def offspring(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """Sum values of the last time point's cells over each cell's descendants, for every time point."""
        end = len(self.landmarks) - 1
        return {k: self.members[k] @ totals for k, totals in self.pull(values, end).items()} | {end: values}

    def offspring_near(self, z: np.ndarray, k: int, values: np.ndarray) -> np.ndarray:
        """Return :meth:`offspring` for any points at time point ``k``: that of the cells nearest to them."""
        return self.near(z, k) @ self.pull(values, len(self.landmarks) - 1, k)[k]

    def follow(self, sources: dict[int, np.ndarray], end: int, forward: bool) -> np.ndarray:
        """Carry masses (cells × sets, by time point) to the cells of time point ``end``."""
        mass: Any = 0
        for k in range(min(sources), end) if forward else range(max(sources), end, -1):
            mass = mass + (self.members[k].T @ sources[k] if k in sources else 0)
            mass = (self.link(k).forward if forward else self.link(k - 1).backward).T @ mass
        return self.spread(mass, end) + sources.get(end, 0) if np.ndim(mass) else sources[end]


def _rows_of(columns: np.ndarray, n_columns: int) -> sparse.csr_array:
    """Return a matrix whose rows share a weight of 1 among the given columns."""
    n, k = columns.shape
    return sparse.csr_array((np.full(n * k, 1 / k), (np.repeat(np.arange(n), k), columns.ravel())), (n, n_columns))

"""An arm as a Markov chain over its cells."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from flatscvi._settings import Settings
from flatscvi.coupling import Coupling, Link
from flatscvi.experiment import Course, Experiment
from flatscvi.transport import draw_partners


def shares(totals: np.ndarray) -> np.ndarray:
    """Scale each row to sum to 1."""
    return totals / np.maximum(totals.sum(axis=1, keepdims=True), np.finfo(float).tiny)


class Relatives(NamedTuple):
    """Where masses arrive. Each array has a column for each set of cells that was followed."""

    cells: np.ndarray  # a row for each cell of the time point
    missed: np.ndarray  # what this time point has no cells for, but one beyond it has
    gone: np.ndarray  # what has no sampled relatives here or beyond


class Lineage:
    """A coupling's plans, chained.

    The chain's states are the landmarks. Any other cell is a mixture of the nearest ones in its group and island, so
    time and memory are linear in the number of cells.
    """

    def __init__(self, experiment: Experiment, course: Course, coupling: Coupling, settings: Settings) -> None:
        self.experiment, self.course, self.settings = experiment, course, settings
        self._coupling, self._states = coupling, coupling.landmarks
        self._links: dict[int, Link] = {}
        self._members: dict[int, sparse.csr_array] = {}
        self._shared: dict[int, sparse.csr_array] = {}

    def link(self, k: int) -> Link:
        """Return the link from time point ``k`` to the next."""
        if k not in self._links:
            rate = self.settings.diffusion * self.experiment.diffusion_unit
            self._links[k] = self._coupling.link(k, rate * self.course.segments[k].gap)
        return self._links[k]

    def near(self, z: np.ndarray, like: np.ndarray, k: int) -> sparse.csr_array:
        """Return points × states: weights that place points at time point ``k``, in the cells ``like``'s groups."""
        return self._states[k].near(self.experiment, z, like, self.settings.cell_neighbours)

    def members(self, k: int) -> sparse.csr_array:
        """Return time point ``k``'s cells × states: a landmark is itself, and another cell is its nearest landmarks."""
        if k not in self._members:
            states = self._states[k]
            landmarks = states.rows[~states.carried]
            others = np.setdiff1d(self.course.populations[k], landmarks)
            blocks = [sparse.eye_array(len(landmarks), len(states))]
            blocks += [self.near(self.experiment.cells.z[others], others, k)] if len(others) else []
            self._members[k] = sparse.csr_array(sparse.vstack(blocks))[np.argsort(np.concatenate([landmarks, others]))]
        return self._members[k]

    def _cells_of(self, k: int) -> sparse.csr_array:
        """Return states × cells: how each landmark is shared among the cells that it stands for."""
        if k not in self._shared:
            self._shared[k] = sparse.csr_array(normalize(self.members(k).T, "l1"))
        return self._shared[k]

    def outcomes(self, fate: np.ndarray, n_fates: int, end: int) -> dict[int, np.ndarray]:
        """Return, for each time point up to ``end``, its states × (fates, lost): their descendants, by fate.

        ``fate`` has each cell's number, or −1 for none. Descendants take the first fate that they reach.
        """
        onward = np.zeros((len(self._states[end]), n_fates + 1))
        onward[:, -1], found = 1, {}
        for k in range(end, -1, -1):
            own = (self._cells_of(k) @ _one_hot(fate[self.course.populations[k]], n_fates + 1)).toarray()
            free = np.where(own.sum(axis=1) > 1 - 1e-9, 0, 1 - own.sum(axis=1))
            found[k] = onward * free[:, None] + own * onward.sum(axis=1)[:, None]
            if k:
                onward = self.link(k - 1).forward @ found[k]
        return found

    def offspring(self, fate: np.ndarray, n_fates: int, end: int) -> dict[int, np.ndarray]:
        """Return :meth:`outcomes` for each time point's cells. A cell that has a fate passes it to all of its own."""
        found = {}
        for k, totals in self.outcomes(fate, n_fates, end).items():
            own, found[k] = fate[self.course.populations[k]], self.members(k) @ totals
            found[k][own >= 0] = (
                _one_hot(own[own >= 0], n_fates + 1).toarray() * found[k][own >= 0].sum(axis=1)[:, None]
            )
        return found

    def follow(self, sources: dict[int, np.ndarray], end: int, forward: bool) -> Relatives:
        """Carry masses (cells × sets, by time point) to time point ``end``."""
        start = min(sources) if forward else max(sources)
        mass = np.zeros((len(self._states[start]), sources[start].shape[1]))
        gone = np.zeros(mass.shape[1])
        for k in range(start, end, 1 if forward else -1):
            mass = mass + (self.members(k).T @ sources[k] if k in sources else 0)
            step = self.link(k).forward if forward else self.link(k - 1).backward
            gone += mass[step.sum(axis=1) == 0].sum(axis=0)
            mass = step.T @ mass
        carried = self._states[end].carried
        missed = carried & self._is_seen_again(end) if forward else carried
        cells = self._cells_of(end).T @ mass + sources.get(end, 0)
        return Relatives(cells, mass[missed].sum(axis=0), gone + mass[carried & ~missed].sum(axis=0))

    def _is_seen_again(self, k: int) -> np.ndarray:
        """Return which of time point ``k``'s states are, or have descendants among, sampled cells."""
        last = k
        while last < len(self.course.segments) and self._states[last].carried.any():
            last += 1
        seen = ~self._states[last].carried
        for step in range(last - 1, k - 1, -1):
            seen = self.link(step).forward @ seen > 0
        return seen

    def steps(self, n_draws: int, rng: np.random.Generator) -> sparse.csr_array:
        """Return cells × cells, over all time points in order: draws of each cell's next sampled descendants."""
        offsets = np.cumsum([0, *map(len, self.course.populations)])
        origins, arrivals, origin, state = [], [], np.empty(0, int), np.empty(0, int)
        for k in range(len(self.course.segments)):
            cells = np.arange(offsets[k + 1] - offsets[k]).repeat(n_draws)
            origin = np.concatenate([origin, offsets[k] + cells])
            state = np.concatenate([state, draw_partners(self.members(k), cells, rng)])
            state = draw_partners(self.link(k).forward, state, rng)
            seen = ~self._states[k + 1].carried[state]
            origins.append(origin[seen])
            arrivals.append(offsets[k + 1] + draw_partners(self._cells_of(k + 1), state[seen], rng))
            origin, state = origin[~seen], state[~seen]
        rows, columns = np.concatenate(origins), np.concatenate(arrivals)
        return sparse.csr_array((np.full(len(rows), 1 / n_draws), (rows, columns)), (offsets[-1], offsets[-1]))


def _one_hot(codes: np.ndarray, n: int) -> sparse.csr_array:
    rows = np.flatnonzero(codes >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), (len(codes), n))

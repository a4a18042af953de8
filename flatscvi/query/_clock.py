"""Reading the time off latent points, by comparing them with the flow's populations."""

from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf
from sklearn.preprocessing import normalize

from flatscvi._neighbours import nearest
from flatscvi._settings import Settings
from flatscvi.coupling import large_islands
from flatscvi.lineage import Flow

N_TIMES, TIME_CELLS = 48, 600  # of the populations that are compared
OBSERVED_CELLS = 30_000  # that join them in giving fates, so that rare types are there
VOTERS = 20
SAMPLE_CELLS, N_DRAWS = 1000, 100
N_PARTINGS = 4
FAR = 1.5  # times the distance to neighbours that 99% of the reference's cells are within
USUAL_ERROR = 0.15  # of a sample's place, as a share of the span around it, until the time points show otherwise
USUAL_WEIGHT = 2  # time points that this counts for


def _with_shares(islands: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return times × predicted cells: weights that give their islands the shares that they have among ``wanted``."""
    shares = np.bincount(wanted, minlength=islands.max() + 1)
    weights = [shares[own] / np.bincount(own)[own] for own in islands.reshape(-1, TIME_CELLS)]
    return normalize(np.array(weights) + 1e-9, "l1")


class Clock:
    """An arm's predicted populations, over a grid of times."""

    def __init__(self, flow: Flow, condition: Any, group: Any, rng: np.random.Generator) -> None:
        self._experiment, self._rng = flow.experiment, rng
        self.course = course = self._experiment.course(condition)
        inside = np.ones(len(self._experiment.x), bool) if group is None else self._experiment.in_group(group)
        self._seen = {
            t: own for t, rows in zip(course.times, course.populations, strict=True) if len(own := rows[inside[rows]])
        }
        if len(knots := np.array(list(self._seen))) < 2:
            raise ValueError(f"Group {group!r} is seen at under two time points of this arm, so it cannot tell a time.")
        steps = np.ceil(np.minimum(np.diff(knots) / course.window, 2) * N_TIMES / len(knots)).astype(int)
        self.times = np.unique(
            np.concatenate([np.linspace(knots[k], knots[k + 1], n + 1) for k, n in enumerate(steps)])
        )
        # Each time point's cells go both ways at the clock's pace. With paces of their own, the populations midway
        # would be the widest, and a sample would be drawn towards an observed time.
        pushed: dict[float, list] = {time: [] for time in self.times}
        for k, rows in enumerate(self._seen.values()):
            rows, nearness = (
                np.resize(rng.permutation(rows), TIME_CELLS),
                np.interp(self.times, knots, np.eye(len(knots))[k]),
            )
            for side in (-1, 1):
                reached = (nearness > 0) & (side * (self.times - knots[k]) >= 0)
                paths = flow.get_trajectories(self._experiment.cells.z[rows], self.times[reached][::side], condition)
                for time, z, share in zip(self.times[reached][::side], paths, nearness[reached][::side], strict=True):
                    pushed[time].append((z[: ceil(share * TIME_CELLS)], rows[: ceil(share * TIME_CELLS)]))
        self._z, self._sources = (
            np.concatenate([np.concatenate([part[item] for part in parts])[:TIME_CELLS] for parts in pushed.values()])
            for item in (0, 1)
        )
        self._observed = rng.permutation(np.concatenate(list(self._seen.values())))[:OBSERVED_CELLS]

    def cell_times(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of the times of each point's nearest predicted cells."""
        times = self.times[nearest(self._z, VOTERS, z)[1] // TIME_CELLS]
        return times.mean(axis=1), times.std(axis=1)

    def relatives(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return points × observed cells whose paths pass nearest to them, and which points are far from any."""
        observed = self._experiment.cells.z[self._observed]
        distances, found = nearest(np.concatenate([self._z, observed]), VOTERS, z)
        usual = np.quantile(nearest(observed, VOTERS + 1, observed[: 3 * SAMPLE_CELLS])[0][:, 1:].mean(axis=1), 0.99)
        return np.concatenate([self._sources, self._observed])[found], distances.mean(axis=1) > FAR * usual

    @cached_property
    def _whitening(self) -> np.ndarray:
        """The map to units of the spread within a time point. Axes along which cells differ anyway tell little time."""
        spreads = [ledoit_wolf(own)[0] for own in np.split(self._z.astype(float), len(self.times))]
        return np.linalg.cholesky(np.linalg.inv(np.mean(spreads, axis=0) + 1e-9 * np.eye(self._z.shape[1])))

    @cached_property
    def _populations(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each time's whitened cells, and the distances among them."""
        return [(own, cdist(own, own).astype("f4")) for own in np.split(self._z @ self._whitening, len(self.times))]

    @cached_property
    def _partings(self) -> list[np.ndarray]:
        """The predicted cells' islands, several times over: chance decides if two types that nearly touch are one."""
        x = self._experiment.standardised(self._z)
        return [large_islands(x, Settings(), VOTERS // 2, self._rng) for _ in range(N_PARTINGS)]

    def _energies(self, z: np.ndarray) -> np.ndarray:
        """Return points × times, whose mean is the energy distance to each population, less a constant.

        Each population's islands are given the shares that they have among the points. A sample that was sorted, or
        that lacks a type, is then judged by the states of its cells and not by what it lacks.
        """
        like, z = nearest(self._z, 1, z)[1][:, 0], z @ self._whitening
        weights = np.mean([_with_shares(island, island[like]) for island in self._partings], axis=0)
        pairs = zip(self._populations, weights, strict=True)
        return np.column_stack([2 * cdist(z, cells) @ own - own @ within @ own for (cells, within), own in pairs])

    def _best(self, energies: np.ndarray) -> np.ndarray:
        """Return the time of each row's least energy, by a parabola through the three nearest of the grid."""
        middle = np.clip(energies.argmin(axis=1), 1, len(self.times) - 2)
        before, here, after = np.take_along_axis(energies, np.add.outer(middle, [-1, 0, 1]), axis=1).T
        shift = (before - after) / (2 * np.maximum(before + after - 2 * here, 1e-12))
        return np.interp(middle + np.clip(shift, -1, 1), range(len(self.times)), self.times)

    @cached_property
    def _error(self) -> tuple[float, int]:
        """How far the inner time points are from the clock's place between their neighbours, and how many show it."""
        knots, means = (
            np.array(list(self._seen)),
            np.array([self._experiment.x[rows].mean(axis=0) for rows in self._seen.values()]),
        )
        line = means[2:] - means[:-2]
        places = ((means[1:-1] - means[:-2]) * line).sum(axis=1) / np.maximum(np.square(line).sum(axis=1), 1e-12)
        errors = np.clip(places, 0, 1) - np.diff(knots)[:-1] / (knots[2:] - knots[:-2])
        n = len(errors) + USUAL_WEIGHT
        return float(np.sqrt((errors @ errors + USUAL_WEIGHT * USUAL_ERROR**2) / n)), n

    def sample_time(self, z: np.ndarray, level: float) -> tuple[float, float, float]:
        """Return the time of the population that is nearest to some points, and its interval.

        An end of the interval that is beyond the course is infinite: nothing shows how far beyond it may be.
        """
        energies = self._energies(z := self._rng.permutation(z)[:SAMPLE_CELLS])
        time = float(self._best(energies.mean(axis=0, keepdims=True))[0])
        drawn = self._best(self._rng.multinomial(len(z), np.ones(len(z)) / len(z), N_DRAWS) @ energies / len(z))
        (error, n), span = self._error, max(self.course.segment_at(time).gap, self.course.window)
        half = stats.t.ppf((1 + level) / 2, n + 2) * np.sqrt(np.mean((drawn - time) ** 2) + (error * span) ** 2)
        low, high = time - half, time + half
        return time, low if low > self.times[0] else -np.inf, high if high < self.times[-1] else np.inf

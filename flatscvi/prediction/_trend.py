"""The mean expression of some cells over continuous time."""

import warnings
from functools import cached_property
from math import ceil, floor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from flatscvi._checks import as_level, whole
from flatscvi._neighbours import nearest
from flatscvi._progress import if_slow
from flatscvi.experiment import Course, Dynamics
from flatscvi.prediction._intervals import MIN_TIME_POINTS, half_width
from flatscvi.prediction._panel import Observed, Panel
from flatscvi.prediction._pooling import pooled
from flatscvi.transport import systematic_sample

VOTERS, VOTING_CELLS = 15, 5000  # on whether a pushed cell is still in a cluster
BATCH_CELLS = 200  # on which a batch's effect on an observed mean is measured
MIN_SAMPLE_CELLS = 5


class Band(NamedTuple):
    """Mean counts with their intervals. The frames are laid out alike.

    Attributes
    ----------
    mean
        The prediction.
    low, high
        Between which the mean of a new sample, like those that were taken, is expected.
    """

    mean: pd.DataFrame
    low: pd.DataFrame
    high: pd.DataFrame


class Members(NamedTuple):
    """Whose expression is asked for."""

    course: Course
    weights: np.ndarray  # of each of the experiment's cells
    is_cluster: bool = False  # which a cell can leave, unlike a lineage

    def by_time(self) -> dict[float, np.ndarray]:
        """Return the arm's cells at each time point that has any members."""
        populations = zip(self.course.times, self.course.populations, strict=True)
        if not (found := {time: rows for time, rows in populations if self.weights[rows].any()}):
            raise ValueError("This arm has no such cells.")
        return found

    def some(self, rows: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
        """Draw ``n`` of these cells by their weights."""
        return rows[systematic_sample(self.weights[rows], n, rng)]


def observe(genes: Observed, members: Members, rows: np.ndarray, transform_batch: Any) -> np.ndarray:
    """Return some cells' observed mean and its variance, as they would be in the batch that is decoded."""
    mean, variance = genes.moments(rows, members.weights[rows])
    factor = genes.batch_factor(members.some(rows, BATCH_CELLS, np.random.default_rng(0)), transform_batch)
    return np.array([mean * factor, variance * factor**2])


class Trend:
    """Follows cells from each time point that has any, in one batch. They count for less the further they go."""

    def __init__(
        self,
        dynamics: Dynamics,
        panel: Panel,
        members: Members,
        *,
        n_cells: int,
        transform_batch: Any,
        seed: int | None,
    ) -> None:
        self._dynamics, self._panel, self._members, self._batch = dynamics, panel, members, transform_batch
        found, rng, self._cells = members.by_time(), np.random.default_rng(seed), panel.join.cells
        self.knots, self._rows = np.array(list(found)), list(found.values())
        self._followed = [members.some(rows, whole("n_cells", n_cells), rng) for rows in self._rows]
        self._pace = (np.arange(n_cells) + 0.5) / n_cells

    def _pushed(self, k: int, time: float) -> np.ndarray:
        """Return the mean counts at ``time`` of the cells that are followed from knot ``k``."""
        course, _, is_cluster = self._members
        z = self._dynamics.carry(self._cells.z[self._followed[k]], course, self.knots[k], time, self._pace)
        means = self._panel.decode(z, (course, time), seed=k, posterior_spread=True, transform_batch=self._batch)
        return np.average(means, axis=0, weights=self._still_inside(z, time) if is_cluster else None)

    def _still_inside(self, z: np.ndarray, time: float) -> np.ndarray:
        place = np.interp(time, self.knots, range(len(self.knots)))
        sides = [self._rows[k] for k in range(floor(place), ceil(place) + 1)]
        real = np.concatenate([rows[:: 1 + len(rows) // VOTING_CELLS] for rows in sides])
        return self._members.weights[real[nearest(self._cells.z[real], VOTERS, z)[1]]].mean(axis=1) + 1e-3

    @cached_property
    def _at_knots(self) -> np.ndarray:
        return np.array([self._pushed(k, time) for k, time in enumerate(self.knots)], dtype=float)

    def means(self, times: np.ndarray) -> np.ndarray:
        """Return times × the panel's columns. A time outside those at which the cells are seen gives NaN."""
        knots, until = self.knots, np.minimum(times, self._members.course.times[-1])
        nearness = np.array([np.interp(until, knots, row, left=0, right=0) for row in np.eye(len(knots))])
        means = np.zeros((len(times), self._at_knots.shape[1]))
        for k, place in if_slow(np.argwhere(nearness), "Following cells"):
            own = self._at_knots[k] if times[place] == knots[k] else self._pushed(k, times[place])
            means[place] += nearness[k, place] * own
        means *= nearness.T @ (pooled(knots, self._at_knots) / np.maximum(self._at_knots, 1e-30))
        return np.where(nearness.any(axis=0)[:, None], means, np.nan)

    def _observe(self, rows: np.ndarray) -> np.ndarray:
        return observe(self._panel, self._members, rows, self._batch)

    def _between_samples(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the variance of a time point's root mean that its replicates show, if it has any."""
        weights, sample = self._members.weights, pd.factorize(self._cells.sample[rows])[0]
        samples = [rows[sample == code] for code in np.unique(sample)]
        samples = [own for own in samples if weights[own].sum() > (MIN_SAMPLE_CELLS - 1) * weights[own].max()]
        if len(samples) < 2:
            return None
        shares = np.array([weights[own].sum() for own in samples])
        shares, roots = shares / shares.sum(), np.sqrt([self._observe(own)[0] for own in samples])
        return shares @ (roots - shares @ roots) ** 2 * (shares @ shares) / (1 - shares @ shares)

    @cached_property
    def _observed(self) -> dict[int, np.ndarray]:
        """The observed mean and its variance, at each knot whose cells have this modality."""
        found = enumerate(map(self._observe, self._rows))
        return {k: moments for k, moments in found if not np.isnan(moments).all()}

    @property
    def has_intervals(self) -> bool:
        """Whether the cells are seen often enough to show how far a time point can lie from its neighbours."""
        return len(self._observed) >= MIN_TIME_POINTS

    def band(self, times: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the means, and the two ends of their intervals, each times × the panel's columns."""
        level = as_level(level)
        means, widths = self.means(times), np.full((len(times), 1), np.nan)
        if not self.has_intervals:
            warnings.warn(
                f"No interval is possible: these cells are seen at {len(self._observed)} time points, and it takes "
                f"{MIN_TIME_POINTS} to show how far one can lie from its neighbours. `low` and `high` are NaN.",
                stacklevel=3,
            )
        else:
            seen, (observed, variance) = list(self._observed), np.array(list(self._observed.values())).swapaxes(0, 1)
            roots, between = np.sqrt(observed), [self._between_samples(self._rows[k]) for k in seen]
            counting = variance / (4 * observed + 4 * np.sqrt(variance))
            noise = np.array([n if b is None else np.fmax(n, b) for n, b in zip(counting, between, strict=True)])
            knots, misfit = self.knots[seen], np.sqrt(pooled(self.knots, self._at_knots))[seen] - roots
            options: dict[str, Any] = {"level": level, "has_replicates": all(b is not None for b in between)}
            options["has_peers"] = not self._panel.has_sets
            widths = np.array(
                [half_width(knots, roots, noise, misfit, time=t, **options) for t in np.maximum(times, knots[0])]
            )
        return means, np.maximum(np.sqrt(means) - widths, 0) ** 2, (np.sqrt(means) + widths) ** 2

"""An arm's barcoded cells, and what their clones' sizes say of growth."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from flatscvi._neighbours import nearest
from flatscvi._settings import Settings
from flatscvi.experiment import Course, Experiment


class Barcoded(NamedTuple):
    """Some barcoded cells of one time point."""

    rows: np.ndarray
    clone: np.ndarray
    size: np.ndarray  # of each one's clone at that time, with the cells that were left out


class Kin:
    """Each time point's barcoded cells: a few of each clone, so that no clone outweighs the rest.

    With ``resample``, each clone is kept with a chance of a half, which scatters a mean as a bootstrap does.
    """

    def __init__(
        self,
        experiment: Experiment,
        course: Course,
        clones: np.ndarray,
        settings: Settings,
        seed: int | None,
        resample: bool,
    ) -> None:
        self.experiment, self.course, self.settings, self.seed = experiment, course, settings, seed
        rng, found = np.random.default_rng(seed), []
        for rows in course.populations:
            rows = rng.permutation(rows[clones[rows] >= 0])
            by_clone = pd.Series(rows).groupby(clones[rows])
            kept = by_clone.cumcount().to_numpy() < settings.clone_cells
            found.append(Barcoded(rows[kept], clones[rows[kept]], by_clone.transform("size").to_numpy()[kept]))
        share = min(settings.kin_cells / max(sum(len(cells.rows) for cells in found), 1), 1) / (1 + resample)
        is_used = rng.random(clones.max() + 1) < share
        self.cells = [Barcoded(*(values[is_used[cells.clone]] for values in cells)) for cells in found]
        self._growth = cache(self._fit_growth)

    def log_growth(self, k: int, rows: np.ndarray) -> np.ndarray | float:
        """Return how much more than their prior, and than the rest, the clones near some cells grew in an interval."""
        return self._growth(k)(rows)

    def _fit_growth(self, k: int) -> Callable[[np.ndarray], np.ndarray | float]:
        """Regress a clone's change in size on that of its neighbours. The slope is how far to believe them."""
        x, earlier, later = self.experiment.x, self.cells[k], self.cells[k + 1]
        rows, clone, size = (values[np.unique(earlier.clone, return_index=True)[1]] for values in earlier)
        grown = pd.Series(later.size).groupby(later.clone).first().reindex(clone, fill_value=0).to_numpy() / size
        if len(rows) <= self.settings.neighbourhoods[0] or not np.ptp(grown):
            return lambda rows: 0.0
        grown = np.minimum(grown, np.quantile(grown[grown > 0], 0.98))  # one huge clone is chance, or a collision
        prior = np.exp(self.course.segments[k].gap * self.experiment.cells.growth_prior[rows])
        prior *= grown.mean() / prior.mean()

        def excess(neighbours: np.ndarray) -> np.ndarray:
            return grown[neighbours].sum(axis=1) / prior[neighbours].sum(axis=1) - 1

        others, misfit, fits = nearest(x[rows], max(self.settings.neighbourhoods))[1], grown - prior, [(0.0, 0.0, 0)]
        for n in (n for n in self.settings.neighbourhoods if 2 * n <= len(rows)):
            expected = prior * excess(others[:, :n])
            slope = np.clip(expected @ misfit / (expected @ expected + 1e-12), 0, 1)
            fits.append(
                (
                    -len(rows) / 2 * np.log(np.mean((misfit - slope * expected) ** 2) / np.mean(misfit**2) + 1e-12),
                    slope,
                    n,
                )
            )
        gain, slope, n = max(fits)
        if gain < self.settings.least_evidence:
            return lambda rows: 0.0
        return lambda asked: np.log1p(
            np.maximum(slope * excess(nearest(x[rows], n, x[asked])[1]), self.settings.least_growth - 1)
        )

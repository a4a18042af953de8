"""The design of an experiment: which populations follow which, in each arm."""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi._checks import obs_column, one_of, some
from flatscvi._settings import Settings
from flatscvi.experiment._axis import TimeAxis
from flatscvi.experiment._batches import unconfounded
from flatscvi.experiment._cells import Cells, Keys
from flatscvi.experiment._course import Course, Part, Segment

MAX_SEGMENTS = 1000
MAX_LOG_GROWTH = 30.0


class Experiment:
    """Which cell is at which time, in which arm, group and sample. Making one checks that a flow can be fitted to it.

    An arm first seen after the first time point starts from the cells that came before the arms parted: the leading
    time points that hold only the first one's label, or else all of the first one. A label seen only there, or a
    missing one, marks pre-treatment cells and is not an arm.

    A group with under ``min_group_cells`` at a time point counts as not seen there.
    """

    def __init__(
        self, keys: Keys, axis: TimeAxis, cells: Cells, min_group_cells: int = Settings.min_group_cells
    ) -> None:
        self.keys, self.axis, self.cells, self._min_group_cells = keys, axis, cells, min_group_cells
        self.times = times = np.unique(cells.time)
        if len(times) < 2:
            raise ValueError(f"A flow needs at least two time points, and the data has only {some(times)}.")
        at = {t: np.flatnonzero(cells.time == t) for t in times}
        labels = {t: set(cells.condition[rows]) for t, rows in at.items()}
        n_shared = 1
        while n_shared < len(times) and len(labels[times[0]]) == 1 and labels[times[n_shared]] == labels[times[0]]:
            n_shared += 1
        later = set().union(*(labels[t] for t in times[n_shared:]))
        if None in later:
            raise ValueError("Some cells have no condition after the arms have parted. Fill it in or drop them.")

        self.n_shared = n_shared  # the leading time points that all arms share
        self.courses: dict[Any, Course] = {}
        self.segments: list[Segment] = []  # every arm's intervals, in the order of their numbers
        for arm in sorted(later or labels[times[0]], key=str):
            own = {t: rows[cells.condition[rows] == arm] for t, rows in at.items() if arm in labels[t]}
            self._add_arm(arm, {t: at[t] for t in times[:n_shared]} | own)
        _check_growth(cells, self.segments)

    def _add_arm(self, arm: Any, populations: dict[float, np.ndarray]) -> None:
        _check_sizes(populations, arm)
        first = len(self.segments)
        for start, end in pairwise(populations):
            parts = _parts(self.cells.group, populations[start], populations[end], self._min_group_cells)
            self.segments.append(Segment(len(self.segments), start, end, parts))
        if len(self.segments) > MAX_SEGMENTS:
            raise ValueError(f"The arms have over {MAX_SEGMENTS:,} intervals in all. Fit a flow to fewer arms.")
        self.courses[arm] = Course(arm, np.array(list(populations)), list(populations.values()), self.segments[first:])

    @classmethod
    def read(cls, adata: AnnData, keys: Keys) -> Self:
        """Read and check the experiment that the data holds."""
        axis = TimeAxis.from_column(obs_column(adata, keys.time_key), keys.time_map)
        return cls(keys, axis, Cells.read(adata, keys, axis))

    def subset(self, rows: np.ndarray) -> Self:
        """Return the experiment of some of the cells."""
        return type(self)(self.keys, self.axis, self.cells.subset(rows), self._min_group_cells)

    def check_batches(self, batches: Mapping[str, Any], without: float | None = None) -> None:
        """Refuse batches (labels per cell) whose correction would erase time, once ``without`` is left out."""
        kept = self.cells.time != without
        for name, labels in batches.items():
            unconfounded(np.asarray(labels)[kept], self.cells.time[kept], name)

    @property
    def conditions(self) -> list:
        """The arms. Empty without a ``condition_key``."""
        return [arm for arm in self.courses if arm is not None]

    @cached_property
    def centre(self) -> np.ndarray:
        """The mean of the embedding."""
        return self.cells.z.mean(axis=0)

    @cached_property
    def scale(self) -> float:
        """The embedding's standard deviation. It is one scalar, since scaling each axis would undo the isometry."""
        scale = float(np.sqrt(self.cells.z.var(axis=0).mean()))
        if not scale > 1e-12 * np.abs(self.centre).max():
            raise ValueError("All cells are at one point of the embedding, so there is no flow to learn.")
        return scale

    def standardised(self, z: np.ndarray) -> np.ndarray:
        """Return latent points, centred and in units of :attr:`scale`."""
        return (z - self.centre) / self.scale

    @cached_property
    def diffusion_unit(self) -> float:
        """The variance per axis among the cells of a time point, divided by the length of the time course."""
        spread = np.mean([self.cells.z[self.cells.time == t].var(axis=0).mean() for t in self.times])
        return float(spread / np.ptp(self.times))

    def course(self, condition: Any = None) -> Course:
        """Return an arm. It need not be named if there is only one."""
        if condition is None and len(self.courses) == 1:
            return next(iter(self.courses.values()))
        if None in self.courses:
            raise ValueError("The flow has no arms. Give `condition_key` to `setup_anndata` to use `condition`.")
        one_of("condition", condition, list(self.courses), "Each arm has its own flow.")
        return self.courses[condition]

    def rows(self, condition: Any = None) -> np.ndarray:
        """Return the positions of an arm's cells, with the pre-treatment ones, or by default of all cells."""
        return np.arange(len(self.cells.time)) if condition is None else self.course(condition).rows

    def courses_of(self, label: Any, time: float) -> list[Course]:
        """Return the arm of a cell with this label, or every arm for a pre-treatment cell."""
        if label in self.courses:
            return [self.courses[label]]
        shared = [c for c in self.courses.values() if c.covers(time)]
        return shared or [self.course(label)]

    def evaluate(
        self,
        function: Callable[[np.ndarray, Course, float], np.ndarray],
        z: np.ndarray,
        *,
        times: Any,
        labels: Any,
        condition: Any = None,
    ) -> np.ndarray:
        """Apply ``function(z, course, time)`` to points, each at its time, in its label's arm or in ``condition``."""
        if condition is not None:
            labels = self.course(condition).condition
        arms, names = pd.factorize(np.broadcast_to(np.asarray(labels, dtype=object), len(z)))
        table = pd.DataFrame({"time": np.broadcast_to(times, len(z)), "arm": arms})
        rows_by_key = table.groupby(["time", "arm"]).indices
        results = []
        for (t, arm), rows in rows_by_key.items():
            courses = self.courses_of(names[arm] if arm >= 0 else None, t)
            results.append(np.mean([function(z[rows], course, t) for course in courses], axis=0))
        return np.concatenate(results)[np.argsort(np.concatenate(list(rows_by_key.values())))]

    def evaluate_cells(
        self,
        function: Callable[[np.ndarray, Course, float], np.ndarray],
        rows: np.ndarray,
        *,
        z: np.ndarray | None = None,
        condition: Any = None,
    ) -> np.ndarray:
        """Apply :meth:`evaluate` to cells, or to the points ``z`` with those cells' times and arms."""
        cells = self.cells
        z = cells.z[rows] if z is None else z
        return self.evaluate(function, z, times=cells.time[rows], labels=cells.condition[rows], condition=condition)


def _check_sizes(populations: dict[float, np.ndarray], arm: Any) -> None:
    typical = np.median([len(rows) for rows in populations.values()])
    for time, rows in populations.items():
        if len(rows) < max(3, min(10, typical / 20)):
            raise ValueError(
                f"Time point {time:g}{'' if arm is None else f' of arm {arm!r}'} has only {len(rows)} cells, and the "
                "flow would squeeze every path through them. Drop them, or merge them with a neighbour by `time_map`."
            )


def _check_growth(cells: Cells, segments: list[Segment]) -> None:
    for segment in segments:
        rate = max(np.abs(cells.growth_prior[part.source]).max() for part in segment.parts)
        if rate * segment.gap > MAX_LOG_GROWTH:
            raise ValueError(
                f"The growth prior implies a factor of e^{rate * segment.gap:.0f} from time {segment.start:g} to "
                f"{segment.end:g}. `growth_key` must hold log growth per unit of the time column: check its unit."
            )


def _parts(group: np.ndarray, source: np.ndarray, target: np.ndarray, min_cells: int) -> list[Part]:
    """Couple within each group that was seen at both times. Other cells are coupled with the whole population."""
    codes = pd.factorize(np.concatenate([group[source], group[target]]))[0] + 1
    before, after = np.split(codes, [len(source)])
    sizes = np.minimum(*(np.bincount(side, minlength=codes.max() + 1) for side in (before, after)))
    matched = np.flatnonzero(sizes >= min_cells)
    if not len(matched):
        return [Part(source, target)]
    parts = [Part(source[before == code], target[after == code]) for code in matched]
    parts.append(Part(source[~np.isin(before, matched)], target, backward=False))
    parts.append(Part(source, target[~np.isin(after, matched)], forward=False))
    return [part for part in parts if len(part.source) and len(part.target)]

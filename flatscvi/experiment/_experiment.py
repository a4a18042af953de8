"""The design of an experiment: which populations follow which, in each arm."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi._checks import obs_column, one_of, some
from flatscvi._progress import if_slow
from flatscvi._threads import in_threads
from flatscvi.experiment._axis import TimeAxis
from flatscvi.experiment._batches import time_was_kept, unconfounded
from flatscvi.experiment._cells import Cells, Keys
from flatscvi.experiment._course import Course, Segment

MAX_SEGMENTS = 1000
MAX_LOG_GROWTH = 30.0


class Experiment:
    """Which cell is at which time, in which arm, group and sample. Making one checks that a flow can be fitted to it.

    The arms share the leading time points that hold only the first one's label, or else the first one. A label seen
    only there, or a missing one, marks pre-treatment cells and is not an arm. Those cells are in every arm. An arm with
    no cells of its own there starts from all of them. Any other cell is in its label's arm alone.
    """

    def __init__(self, keys: Keys, axis: TimeAxis, cells: Cells) -> None:
        self.keys, self.axis, self.cells = keys, axis, cells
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
        arms = later or labels[times[0]]
        self._starts = {arm: labels[times[0]] - (arms - {arm} if arm in labels[times[0]] else set()) for arm in arms}
        for arm in sorted(arms, key=str):
            shared = {
                t: at[t][[label in self._starts[arm] for label in cells.condition[at[t]]]] for t in times[:n_shared]
            }
            own = {t: at[t][cells.condition[at[t]] == arm] for t in times[n_shared:] if arm in labels[t]}
            self._add_arm(arm, shared | own)

    def _add_arm(self, arm: Any, populations: dict[float, np.ndarray]) -> None:
        _check_sizes(populations, arm)
        first = len(self.segments)
        for start, end in pairwise(populations):
            self.segments.append(Segment(len(self.segments), start, end))
        if len(self.segments) > MAX_SEGMENTS:
            raise ValueError(f"The arms have over {MAX_SEGMENTS:,} intervals in all. Fit a flow to fewer arms.")
        self.courses[arm] = Course(arm, np.array(list(populations)), list(populations.values()), self.segments[first:])
        _check_growth(self.cells, self.courses[arm])

    @classmethod
    def read(cls, adata: AnnData, keys: Keys) -> Self:
        """Read and check the experiment that the data holds."""
        axis = TimeAxis.from_column(obs_column(adata, keys.time_key), keys.time_map)
        return cls(keys, axis, Cells.read(adata, keys, axis))

    def subset(self, rows: np.ndarray) -> Self:
        """Return the experiment of some of the cells."""
        return type(self)(self.keys, self.axis, self.cells.subset(rows))

    def check_batches(self, batches: Mapping[str, Any], without: float | None = None) -> None:
        """Refuse batches (labels per cell) that cannot be told from time, once ``without`` is left out."""
        kept = self.cells.time != without
        for name, labels in batches.items():
            unconfounded(np.asarray(labels)[kept], self.cells.time[kept], name)

    def check_correction(self, batches: Mapping[str, Any], knew_time: bool) -> None:
        """Refuse an embedding that has lost time to the batches that it was corrected for."""
        self.check_batches(batches)
        for name, labels in {} if knew_time else batches.items():
            time_was_kept(self.x, labels, self.cells.time, name)

    def check_groups(self, min_cells: int) -> None:
        """Warn if most cells are in groups that the next time point lacks, so that the groups hardly matter."""
        held = []
        for course in self.courses.values():
            for before, after in pairwise(self.groups_of(rows, min_cells) for rows in course.populations):
                held.append((before >= 0) & np.isin(before, after))
        if self.keys.groups and (share := np.concatenate(held).mean()) < 0.5:
            warnings.warn(
                f"`couple_within` has no effect on {1 - share:.0%} of the cells: their groups are too small, or are "
                f"seen at one time only. A group needs {min_cells} cells at both ends of an interval; the other cells "
                "are coupled with the whole population. If these are lineage barcodes, pass them as `clone_key`.",
                stacklevel=3,
            )

    @cached_property
    def _groups(self) -> tuple[np.ndarray, list]:
        codes, labels = pd.factorize(self.cells.group)
        return (codes, list(labels)) if len(labels) else (codes + 1, [None])

    @property
    def groups(self) -> list:
        """The groups, each a label or, with several columns, a tuple of them. Without any, there is one: None."""
        return self._groups[1]

    @property
    def group_codes(self) -> np.ndarray:
        """Each cell's place in :attr:`groups`."""
        return self._groups[0]

    def groups_of(self, rows: np.ndarray, min_cells: int) -> np.ndarray:
        """Return some cells' group codes, with −1 for groups that have under ``min_cells`` among them."""
        codes = self.group_codes[rows]
        return np.where(np.bincount(codes)[codes] >= min(min_cells, len(rows)), codes, -1)

    def in_group(self, group: Any) -> np.ndarray:
        """Return which cells are in a group."""
        if isinstance(group, list | tuple):
            group = tuple(group) if len(group) != 1 else group[0]
        one_of("group", group, sorted(self.groups, key=str), "Groups are those of `couple_within`.")
        return self.group_codes == self.groups.index(group)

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
    def x(self) -> np.ndarray:
        """The cells' points, :meth:`standardised`."""
        return self.standardised(self.cells.z)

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

    def reaching(self, time: float | None, condition: Any = None) -> list[Course]:
        """Return an arm, or by default every arm that has cells at ``time``. None stands for each arm's last."""
        courses = list(self.courses.values()) if condition is None else [self.course(condition)]
        found = [course for course in courses if time is None or time in course.times]
        if not found:
            courses[0].end(time)  # raises, and lists the time points
        return found

    def rows_until(self, time: float | None, condition: Any = None) -> np.ndarray:
        """Return the positions of those arms' cells, up to that time."""
        courses = self.reaching(time, condition)
        return np.unique(np.concatenate([rows for c in courses for rows in c.populations[: c.end(time) + 1]]))

    def reference(self, given: Any, name: str) -> Any:
        """Return the arm that others are compared with: the one given, or else the only one at the first time point."""
        first = [arm for arm in self.conditions if arm in self._starts[arm]]
        if given is None and len(self.conditions) > 1 and len(first) != 1:
            raise ValueError(
                f"Name the arm that the others are compared with: {name} is one of {some(self.conditions, 30)}."
            )
        return given if given is not None else next(iter(first or self.conditions), None)

    def courses_of(self, label: Any, time: float) -> list[Course]:
        """Return the arms that a cell with this label is in."""
        if time <= self.times[self.n_shared - 1] and any(label in start for start in self._starts.values()):
            return [course for arm, course in self.courses.items() if label in self._starts[arm]]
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
        """Apply ``function(z, course, time)`` to points, each at its time, in its label's arm or in ``condition``.

        It is called from several threads at once.
        """
        chosen = None if condition is None else [self.course(condition)]
        arms, names = pd.factorize(np.broadcast_to(np.asarray(labels, dtype=object), len(z)))
        table = pd.DataFrame({"time": np.broadcast_to(times, len(z)), "arm": arms})
        rows_by_key = table.groupby(["time", "arm"]).indices

        def at(key: tuple[float, int]) -> np.ndarray:
            time, arm = key
            courses = chosen or self.courses_of(names[arm] if arm >= 0 else None, time)
            return np.mean([function(z[rows_by_key[key]], course, time) for course in courses], axis=0)

        results = list(in_threads(at, if_slow(rows_by_key, "Time points"), len(rows_by_key)))
        return np.concatenate(results)[np.argsort(np.concatenate(list(rows_by_key.values())))]

    def evaluate_cells(
        self,
        function: Callable[[np.ndarray, Course, float], np.ndarray],
        rows: np.ndarray,
        *,
        z: np.ndarray | None = None,
        condition: Any = None,
    ) -> np.ndarray:
        """Apply :meth:`evaluate` to cells, at their own times and in their own arms. ``z`` replaces their points."""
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


def _check_growth(cells: Cells, course: Course) -> None:
    for segment, rows in zip(course.segments, course.populations, strict=False):
        rate = np.abs(cells.growth_prior[rows]).max()
        if rate * segment.gap > MAX_LOG_GROWTH:
            raise ValueError(
                f"The growth prior implies a factor of e^{rate * segment.gap:.0f} from time {segment.start:g} to "
                f"{segment.end:g}. `growth_key` must hold log growth per unit of the time column: check its unit."
            )

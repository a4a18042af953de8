"""The design of the experiment: which populations follow which, in each arm."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from flatscvi._checks import one_of, some
from flatscvi.flow._cells import Cells
from flatscvi.transport import typical_gap

MIN_GROUP_CELLS = 5  # with fewer at a time point, a group counts as not seen there
MAX_SEGMENTS = 1000
MAX_LOG_GROWTH = 30.0


class Part(NamedTuple):
    """Cells that are coupled with each other."""

    source: np.ndarray
    target: np.ndarray
    forward: bool = True  # whether this part says where its source cells go
    backward: bool = True  # whether it says where its target cells came from


@dataclass(frozen=True)
class Segment:
    """One interval of one arm."""

    number: int
    start: float
    end: float
    parts: list[Part]

    @property
    def gap(self) -> float:
        """The interval's length."""
        return self.end - self.start


@dataclass(frozen=True)
class Course:
    """One arm's populations, from the first time point of the experiment to the arm's last."""

    condition: Any
    times: np.ndarray
    populations: list[np.ndarray]  # positions of the cells at each time
    segments: list[Segment]

    @property
    def window(self) -> float:
        """The shortest span over which a rate is reported: less would divide sampling noise by a tiny gap."""
        return typical_gap(self.times)

    def covers(self, time: float) -> bool:
        """Return whether a time is within the observed range."""
        return bool(self.times[0] <= time <= self.times[-1])

    def check(self, time: float) -> float:
        """Return a time, if it is within the observed range."""
        if not self.covers(time):
            arm = "" if self.condition is None else f" of arm {self.condition!r}"
            raise ValueError(
                f"Time {time:g} is outside the observed range{arm}, {self.times[0]:g} to {self.times[-1]:g}. "
                "The flow interpolates between time points; it cannot extrapolate."
            )
        return time

    def knot(self, time: float) -> int:
        """Return the position of an observed time."""
        if time not in self.times:
            arm = "" if self.condition is None else f" in arm {self.condition!r}"
            raise ValueError(
                f"No cells were observed at time {time:g}{arm}. The time points are {some(self.times, 40)}; "
                "`tl.predict` gives cells between them."
            )
        return int(np.searchsorted(self.times, time))

    def segment_at(self, time: float) -> Segment:
        """Return the interval that holds a time."""
        return self.segments[min(int(np.searchsorted(self.times, self.check(time), "right")), len(self.segments)) - 1]

    def walk(self, start: float, end: float) -> list[tuple[Segment, float, float]]:
        """Return the intervals crossed from ``start`` to ``end``, each with its fractions of entry and exit."""
        low, high = sorted([self.check(start), self.check(end)])
        crossed = [s for s in self.segments if max(s.start, low) < min(s.end, high)]
        steps = [(s, max(low - s.start, 0) / s.gap, min(high - s.start, s.gap) / s.gap) for s in crossed]
        return steps if start <= end else [(s, b, a) for s, a, b in reversed(steps)]

    def velocity_window(self, time: float) -> tuple[float, float]:
        """Return the span over which a cell's displacement is its velocity: the intervals that touch its time."""
        segment = self.segment_at(time)
        if time in self.times:
            before = self.times[max(self.knot(time) - 1, 0)]
            low, high = min(before, time - self.window), max(segment.end, time + self.window)
        else:
            margin = max(self.window - segment.gap, 0) / 2
            low, high = segment.start - margin, segment.end + margin
        return max(low, self.times[0]), min(high, self.times[-1])

    def growth_window(self, time: float) -> tuple[float, float]:
        """Return the whole intervals over which a cell's growth is reported: those that follow, or the last."""
        reach, start = 0.9 * self.window, self.segment_at(time).start
        end = self.times[min(int(np.searchsorted(self.times, start + reach)), len(self.times) - 1)]
        return min(start, self.times[max(int(np.searchsorted(self.times, end - reach, "right")) - 1, 0)]), end


class Design:
    """The arms of an experiment.

    An arm first seen after the first time point starts from the cells that came before the arms parted: the leading
    time points that hold only the first one's label, or else all of the first one. A label seen only there, or a
    missing one, marks pre-treatment cells and is not an arm.
    """

    def __init__(self, cells: Cells) -> None:
        times = np.unique(cells.time)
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

        self.courses: dict[Any, Course] = {}
        self.n_segments, self.n_shared = 0, n_shared  # the leading time points that all arms share
        for arm in sorted(later or labels[times[0]], key=str):
            own = {t: rows[cells.condition[rows] == arm] for t, rows in at.items() if arm in labels[t]}
            populations = {t: at[t] for t in times[:n_shared]} | own
            _check_sizes(populations, arm)
            segments = [
                Segment(self.n_segments + k, start, end, _parts(cells.group, populations[start], populations[end]))
                for k, (start, end) in enumerate(pairwise(populations))
            ]
            self.courses[arm] = Course(arm, np.array(list(populations)), list(populations.values()), segments)
            self.n_segments += len(segments)
            if self.n_segments > MAX_SEGMENTS:
                raise ValueError(f"The arms have over {MAX_SEGMENTS:,} intervals in all. Fit a flow to fewer arms.")
        _check_growth(cells, self.segments)

    @property
    def segments(self) -> list[Segment]:
        """Every arm's intervals, in the order of their numbers."""
        return [segment for course in self.courses.values() for segment in course.segments]

    def course(self, condition: Any = None) -> Course:
        """Return an arm. It need not be named if there is only one."""
        if condition is None and len(self.courses) == 1:
            return next(iter(self.courses.values()))
        if None in self.courses:
            raise ValueError("The flow has no arms. Give `condition_key` to `setup_anndata` to use `condition`.")
        one_of("condition", condition, list(self.courses), "Each arm has its own flow.")
        return self.courses[condition]

    def courses_of(self, label: Any, time: float) -> list[Course]:
        """Return the arm of a cell with this label, or every arm for a pre-treatment cell."""
        if label in self.courses:
            return [self.courses[label]]
        shared = [c for c in self.courses.values() if c.covers(time)]
        return shared or [self.course(label)]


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


def _parts(group: np.ndarray, source: np.ndarray, target: np.ndarray) -> list[Part]:
    """Couple within each group that was seen at both times. Other cells are coupled with the whole population."""
    codes = pd.factorize(np.concatenate([group[source], group[target]]))[0] + 1
    before, after = np.split(codes, [len(source)])
    sizes = np.minimum(*(np.bincount(side, minlength=codes.max() + 1) for side in (before, after)))
    matched = np.flatnonzero(sizes >= MIN_GROUP_CELLS)
    if not len(matched):
        return [Part(source, target)]
    parts = [Part(source[before == code], target[after == code]) for code in matched]
    parts.append(Part(source[~np.isin(before, matched)], target, backward=False))
    parts.append(Part(source, target[~np.isin(after, matched)], forward=False))
    return [part for part in parts if len(part.source) and len(part.target)]

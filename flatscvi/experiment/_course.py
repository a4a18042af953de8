"""One arm of an experiment: its time points, and the intervals between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flatscvi._checks import some


def typical_gap(times: np.ndarray) -> float:
    """Return the median gap between sorted times, ignoring gaps under a quarter of both neighbouring ones."""
    gaps = np.diff(times)
    if len(gaps) == 1:
        return float(gaps[0])
    padded = np.pad(gaps, 1, constant_values=np.inf)
    return float(np.median(gaps[gaps >= np.minimum(padded[:-2], padded[2:]) / 4]))


@dataclass(frozen=True)
class Segment:
    """One interval of one arm."""

    number: int
    start: float
    end: float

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

    @property
    def rows(self) -> np.ndarray:
        """The positions of all the arm's cells, in order."""
        return np.sort(np.concatenate(self.populations))

    def end(self, time: float | None) -> int:
        """Return the position of an observed time, by default the last."""
        return len(self.segments) if time is None else self.knot(time)

    def covers(self, time: float) -> bool:
        """Return whether a time is within the observed range."""
        return bool(self.times[0] <= time <= self.times[-1])

    @property
    def horizon(self) -> float:
        """The latest time that can be predicted: one typical gap beyond the last time point."""
        return float(self.times[-1] + self.window)

    def check(self, time: float, extrapolate: bool = False) -> float:
        """Return a time, if it is within the observed range or, to ``extrapolate``, up to the horizon."""
        if not self.times[0] <= time <= (self.horizon + 1e-6 * self.window if extrapolate else self.times[-1]):
            arm = "" if self.condition is None else f" of arm {self.condition!r}"
            raise ValueError(
                f"Time {time:g} is outside the observed range{arm}, {self.times[0]:g} to {self.times[-1]:g}. With "
                f"`extrapolate=True`, a prediction goes on for one typical gap, to {self.horizon:g}, and no further."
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

    def velocity_window(self, time: float, thin_cells: int) -> tuple[float, float]:
        """Return the span over which a cell's displacement is its velocity: the intervals that touch its time."""
        segment = self.segment_at(time)
        if time in self.times:
            before = self.times[max(self.knot(time) - 1, 0)]
            low, high = min(before, time - self.window), max(segment.end, time + self.window)
        else:
            margin = max(self.window - segment.gap, 0) / 2
            low, high = segment.start - margin, segment.end + margin
        # A thin time point's noise cancels between the intervals on its two sides, so the window takes in both.
        sizes = np.array([len(rows) for rows in self.populations])
        thin = (sizes[1:-1] < thin_cells) & (4 * sizes[1:-1] < np.minimum(sizes[:-2], sizes[2:]))
        for k in np.flatnonzero(thin) + 1:
            before, after = self.times[k - 1], self.times[k + 1]
            low, high = before if before < low < after else low, after if before < high < after else high
        return max(low, self.times[0]), min(high, self.times[-1])

    def growth_window(self, time: float) -> tuple[float, float]:
        """Return the whole intervals over which a cell's growth is reported: those that follow, or the last."""
        reach, start = 0.9 * self.window, self.segment_at(time).start
        end = self.times[min(int(np.searchsorted(self.times, start + reach)), len(self.times) - 1)]
        before_end = self.times[max(int(np.searchsorted(self.times, end - reach, "right")) - 1, 0)]
        return min(start, before_end), end

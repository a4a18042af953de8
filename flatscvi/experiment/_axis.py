"""The time axis: a column of labels as numbers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from flatscvi._labels import DAYS_IN, Reading, common_unit, conflict, plain, read_time, tidy

MAX_TIME_POINTS = 500


@dataclass(frozen=True)
class TimeAxis:
    """How the labels of a time column map to numbers."""

    points: dict[Any, float]  # each label → its time, earliest first
    unit: str | None = None
    origin: str | None = None
    offset: float = 0.0  # the first date, in days since 1970

    @classmethod
    def from_column(cls, column: pd.Series, time_map: Mapping[Any, float] | None = None) -> TimeAxis:
        """Read a column's labels, through ``time_map`` if there is one."""
        labels = list(_factorize(column)[1])
        if len(labels) > MAX_TIME_POINTS or (len(labels) > 10 and len(labels) > len(column) / 3):
            raise ValueError(
                f"obs[{column.name!r}] has {len(labels):,} distinct values for {len(column):,} cells, which looks like "
                f"a continuous pseudotime. Give collection times (at most {MAX_TIME_POINTS}), or bin it with `pd.qcut`."
            )
        if time_map is not None:
            return cls._sorted(labels, _mapped(labels, time_map, column.name))
        read = [read_time(label) for label in labels]
        readings = [r for r in read if r]
        is_ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
        ranks = column.cat.categories.get_indexer(labels) if is_ordered else None
        if not readings and is_ordered:
            if not any(re.search(r"\d", str(label)) for label in labels):
                return cls._sorted(labels, ranks)
            parts = [re.fullmatch(r"(\D*)(\d+(?:\.\d+)?)(\D*)", tidy(label)) for label in labels]
            if all(parts) and len({(part[1], part[3]) for part in parts if part}) == 1:  # numbered stages
                read = list(readings := [Reading(float(part[2])) for part in parts if part])

        def refuse(why: str) -> NoReturn:
            template = ", ".join(f"{plain(label)!r}: ..." for label in labels)
            raise ValueError(
                f"The labels of obs[{column.name!r}] are ambiguous: {why}. Give each one's time, in one unit: "
                f"time_map={{{template}}}."
            )

        unread = [plain(label) for label, r in zip(labels, read, strict=True) if r is None]
        if why := f"{unread[:8]} cannot be read as times" if unread else conflict(readings):
            refuse(why)
        unit = common_unit(readings)
        origin = next((r.origin for r in readings if r.origin), None)
        offset = min(r.value for r in readings) if origin == "date" else 0.0
        axis = cls({}, unit, origin, offset)
        # float32 holds 19.542 as 19.54199982: keep the digits that it can vouch for.
        digits = 7 if getattr(column.dtype, "categories", column).dtype == np.float32 else 12
        times = np.array([float(f"{axis._convert(r):.{digits}g}") for r in readings])
        if ranks is not None and (np.diff(times[np.argsort(ranks)]) < 0).any():
            refuse("their numbers are not in the order of the ordered categories")
        return cls._sorted(labels, times, unit, origin, offset)

    @classmethod
    def _sorted(cls, labels: list, times: Any, *rest: Any) -> TimeAxis:
        return cls({plain(labels[i]): float(times[i]) for i in np.argsort(times, kind="stable")}, *rest)

    def _convert(self, reading: Reading) -> float:
        if reading.unit in DAYS_IN and self.unit in DAYS_IN and reading.unit != self.unit:
            return reading.value * DAYS_IN[reading.unit] / DAYS_IN[self.unit]
        return reading.value - self.offset if reading.origin == "date" else reading.value

    def resolve(self, time: Any) -> float:
        """Return a number, a known label, or a new label in a compatible unit as a time on this axis."""
        is_number = isinstance(time, Real) and not isinstance(time, np.timedelta64)
        if not is_number:
            for label, known in self.points.items():
                if label == plain(time) or tidy(label) == tidy(time):
                    return known
        reading = read_time(time)
        if reading is None or not self._accepts(reading):
            raise ValueError(f"{time!r} is not a time on this axis. Give a number or a label. {self.describe()}")
        value = self._convert(reading)
        times = np.array(list(self.points.values()))
        nearest = float(times[np.abs(times - value).argmin()])
        return nearest if abs(nearest - value) <= 1e-6 * np.ptp(times) else value

    def is_relabelled(self, time: Any) -> bool:
        """Return whether a number, or its text, is also the label of another time."""
        reading = read_time(time)
        same = [
            t
            for label, t in self.points.items()
            if reading == Reading(getattr(reading, "value", 0)) == read_time(label)
        ]
        return reading is not None and any(abs(t - reading.value) > 1e-5 for t in same)

    def label(self, time: float) -> Any:
        """Return what reads back as this time in a time column: the number, unless labels are other numbers."""
        return f"t={time:.12g}" if any(map(self.is_relabelled, self.points)) else time

    def resolve_each(self, time: Any, n_cells: int) -> np.ndarray:
        """Return one time, or one for each cell, on this axis."""
        asked = np.atleast_1d(np.asarray(time, dtype=object))
        if len(asked) not in (1, n_cells):
            raise ValueError(f"`time` must be one time, or one for each of the {n_cells} cells.")
        codes, distinct = pd.factorize(asked, use_na_sentinel=False)
        return np.array([self.resolve(t) for t in distinct])[codes]

    def _accepts(self, reading: Reading) -> bool:
        if reading.origin not in (None, self.origin):
            return False
        return reading.unit in (None, self.unit) or (reading.unit in DAYS_IN and self.unit in DAYS_IN)

    def times_of(self, column: pd.Series) -> np.ndarray:
        """Return each cell's time."""
        codes, labels = _factorize(column)
        times = [self.points[key] if (key := plain(label)) in self.points else self.resolve(label) for label in labels]
        return np.array(times, dtype=np.float64)[codes]

    def describe(self) -> str:
        """Say how the labels were read."""
        pairs = [
            f"{t:g}" if isinstance(label, Real) and abs(float(label) - t) < 1e-5 else f"{label} → {t:g}"
            for label, t in self.points.items()
        ]
        return f"Time points{f' ({self.unit})' if self.unit else ''}: {', '.join(pairs)}."


def _factorize(column: pd.Series) -> tuple[np.ndarray, Any]:
    codes, labels = pd.factorize(column)
    blank = [i for i, label in enumerate(labels) if isinstance(label, str) and tidy(label) in ("", "nan", "na", "none")]
    missing = column.index[(codes < 0) | np.isin(codes, blank)]
    if len(missing):
        raise ValueError(
            f"obs[{column.name!r}] is missing for {len(missing):,} cells, such as {list(missing[:3])}. "
            "Fill in their times or drop them."
        )
    return codes, labels


def _mapped(labels: list, time_map: Mapping[Any, float], name: Any) -> list[float]:
    given = {tidy(label): time for label, time in time_map.items()} | {plain(k): t for k, t in time_map.items()}
    times = [given.get(plain(label), given.get(tidy(label))) for label in labels]
    lacking = [
        plain(k) for k, t in zip(labels, times, strict=True) if not (isinstance(t, Real) and np.isfinite(float(t)))
    ]
    if lacking:
        raise ValueError(f"`time_map` needs a number for every label of obs[{name!r}], and has none for {lacking}.")
    return [float(time) for time in times if time is not None]

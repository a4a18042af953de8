"""Reading time as people type it."""

import datetime as dt
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MAX_TIME_POINTS = 500

DAYS_IN = {"seconds": 1 / 86400, "minutes": 1 / 1440, "hours": 1 / 24, "days": 1.0}
DAYS_IN |= {"weeks": 7.0, "months": 30.4375, "years": 365.25}
_UNITS = {
    "seconds": "s|secs?|seconds?",
    "minutes": "mins?|minutes?",
    "hours": "h|hrs?|hours?",
    "days": "d|days?",
    "weeks": "w|wks?|weeks?",
    "months": "mos?|months?",
    "years": "y|yrs?|years?",
    "m": "m",  # minutes or months: fine alone, but not convertible
}
# Words that say what the clock counts from, with the unit that they imply.
_ORIGINS = {"e": ("embryonic", "days"), "ed": ("embryonic", "days"), "div": ("in vitro", "days")}
_ORIGINS |= dict.fromkeys(["p", "pn", "pnd"], ("postnatal", "days"))
_ORIGINS |= {"gw": ("gestational", "weeks"), "pcw": ("post-conception", "weeks")}
_NUMBER = r"(?:\d+(?:\.\d+)?|\.\d+)"
_LABEL = re.compile(
    rf"(?P<before>[a-z]*)(?P<separator>\.?[\s_:=]*?|-)(?P<sign>[-+]?)(?P<low>{_NUMBER})"
    rf"(?:\s*(?:-|to)\s*(?P<high>{_NUMBER}))?[\s_.-]*(?P<after>[a-z]*)"
)


class _Reading(NamedTuple):
    value: float
    unit: str | None = None
    origin: str | None = None  # a word, or "date" when the value is days since 1970
    separator: str | None = None  # what stood between a leading word and the number


def plain(label: Any) -> Any:
    """Return a label as a built-in type, which any version of pandas can unpickle."""
    if isinstance(label, pd.Timestamp | np.datetime64):
        return pd.Timestamp(label).to_pydatetime(warn=False)
    if isinstance(label, pd.Timedelta | np.timedelta64):
        return pd.Timedelta(label).to_pytimedelta()
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | int | float | dt.date | dt.timedelta) else str(label)


def _tidy(label: Any) -> str:
    return re.sub("[‐-―−]", "-", unicodedata.normalize("NFKC", str(label))).strip().lower()


def _read_word(word: str) -> tuple[str | None, str | None] | None:
    """Return the unit and the origin that a word names, or None for an unknown word."""
    if word in ("", "t", "tp", "time", "timepoint"):
        return None, None
    for unit, pattern in _UNITS.items():
        if match := re.fullmatch(rf"(?:{pattern})(p[a-z])?", word):  # hpf, dpi: post fertilisation, infection
            return unit, match[1]
    return _ORIGINS[word][::-1] if word in _ORIGINS else None


def _read_text(text: str) -> _Reading | None:
    if re.fullmatch(r"\d{4}-\d\d-\d\d([ t]\d\d:\d\d.*)?", text):
        moment = pd.to_datetime(text.upper(), errors="coerce")
        return None if pd.isna(moment) else _read(moment)
    if re.fullmatch(r"(-?\d+ days?,? \+?)?\d+:\d\d:\d\d|(\d+\s*(days?|d|hours?|hr?|min)\s*){2,}", text):
        span = pd.to_timedelta(re.sub(r"d(?!ay)", "days", text), errors="coerce")
        return None if pd.isna(span) else _read(span)
    if re.fullmatch(rf"[-+]?{_NUMBER}e[-+]?\d+", text):
        return _Reading(float(text))
    text = re.sub(r"(?<=\d),(?=\d\d?(?!\d))", ".", text)  # a decimal comma; "1,000" stays unread
    text = re.sub(r"^(e\s*\d+)[_-]5$", r"\1.5", text)
    text = re.sub(r"^time[\s_-]point", "timepoint", text)
    match = _LABEL.fullmatch(text)
    if not match or not (before := _read_word(match["before"])) or not (after := _read_word(match["after"])):
        return None
    if before[0] and after[0] and not before[1]:  # two units, as in "day 3 h"
        return None
    separator, sign = match["separator"], match["sign"]
    if match["before"] and not separator and sign == "-":
        separator, sign = "-", ""
    low = float(sign + match["low"])
    high = float(match["high"] or low)
    if high < low:
        return None
    return _Reading(
        (low + high) / 2, after[0] or before[0], after[1] or before[1], separator if match["before"] else None
    )


def _read(label: Any) -> _Reading | None:
    if isinstance(label, dt.date | np.datetime64):
        return _Reading(pd.Timestamp(label).timestamp() / 86400, "days", "date")
    if isinstance(label, dt.timedelta | np.timedelta64):
        return _Reading(pd.Timedelta(label).total_seconds() / 86400, "days")
    if isinstance(label, pd.Interval):
        return _read(label.mid)
    if isinstance(label, bool | np.bool_):
        return None
    if isinstance(label, Real):
        return _Reading(float(label)) if np.isfinite(float(label)) else None
    return _read_text(_tidy(label))


def _conflict(readings: list[_Reading]) -> str:
    """Return why labels that each read alone can't be put on one axis, or nothing if they can."""
    specific = [r for r in readings if r.value != 0 or r.origin]  # zero is zero in any unit
    units = {r.unit for r in specific}
    origins = {r.origin for r in specific}
    if len(origins - {None}) > 1 or (len(origins) > 1 and origins & {"embryonic", "postnatal", "date"}):
        return "they count from different starting points"
    if len(units) > 1 and not units <= set(DAYS_IN):
        return "some have no unit, or one that can't be converted"
    hyphenated = {r.value for r in readings if r.separator == "-" and r.value}
    others = [r for r in readings if r.separator != "-"]
    # A hyphen is a separator if all labels have one, or if the others' separators vary too.
    careless = len({r.separator for r in others}) > 1 and not hyphenated & {r.value for r in others}
    if hyphenated and others and not careless:
        return "a hyphen may be a separator or a minus sign"
    return ""


@dataclass(frozen=True)
class TimeAxis:
    """How the labels of a time column map to numbers."""

    points: dict[Any, float]  # each label → its time, earliest first
    unit: str | None = None
    origin: str | None = None
    offset: float = 0.0  # the first date, in days since 1970

    @classmethod
    def from_column(cls, column: pd.Series, time_map: Mapping[Any, float] | None = None) -> "TimeAxis":
        """Read a column's labels, through ``time_map`` if there is one."""
        labels = list(_factorize(column)[1])
        if len(labels) > MAX_TIME_POINTS or (len(labels) > 10 and len(labels) > len(column) / 3):
            raise ValueError(
                f"obs[{column.name!r}] has {len(labels):,} distinct values for {len(column):,} cells, which looks like "
                f"a continuous pseudotime. Give collection times (at most {MAX_TIME_POINTS}), or bin it with `pd.qcut`."
            )
        if time_map is not None:
            return cls._sorted(labels, _mapped(labels, time_map, column.name))
        read = [_read(label) for label in labels]
        readings = [r for r in read if r]
        if not readings and isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
            return cls._sorted(labels, column.cat.categories.get_indexer(labels))
        unread = [plain(label) for label, r in zip(labels, read, strict=True) if r is None]
        if why := f"{unread[:8]} cannot be read as times" if unread else _conflict(readings):
            template = ", ".join(f"{plain(label)!r}: ..." for label in labels)
            raise ValueError(
                f"The labels of obs[{column.name!r}] are ambiguous: {why}. Give each one's time, in one unit: "
                f"time_map={{{template}}}."
            )
        units = {r.unit for r in readings if r.value and r.unit}
        unit = min(units, key=lambda u: DAYS_IN.get(u, 0), default=None)
        origin = next((r.origin for r in readings if r.origin), None)
        offset = min(r.value for r in readings) if origin == "date" else 0.0
        axis = cls({}, unit, origin, offset)
        # float32 holds 19.542 as 19.54199982: keep the digits that it can vouch for.
        digits = 7 if getattr(column.dtype, "categories", column).dtype == np.float32 else 12
        return cls._sorted(labels, [float(f"{axis._convert(r):.{digits}g}") for r in readings], unit, origin, offset)

    @classmethod
    def _sorted(cls, labels: list, times: Any, *rest: Any) -> "TimeAxis":
        return cls({plain(labels[i]): float(times[i]) for i in np.argsort(times, kind="stable")}, *rest)

    def _convert(self, reading: _Reading) -> float:
        if reading.unit in DAYS_IN and self.unit in DAYS_IN and reading.unit != self.unit:
            return reading.value * DAYS_IN[reading.unit] / DAYS_IN[self.unit]
        return reading.value - self.offset if reading.origin == "date" else reading.value

    def resolve(self, time: Any) -> float:
        """Return a number, a known label, or a new label in a compatible unit as a time on this axis."""
        is_number = isinstance(time, Real) and not isinstance(time, np.timedelta64)
        if not is_number:
            for label, known in self.points.items():
                if label == plain(time) or _tidy(label) == _tidy(time):
                    return known
        reading = _read(time)
        if reading is None or not self._accepts(reading):
            raise ValueError(f"{time!r} is not a time on this axis. Give a number or a label. {self.describe()}")
        value = self._convert(reading)
        times = np.array(list(self.points.values()))
        nearest = float(times[np.abs(times - value).argmin()])
        return nearest if abs(nearest - value) <= 1e-6 * np.ptp(times) else value

    def _accepts(self, reading: _Reading) -> bool:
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
    blank = [
        i for i, label in enumerate(labels) if isinstance(label, str) and _tidy(label) in ("", "nan", "na", "none")
    ]
    missing = column.index[(codes < 0) | np.isin(codes, blank)]
    if len(missing):
        raise ValueError(
            f"obs[{column.name!r}] is missing for {len(missing):,} cells, such as {list(missing[:3])}. "
            "Fill in their times or drop them."
        )
    return codes, labels


def _mapped(labels: list, time_map: Mapping[Any, float], name: Any) -> list[float]:
    given = {_tidy(label): time for label, time in time_map.items()} | {plain(k): t for k, t in time_map.items()}
    times = [given.get(plain(label), given.get(_tidy(label))) for label in labels]
    lacking = [
        plain(k) for k, t in zip(labels, times, strict=True) if not (isinstance(t, Real) and np.isfinite(float(t)))
    ]
    if lacking:
        raise ValueError(f"`time_map` needs a number for every label of obs[{name!r}], and has none for {lacking}.")
    return [float(time) for time in times if time is not None]

"""Reading labels, above all times, as people type them."""

import datetime as dt
import re
import unicodedata
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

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


class Reading(NamedTuple):
    """What one time label says."""

    value: float
    unit: str | None = None
    origin: str | None = None  # a word, or "date" when the value is days since 1970
    separator: str | None = None  # what stood between a leading word and the number
    span: tuple[float, float] | None = None  # the ends, if the label is a range


def plain(label: Any) -> Any:
    """Return a label as a built-in type, which any version of pandas can unpickle."""
    if isinstance(label, pd.Timestamp | np.datetime64):
        return pd.Timestamp(label).to_pydatetime(warn=False)
    if isinstance(label, pd.Timedelta | np.timedelta64):
        return pd.Timedelta(label).to_pytimedelta()
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | int | float | dt.date | dt.timedelta) else str(label)


def plain_map(time_map: Any) -> dict | None:
    """Return a ``time_map`` in built-in types, to be saved."""
    return None if time_map is None else {plain(label): plain(time) for label, time in time_map.items()}


def tidy(label: Any) -> str:
    """Return a label as text, without differences of case, outer spaces or kinds of dash."""
    return re.sub("[‐-―−]", "-", unicodedata.normalize("NFKC", str(label))).strip().lower()


def _read_word(word: str) -> tuple[str | None, str | None] | None:
    """Return the unit and the origin that a word names, or None for an unknown word."""
    if word in ("", "t", "tp", "time", "timepoint"):
        return None, None
    for unit, pattern in _UNITS.items():
        if match := re.fullmatch(rf"(?:{pattern})(p[a-z])?", word):  # hpf, dpi: post fertilisation, infection
            return unit, match[1]
    return _ORIGINS[word][::-1] if word in _ORIGINS else None


def _read_text(text: str) -> Reading | None:
    if re.fullmatch(r"\d{4}-\d\d-\d\d([ t]\d\d:\d\d.*)?", text):
        moment = pd.to_datetime(text.upper(), errors="coerce")
        return None if pd.isna(moment) else read_time(moment)
    if re.fullmatch(r"(-?\d+ days?,? \+?)?\d+:\d\d:\d\d|(\d+\s*(days?|d|hours?|hr?|min)\s*){2,}", text):
        span = pd.to_timedelta(re.sub(r"d(?!ay)", "days", text), errors="coerce")
        return None if pd.isna(span) else read_time(span)
    if re.fullmatch(rf"[-+]?{_NUMBER}e[-+]?\d+", text):
        return Reading(float(text))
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
    return Reading(
        (low + high) / 2,
        unit=after[0] or before[0],
        origin=after[1] or before[1],
        separator=separator if match["before"] else None,
        span=(low, high) if match["high"] else None,
    )


def read_time(label: Any) -> Reading | None:
    """Return what a label says, or None if it is not a time."""
    if isinstance(label, dt.date | np.datetime64):
        return Reading(pd.Timestamp(label).timestamp() / 86400, "days", "date")
    if isinstance(label, dt.timedelta | np.timedelta64):
        return Reading(pd.Timedelta(label).total_seconds() / 86400, "days")
    if isinstance(label, pd.Interval):
        return read_time(label.mid)
    if isinstance(label, bool | np.bool_):
        return None
    if isinstance(label, Real):
        return Reading(float(label)) if np.isfinite(float(label)) else None
    return _read_text(tidy(label))


def conflict(readings: list[Reading]) -> str:
    """Return why labels that each read alone can't be put on one axis, or nothing if they can."""
    specific = [r for r in readings if r.value != 0 or r.origin]  # zero is zero in any unit
    units = {r.unit for r in specific}
    origins = {r.origin for r in specific}
    # A plain "2d" beside "6 hpi" is after the infection too. Beside a prenatal age, it may well be after birth.
    if len(origins - {None}) > 1 or (len(origins) > 1 and not origins & {"pi", "pt"}):
        return "they count from different starting points"
    if "seconds" in units and "minutes" not in units and len(units) > 1:
        return "'s' may be seconds or somites"
    spans = sorted({(r.unit or "", *r.span) for r in readings if r.span})
    if any(low == high for _, low, high in spans) or any(a[0] == b[0] and b[1] < a[2] for a, b in pairwise(spans)):
        return "they may be ranges of times, or times with a replicate's number"
    if len(units) > 1 and not units <= set(DAYS_IN):
        return "some have no unit, or one that can't be converted"
    hyphenated = {r.value for r in readings if r.separator == "-" and r.value}
    others = [r for r in readings if r.separator != "-"]
    # A hyphen is a separator if all labels have one, or if the others' separators vary too.
    careless = len({r.separator for r in others}) > 1 and not hyphenated & {r.value for r in others}
    if hyphenated and others and not careless:
        return "a hyphen may be a separator or a minus sign"
    return ""


def common_unit(readings: list[Reading]) -> str | None:
    """Return the smallest unit that the labels name, which is that of their axis."""
    units = {r.unit for r in readings if r.value and r.unit}
    return min(units, key=lambda unit: DAYS_IN.get(unit, 0), default=None)

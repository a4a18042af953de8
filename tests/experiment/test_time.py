import datetime as dt

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flatscvi.experiment import TimeAxis


def column(labels, **kwargs):
    return pd.Series(labels, name="day", **kwargs).repeat(5)


def times(labels, time_map=None, **kwargs):
    values = column(labels, **kwargs)
    return TimeAxis.from_column(values, time_map).times_of(values)[::5].tolist()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([10, 2, 0.5], [10, 2, 0.5]),
        (["10", " 2 ", "0.5", "1e2", "-3"], [10, 2, 0.5, 100, -3]),
        (["E14.5", "e 15", "E16_5", "E17,5"], [14.5, 15, 16.5, 17.5]),
        (["Day 00-03", "Day 06–09", "day 12 to 15"], [1.5, 7.5, 13.5]),
        (["Day 10", "Day 2", "D7", "day_3", "DAY-4", "5 days"], [10, 2, 7, 3, 4, 5]),
        (["day-1", "day-10"], [1, 10]),
        (["Day -2", "Day 0", "Day 2"], [-2, 0, 2]),
        (["-2d", "0d", "+3d"], [-2, 0, 3]),
        (["48 hpf", "24hpf", "5 dpf"], [48, 24, 120]),
        (["t0", "T1", "tp 2", "Time point 3"], [0, 1, 2, 3]),
        (["0", "6h", "2d", "30 min"], [0, 360, 2880, 30]),
        (["t0", "6h", "1d12h"], [0, 6, 36]),
        (["P0", "P7", "pnd 14"], [0, 7, 14]),
        (["2024-03-01", "2024-02-28"], [2, 0]),
        (pd.to_datetime(["2024-01-01 00:00", "2024-01-02 12:00"]), [0, 1.5]),
        ([dt.date(2024, 1, 8), dt.date(2024, 1, 1)], [7, 0]),
        (pd.to_timedelta([0, 12], unit="h"), [0, 0.5]),
        (pd.Categorical(["D10", "D2"], categories=["D2", "D10", "D99"], ordered=True), [10, 2]),
        (pd.Categorical(["Theiler stage 11", "Theiler stage 25"], ordered=True), [11, 25]),
        (["D0-1", "D1-2", "D2-4"], [0.5, 1.5, 3]),
        (["0", "6 hpi", "2d"], [0, 6, 48]),
        (["30s", "2 min", "1h"], [30, 120, 3600]),
        (pd.Categorical(["late", "early"], categories=["early", "mid", "late"], ordered=True), [2, 0]),
        (pd.cut([1, 3], [0, 2, 4]), [1, 3]),
        (np.float32([19.542, 0.1]), [19.542, 0.1]),
        ([0.1 + 0.2, 0.3, 1], [0.3, 0.3, 1]),
    ],
)
def test_labels_are_read(labels, expected):
    assert times(labels) == expected


@pytest.mark.parametrize(
    "labels",
    [
        ["E18.5", "P0"],
        pd.Categorical(["E18.5", "P0"], ordered=True),
        ["early", "late"],
        ["GW18", "GW34", "2mo"],
        ["8 pcw", "37 pcw", "4 mos"],
        ["14.5dpc", "18.5dpc", "1w"],
        ["6hpf", "18s", "24hpf"],
        ["6h", "18s"],
        ["D0-1", "D0-2", "D1-1", "D1-2"],
        ["D0-1", "D0-2"],
        pd.Categorical(["D10", "D2"], categories=["D10", "D2"], ordered=True),
        pd.Categorical(["8-cell", "morula"], ordered=True),
        ["control", "6h"],
        ["3", "day 5"],
        ["5m", "2h"],
        ["D-2", "D0", "D2"],
        ["D7_1", "D7_2"],
        ["01/02/2024", "03/02/2024"],
        ["1,000", "2,000"],
        ["24 hpf", "2 dpi"],
        [0, np.inf],
        [True, False],
    ],
)
def test_ambiguous_labels_ask_for_a_map(labels):
    with pytest.raises(ValueError, match=r"time_map=\{"):
        times(labels)


def test_a_map_must_be_complete():
    assert times(["E18.5", "P0"], {"E18.5": 18.5, "p0": 19.5}) == [18.5, 19.5]
    with pytest.raises(ValueError, match="none for.*P0"):
        times(["E18.5", "P0"], {"E18.5": 18.5, "P0": ...})


@pytest.mark.parametrize("missing", [None, np.nan, "", "nan"])
def test_missing_times_are_counted(missing):
    with pytest.raises(ValueError, match="missing for 5 cells"):
        times(["1", missing])


def test_pseudotime_is_named():
    with pytest.raises(ValueError, match="pseudotime"):
        TimeAxis.from_column(pd.Series(np.linspace(0, 1, 300)))


def test_times_can_be_asked_for_by_label():
    axis = TimeAxis.from_column(column(["6h", "2d"]))
    assert [axis.resolve(t) for t in ("2D", "1 day", 7, "7", pd.Timedelta(hours=9))] == [48, 24, 7, 7, 9]
    assert TimeAxis.from_column(column(["2024-01-01", "2024-01-09"])).resolve("2024-01-05") == 4
    for labels, asked in ([["E12", "E14"], "P0"], [[1, 2], "36h"], [[1, 2], np.nan]):
        with pytest.raises(ValueError, match="not a time on this axis"):
            TimeAxis.from_column(column(labels)).resolve(asked)


@given(
    st.lists(st.integers(0, 4000).map(lambda n: n / 4), min_size=2, max_size=8, unique=True),
    st.sampled_from(["day{s}{t}", "d{s}{t}", "e{s}{t}", "t{s}{t}", "{t}{s}h", "{t}{s}hpf", "week{s}{t}", "{t}"]),
    st.sampled_from(["", " ", "  ", "_", "-", "\N{NO-BREAK SPACE}"]),
    st.sampled_from([str.upper, str.lower, str.title]),
)
def test_any_style_gives_back_the_numbers(values, style, separator, case):
    assert times([case(style.format(t=f"{t:g}", s=separator)) for t in values]) == values


@given(st.lists(st.text("0123456789dhEP-_., :t", max_size=8), min_size=1, max_size=4))
def test_any_text_is_read_or_refused(labels):
    try:
        assert np.isfinite(times(labels)).all()
    except ValueError as error:
        assert "obs['day']" in str(error)

"""A forecast's dates, against calendars that pandas generates."""

import pandas as pd
import pytest

from tfmgpu.data.series import calendar

HOURS = pd.date_range("2024-02-20", periods=900, freq="h")
HALF_HOURS = HOURS + pd.Timedelta(minutes=30)
CALENDARS = {
    **{
        freq: pd.date_range("2019-01-01", periods=120, freq=freq)
        for freq in "s 15min h 6h D B W-FRI 2W 4W SMS SME MS ME BMS BME QS QE YS YE".split()  # noqa: SIM905
    },
    "the 15th": pd.date_range("2019-01-01", periods=120, freq="MS") + pd.Timedelta(days=14),
    "Sunday to Thursday": pd.bdate_range(
        "2024-01-01", periods=60, freq="C", weekmask="Sun Mon Tue Wed Thu"
    ),
    "midnights into summer time": pd.bdate_range(end="2024-03-20", periods=60, tz="US/Eastern"),
    "hours into summer time": pd.date_range(
        end="2024-03-31 12:00", periods=200, freq="h", tz="Europe/Rome"
    ),
    "trading hours": HALF_HOURS[HOURS.hour.isin(range(9, 16)) & (HOURS.day_of_week < 5)],
    "a lunch break": HOURS[HOURS.hour.isin([9, 10, 11, 13, 14]) & (HOURS.day_of_week < 5)],
    "all day on weekdays": HOURS[HOURS.day_of_week < 5][:-60],
}


@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_is_continued(name):
    dates = CALENDARS[name]
    assert list(calendar.following(dates[:-30], 30)) == list(dates[-30:])
    assert calendar.skipped(dates).empty


@pytest.mark.parametrize("name", ["h", "15min", "D", "W-FRI", "B", "trading hours", "ME"])
def test_absent_rows_change_no_calendar_and_are_gaps_only_round_the_clock(name):
    dates, absent = CALENDARS[name], [11, 40, 41, 77]
    past = dates[:-10].delete(absent)
    assert list(calendar.following(past, 10)) == list(dates[-10:])
    closes = name in ("B", "trading hours", "ME")
    assert list(calendar.skipped(past)) == ([] if closes else list(dates[absent]))


def test_irregular_dates_go_on_at_their_median_step_and_rows_by_their_number():
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta([0, 50, 111, 171, 241, 296], "s")
    assert list(calendar.following(dates, 2) - dates[-1]) == list(pd.to_timedelta([60, 120], "s"))
    assert list(calendar.following(pd.RangeIndex(5, 10), 2)) == [10, 11]

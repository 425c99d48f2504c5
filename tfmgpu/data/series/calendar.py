"""The calendar that a series keeps, as far as its dates tell: what they skip, and what follows."""

import pandas as pd

_DAY = pd.Timedelta(days=1)
_RECENT_DAYS = 6  # Trading hours move, as with summer time, so only the latest ones count.
_OPEN = 0.25  # A weekday or an hour that is present less often than this is closed.


def skipped(dates: pd.Index) -> pd.Index:
    """Return the dates that a series lacks although it runs round the clock, all week.

    One that closes at night or at weekends has holidays too, which are no gaps.
    """
    if not isinstance(dates, pd.DatetimeIndex) or len(dates) < 3:
        return dates[:0]
    step = _usual_step(dates)
    slots = (dates[-1] - dates[0]) / step + 1
    if step > 7 * _DAY or not len(dates) < slots <= 2 * len(dates):
        return dates[:0]
    grid = pd.date_range(dates[0], dates[-1], freq=_offset(step), unit=dates.unit)
    present = pd.Series(grid.isin(dates))
    rarest = min(present.groupby(part).mean().min() for part in (grid.day_of_week, grid.hour))
    return grid[~present] if present.sum() == len(dates) and rarest >= _OPEN else dates[:0]


def outage(dates: pd.Index) -> tuple[pd.Timestamp, pd.Timestamp] | None:
    """Return the dates around the longest pause, if it is too long for a holiday."""
    if not isinstance(dates, pd.DatetimeIndex) or len(dates) < 3:
        return None
    at = int((dates[1:] - dates[:-1]).argmax())
    is_long = dates[at + 1] - dates[at] > max(10 * _usual_step(dates), 5 * _DAY)
    return (dates[at], dates[at + 1]) if is_long else None


def following(dates: pd.Index, count: int) -> pd.Index:
    """Return the `count` dates after the last of `dates`; without dates, the next row numbers."""
    if not isinstance(dates, pd.DatetimeIndex):
        return pd.RangeIndex(dates[-1] + 1, dates[-1] + 1 + count, name="row")
    clock = dates.tz_localize(None).unique()  # Days and months go by the clock on the wall.
    step = _usual_step(clock) if len(clock) > 1 else _DAY
    times = _opening_times(clock, step) if step < _DAY else [clock[-1] - clock[-1].normalize()]
    if step > _DAY:
        offset = _long_offset(clock, step)
        future = pd.DatetimeIndex([clock[-1] + offset * n for n in range(1, count + 1)])
    elif times:
        future = _in_opening_times(clock, times, count)
    else:
        return pd.date_range(dates[-1] + step, periods=count, freq=step, name="date")
    return future.tz_localize(dates.tz, [True] * count, "shift_forward").rename("date")


def _usual_step(dates: pd.DatetimeIndex) -> pd.Timedelta:
    steps = pd.Series(dates[1:] - dates[:-1])
    commonest = steps.mode().iloc[0]
    return commonest if (steps == commonest).mean() > 0.3 else steps.quantile(0.5, "lower")


def _offset(step: pd.Timedelta) -> pd.DateOffset | pd.Timedelta:
    return step if step % _DAY else pd.offsets.Day(step.days)


def _long_offset(dates: pd.DatetimeIndex, step: pd.Timedelta) -> pd.DateOffset:
    """Return the rule, from days to years, that best predicts each date from the one before."""
    offsets, rules = pd.offsets, [_offset(step)]
    if months := round(step / _DAY / 30.44) if step >= 28 * _DAY else 0:
        monthly = offsets.MonthEnd, offsets.BusinessMonthEnd, offsets.BusinessMonthBegin
        rules = [monthly[0](months), pd.DateOffset(months=months), *rules]
        rules += [rule(months) for rule in monthly[1:]]
    elif step >= 13 * _DAY:
        rules += [offsets.SemiMonthBegin(), offsets.SemiMonthEnd()]
    recent = dates[-60:]
    return max(rules, key=lambda rule: (recent[:-1] + rule == recent[1:]).sum())


def _opening_times(dates: pd.DatetimeIndex, step: pd.Timedelta) -> list[pd.Timedelta]:
    """Return the times of day that have rows, or none if the series never closes."""
    if len(skipped(dates)):
        return []
    days = dates.normalize().unique()
    pauses = (dates[1:] - dates[:-1] > step).sum()
    if not pauses or (pauses < (len(days) - 1) / 2 and _open_weekdays(dates).all()):
        return []
    days = days[-_RECENT_DAYS:]
    recent = dates[dates >= days[0]]
    counts = (recent - recent.normalize()).value_counts()
    usual = counts[counts >= len(days) / 2]
    is_regular = len(days) > 1 and usual.sum() > 0.8 * len(recent)
    return sorted(usual.index) if is_regular else []


def _open_weekdays(dates: pd.DatetimeIndex) -> pd.Series:
    days = dates.normalize().unique()[-100:]
    grid = pd.date_range(days[0], days[-1], unit=days.unit)
    shares = pd.Series(grid.isin(days)).groupby(grid.day_of_week).mean()
    return (shares >= _OPEN * shares.max()).reindex(range(7), fill_value=True)


def _in_opening_times(
    dates: pd.DatetimeIndex, times: list[pd.Timedelta], count: int
) -> pd.DatetimeIndex:
    is_open, day = _open_weekdays(dates), dates[-1].normalize()
    future: list[pd.Timestamp] = []
    while len(future) < count:
        if is_open[day.weekday()]:
            future += [day + time for time in times if day + time > dates[-1]]
        day += _DAY
    return pd.DatetimeIndex(future[:count])

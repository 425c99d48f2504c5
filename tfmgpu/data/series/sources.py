"""Files and frames, brought to one form: oldest first, with float or text columns."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tfmgpu.data.series import calendar
from tfmgpu.data.series.reader import read_series
from tfmgpu.data.series.table.spelling import is_called
from tfmgpu.errors import Error
from tfmgpu.log import log


class Series(NamedTuple):
    """One series, and what messages call it."""

    name: str
    frame: pd.DataFrame


def as_list(sources: Any) -> list[Any]:
    """Return one source, or several, as a list."""
    if sources is None:
        return []
    return list(sources) if isinstance(sources, list | tuple) else [sources]


def load(sources: Any, reading: Mapping[str, Any]) -> list[Series]:
    """Return the series of paths or frames. `reading` has the keywords of `read_series`."""
    loaded = []
    for number, source in enumerate(as_list(sources), 1):
        if isinstance(source, str | os.PathLike):
            name = os.fsencode(source).decode(errors="backslashreplace")  # It need not be UTF-8.
            frame = read_series(source, **reading)
        elif isinstance(source, pd.DataFrame | pd.Series):
            name, frame = f"frame {number}", _from_frame(pd.DataFrame(source), reading)
        else:
            raise Error(f"A series must be a path or a pandas frame, got {source!r:.80}.")
        if frame.empty:
            raise Error(f"There are no values in {name}. Give a series with rows and columns.")
        loaded.append(Series(name, _with_gaps(name, frame.replace([np.inf, -np.inf], np.nan))))
    return loaded


def is_text(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column)


def to_json(series: Series, rows: int, horizon: int = 1) -> dict[str, Any]:
    """Return the last `rows` rows, the first of which has its gaps filled from earlier ones.

    So few rows may not show a week's pattern, so the dates that follow them are kept too.
    """
    frame = series.frame
    first = frame.iloc[: max(0, len(frame) - rows) + 1].ffill().tail(1)
    tail = pd.concat([first, frame.iloc[max(0, len(frame) - rows) + 1 :]])
    stored = {
        "name": series.name,
        "columns": tail.astype(object).where(tail.notna(), None).to_dict("list"),
    }
    if not isinstance(tail.index, pd.DatetimeIndex):
        return stored | {"first_row": int(tail.index[0])}
    zone = tail.index.tz and str(tail.index.tz)
    future, fits = calendar.continuation(frame.index, horizon)
    if fits:
        stored["following"] = [date.isoformat() for date in future]
    return stored | {"dates": [date.isoformat() for date in tail.index], "time_zone": zone}


def from_json(stored: Mapping[str, Any]) -> Series:
    """Undo `to_json`."""
    frame = pd.DataFrame(stored["columns"])
    if "dates" not in stored:
        frame.index += stored["first_row"]
    else:
        frame.index = dates_from_json(stored["dates"], stored["time_zone"])
    return Series(stored["name"], frame)


def dates_from_json(texts: list[str], zone: str | None) -> pd.DatetimeIndex:
    dates = pd.to_datetime(texts, format="ISO8601", utc=bool(zone))
    return dates.tz_convert(zone) if zone else dates


def _from_frame(frame: pd.DataFrame, reading: Mapping[str, Any]) -> pd.DataFrame:
    if isinstance(frame.columns, pd.MultiIndex):  # As from yfinance: the ticker under each name.
        names = frame.columns.get_level_values(0)
        frame.columns = names if names.is_unique else [" ".join(map(str, c)) for c in frame]
    frame = frame.rename(columns=str).infer_objects()
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise Error(f"The frame has several columns named {name!r}. Rename them.")
    if isinstance(frame.index, pd.PeriodIndex):
        frame = frame.to_timestamp()
    if not isinstance(frame.index, pd.DatetimeIndex):
        frame = _with_dates(frame, reading)
    if frame.index.hasnans:
        raise Error("Some rows of the frame have no date. Give them one, or drop them.")
    if frame.index.has_duplicates:
        raise Error(
            f"The frame has several rows for {frame.index[frame.index.duplicated()][0]}. "
            "Keep one row for each date, and give each series a frame of its own."
        )
    frame = frame.astype({name: "str" if is_text(frame[name]) else float for name in frame})
    words = [str(value) for value in as_list(reading.get("missing_value"))]
    numbers = pd.to_numeric(pd.Series(words), errors="coerce").dropna()
    return frame.mask(frame.isin([*words, *numbers])).sort_index()


def _with_dates(frame: pd.DataFrame, reading: Mapping[str, Any]) -> pd.DataFrame:
    """Find the dates of a frame that does not have them as its index, if it has any."""
    frame = frame.reset_index(drop=pd.api.types.is_numeric_dtype(frame.index))
    dated = [name for name in frame if pd.api.types.is_datetime64_any_dtype(frame[name])]
    if dated and reading.get("date_column") in (None, *dated):
        return frame.set_index(reading.get("date_column") or dated[0])
    hints = (is_text(frame[name]) or is_called(name, "date") for name in frame)
    if frame.empty or not (reading.get("date_column") or any(hints)):
        return frame
    with tempfile.TemporaryDirectory() as folder:  # Text is read just as a file's would be.
        path = Path(folder, "frame.csv")
        frame.to_csv(path, index=False, decimal=reading.get("decimal") or ".")
        kept = ("date_format", "date_column", "decimal", "missing_value")
        return read_series(path, **{name: reading[name] for name in kept if name in reading})


def _with_gaps(name: str, frame: pd.DataFrame) -> pd.DataFrame:
    absent = calendar.skipped(frame.index)
    if absent.empty:
        if outage := calendar.outage(frame.index):
            log.warning(
                f"{name} has no rows between {outage[0]} and {outage[1]}, yet those two count as "
                "consecutive. To keep windows from crossing, give each part as a file of its own."
            )
        return frame
    log.info(f"{name} skips {len(absent):,} dates, from {absent[0]} on. They count as gaps.")
    return frame.reindex(frame.index.union(absent))

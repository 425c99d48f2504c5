"""Finds the columns that say when each row is from, and joins them into one."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfmgpu.data.series.table import dates, spelling
from tfmgpu.data.series.table.cells import Column, option
from tfmgpu.data.series.table.days import in_order
from tfmgpu.data.series.table.spelling import Kind, is_called
from tfmgpu.errors import Error, unknown_name
from tfmgpu.log import log

_PARTS = ("year", "month", "day", "hour", "minute", "second")
_PERIODS = ("time", "period", "year", "quarter", "month", "week", "day")


@dataclass
class Timeline:
    column: Column  # The whole date of each row.
    made_of: list[Column]
    date_format: str | None


def find_timeline(
    columns: list[Column], date_column: str | None, date_format: str | None
) -> Timeline | None:
    """Return the dates of a table, or None if it has none."""
    if date_column is None:
        parts = _found(columns, date_format)
    else:
        parts = _named(columns, str(date_column))
    if not parts:
        return None
    taken = {column.name for column in parts.values()}
    others = [column for column in columns if column.name not in taken]
    if "year" in parts:
        column = _day_from_parts(parts)
        date_format = "ymd"
    else:
        column = parts["date"]
    if not parts.keys() & {"time", "hour"}:
        parts |= _time_columns(column, others, is_split="day" in parts)
    if parts.keys() & {"time", "hour"}:
        if dates.is_pattern(date_format) and not {"%H", "%I"} & _directives(date_format):
            days = dates.read_dates(column.take(np.flatnonzero(column.filled)), date_format)
            spelt = np.full(len(column.lines), "", object)
            spelt[column.filled] = days.strftime("%Y-%m-%d")
            column, date_format = column.rewritten(pa.array(spelt, pa.string())), None
        column = _with_time(column, parts)
    return Timeline(column, list(parts.values()), date_format)


def _directives(pattern: str | None) -> set[str]:
    return {f"%{part[:1]}" for part in (pattern or "").split("%")[1:]}


def _named(columns: list[Column], given: str) -> dict[str, Column]:
    by_name = {column.name.casefold(): column for column in columns}
    by_name |= {column.name: column for column in columns}

    def named(name: str) -> Column | None:
        return by_name.get(name.strip()) or by_name.get(name.strip().casefold())

    if given.lower() == "none" and not named(given):
        return {}
    chosen = []
    for name in [given] if named(given) else given.split(","):
        if (column := named(name)) is None:
            raise unknown_name("--date_column", name, [column.name for column in columns])
        chosen.append(column)
    if len(chosen) == 1:
        parts = _parts(columns)
        is_year = "year" in parts and parts["year"] is chosen[0]
        return parts if is_year else {"date": chosen[0]}
    if len(chosen) > len(_PARTS):
        raise Error(f"--date_column names at most these, in this order: {', '.join(_PARTS)}.")
    roles = _PARTS if _within(chosen[0], 0, 2999) else ("date", "time")
    if len(chosen) > len(roles):
        roles = ("date", *_PARTS[3:])
    return dict(zip(roles, chosen, strict=False))


def _found(columns: list[Column], date_format: str | None) -> dict[str, Column]:
    rows = max(column.filled.sum() for column in columns)
    full = [column for column in columns if 2 * column.filled.sum() >= rows]
    called_date = [column for column in full if _is_date_name(column.name)]
    if date_format and dates.is_pattern(date_format):
        for column in sorted(full, key=lambda column: not _is_date_name(column.name)):
            head = column.take(np.flatnonzero(column.filled)[:20])
            if dates.by_pattern(head, date_format).notna().mean() >= 0.5:
                return {"date": column}
    spelt = [column for column in full if column.mostly(Kind.DATE) and not _is_clock(column)]
    counted = [column for column in called_date if _counts_dates(column, date_format)]
    parts = _parts(full)
    if spelt:
        # The column that dates the rows changes with them, unlike a date of export or of expiry.
        best = max(spelt, key=lambda column: (is_called(column.name, "date"), _distinct(column)))
        rivals = counted[:1] or list(parts.values())
        if not rivals or is_called(best.name, "date") or _distinct(best) >= _distinct(*rivals):
            _check_rivals(best, spelt)
            return {"date": best}
    if counted:
        return {"date": counted[0]}
    if len(parts) > 1:
        return parts
    for column in full if len(full) > 1 else ():
        if _are_dates_by_their_look(column, is_first=column is columns[0]):
            return {"date": column}
    if parts:
        return parts
    for column in columns:  # Rather an error than rows that may be newest first.
        if _fails_as_dates(column) or (date_format and is_called(column.name, "date")):
            return {"date": column}
    _mention_falling_time(full)
    return {}


def _is_date_name(name: str) -> bool:
    words = {"date", "datetime", "timestamp", "datum", "fecha", "unix", "epoch"}
    return is_called(name, "date") or bool(words & set(spelling.words(name)))


def _distinct(*columns: Column) -> int:
    return len(_joined([column.cells.text for column in columns], " ").unique())


def _joined(texts: list[pa.Array], mark: str) -> pa.Array:
    return pc.binary_join_element_wise(*texts, mark)


def _all_match(column: Column, pattern: str) -> bool:
    texts = dates.whole(column).filter(column.filled)
    return bool(pc.all(pc.match_substring_regex(texts, f"^({pattern})$")).as_py())


def _within(column: Column, low: int, high: int, share: float = 0.9) -> bool:
    """Whether a column is one of whole numbers, and most of them are in a range."""
    texts = dates.whole(column).filter(column.filled)
    numbers = texts.filter(pc.match_substring_regex(texts, r"^\d{1,9}$")).cast(pa.int64())
    values = numbers.to_numpy()
    return bool(((values >= low) & (values <= high)).sum() > share * len(texts))


def _is_clock(column: Column) -> bool:
    """18.00.00 has the shape of a date, so the name or a month of 00 has to tell."""
    if not column.mostly(Kind.DATE, Kind.CLOCK) or column.mostly(Kind.CLOCK):
        return column.mostly(Kind.CLOCK)
    if not _all_match(column, r"[0-2]?\d\.[0-5]\d\.[0-5]\d"):
        return False
    return not _all_match(column, r"\d?\d\.(0[1-9]|1[0-2])\.\d\d") and not _is_date_name(
        column.name
    )


def _counts_dates(column: Column, date_format: str | None) -> bool:
    """Whether a column of numbers that is called a date can be one."""
    if not column.mostly(Kind.NUMBER):
        return False
    if is_called(column.name, "date") and spelling.words(column.name) in (["data"], ["dt"], ["ds"]):
        return _is_sorted(column) and _all_match(column, r"\d{8}|\d{10}") and _is_stamp(column)
    if date_format and _all_match(column, r"\d{6}"):
        return True
    is_date = bool({"date", "datetime", "datum", "fecha"} & set(spelling.words(column.name)))
    if is_date:
        return (
            dates.spells_dates(column) or bool(dates.unix_unit(column)) or dates.are_serials(column)
        )
    return _is_stamp(column)


def _is_stamp(column: Column) -> bool:
    """Whether numbers are too long to be a count from 0: 20200131, or Unix time."""
    long = dates.spells_dates(column) and not _within(column, 0, 9999)
    return long or bool(dates.unix_unit(column, from_1970=False))


def _is_sorted(column: Column) -> bool:
    texts = column.cells.plain.filter(column.filled)
    return _distinct(column) > 1 and in_order(pc.rank(texts, tiebreaker="dense").to_numpy())


def _are_dates_by_their_look(column: Column, is_first: bool) -> bool:
    """Whether numbers are dates, though their name says only that they may be."""
    if not column.mostly(Kind.NUMBER):
        return False
    if is_called(column.name, *_PERIODS) or "time" in spelling.words(column.name):
        years = is_called(column.name, "time", "period") and _within(column, 1800, 2100)
        if _is_stamp(column) or (years and _is_sorted(column)):
            return True
    if not _all_match(column, r"\d+") or not _is_sorted(column):
        return False
    if _all_match(column, r"(19|20)\d\d[01]\d[0-3]\d") and dates.spells_dates(column):
        return True
    if is_first and _all_match(column, r"(18|19|20)\d\d"):
        steps = np.diff(dates.whole(column).filter(column.filled).cast(pa.int64()).to_numpy())
        return len(steps) > 1 and bool((np.abs(steps) == 1).all())
    return is_first and not column.named and _is_stamp(column)


def _fails_as_dates(column: Column) -> bool:
    """Whether a column was surely meant as dates, though they are few or cannot be read."""
    is_date = spelling.words(column.name) in (["date"], ["datum"], ["fecha"])
    if is_date and (column.mostly(Kind.DATE) or _all_match(column, r"\d{6,8}")):
        return True
    is_period = is_called(column.name, "date", *_PERIODS)
    return is_period and column.mostly(Kind.TEXT) and _all_match(column, r".*\d.*\d.*")


def _check_rivals(best: Column, spelt: list[Column]) -> None:
    for column in spelt:
        same_name = (
            column.name.rstrip(".0123456789") == best.name.rstrip(".0123456789")
            and "." in column.name + best.name
        )
        if same_name and not column.cells.text.equals(best.cells.text):
            raise Error(
                f"{best.source} has tables side by side, whose dates {best.name!r} and "
                f"{column.name!r} differ. Put each in a file of its own."
            )
    if len(spelt) > 1:
        log.warning(
            f"{best.source} has several columns of dates, and {best.name!r} is used. To use "
            "another, give --date_column."
        )


def _mention_falling_time(columns: list[Column]) -> None:
    for column in columns:
        if is_called(column.name, "date", *_PERIODS) and _all_match(column, r"\d+(\.\d+)?"):
            values = dates.whole(column).filter(column.filled).cast(pa.float64()).to_numpy()
            if len(columns) > 1 and len(values) > 2 and (np.diff(values) < 0).all():
                log.warning(
                    f"{column.source} has no dates, so its first row is taken as the oldest, though "
                    f"{column.name!r} falls. If it is the newest, sort the rows the other way."
                )


def _parts(columns: list[Column]) -> dict[str, Column]:
    """The columns of a date that is split into year, month and so on."""
    parts: dict[str, Column] = {}

    def take(role: str, highest: int) -> bool:
        for column in columns:
            free = all(column is not part for part in parts.values())
            if free and is_called(column.name, role):
                fits = column.mostly(Kind.TEXT) and role in ("month", "quarter")
                # A slip or two among them should be an error, and not hide the column.
                if fits or _within(column, 0, highest, share=0.5):
                    parts[role] = column
                    return True
        return False

    if not take("year", 2999):
        return {}
    if take("month", 12):
        take("day", 31)
    elif not (take("day of year", 366) or take("week", 53) or take("quarter", 4)):
        if take("day", 366) and _within(parts["day"], 0, 31):  # Of a month that was not found.
            del parts["day"]
    if "month" in parts and "day" not in parts and (take("day of year", 366) or take("week", 53)):
        del parts["month"]
    short_years = "day" in parts and "month" in parts and _all_match(parts["year"], r"\d\d")
    return parts if short_years or _within(parts["year"], 1000, 2499) else {}


def _day_from_parts(parts: dict[str, Column]) -> Column:
    texts = {role: dates.whole(column) for role, column in parts.items()}
    if "month" in parts:
        pieces = [texts[role] for role in ("year", "month", "day") if role in texts]
    elif "quarter" in parts or "week" in parts:
        role = "quarter" if "quarter" in parts else "week"
        pieces = [
            texts["year"],
            pc.replace_substring_regex(texts[role], r"^\D*(.)", rf"{role[0]}\1"),
        ]
    elif role := next((role for role in ("day of year", "day") if role in parts), ""):
        pieces = [texts["year"], pc.utf8_lpad(texts[role], 3, "0")]
    else:
        return parts["year"].rewritten(texts["year"])
    whole = pc.if_else(parts["year"].filled, _joined(pieces, "-"), "")
    return replace(parts["year"].rewritten(whole), name="date")


def _time_columns(days: Column, others: list[Column], is_split: bool) -> dict[str, Column]:
    """The columns that hold the time of day, if the dates do not."""
    if pc.any(pc.match_substring_regex(_without_midnight(days), r"\d:\d\d|\d{9}")).as_py():
        return {}
    repeat = _distinct(days) < days.filled.sum()
    others = [column for column in others if 2 * column.filled.sum() > days.filled.sum()]
    for column in sorted(others, key=lambda column: not is_called(column.name, "time", "hour")):
        called = is_called(column.name, "time", "hour")
        if _is_clock(column) and (repeat or not column.named or (called and _is_time(column))):
            halves = [other for other in others if _all_match(other, r"(?i:[ap]\.?m\.?)")]
            return {"time": column} | ({"half": halves[0]} if halves else {})
        if repeat and called and _is_time_in_digits(column):
            return {"time": column}
        if (repeat or is_split) and called and _within(column, 0, 24):
            found = {"hour": column}
            for role in ("minute", "second"):
                named = [other for other in others if is_called(other.name, role)]
                if not named or not _within(named[0], 0, 59):
                    break
                if _distinct(days, *found.values()) < days.filled.sum() or _distinct(named[0]) == 1:
                    found[role] = named[0]
            return found
    return {}


def _is_time_in_digits(column: Column) -> bool:
    """Whether numbers are times such as 930 or 9.30, and not a count or hours with decimals."""
    if _all_match(column, r"\d\d?(\.\d\d)?"):
        return bool(pc.any(pc.ends_with(column.cells.plain, ".30")).as_py())
    return _within(column, 0, 235959)


def _is_time(column: Column) -> bool:
    """Whether clock readings are times of day, and not durations such as 41:07."""
    return _all_match(column, r"([01]?\d|2[0-4])(\D.*)?")


def _without_midnight(days: Column) -> pa.Array:
    midnight = r"(?i)[ t](0?0:00(:00(\.0+)?)?|12:00(:00)? ?am)$"
    return pc.replace_substring_regex(dates.whole(days), midnight, "")


def _with_time(days: Column, parts: dict[str, Column]) -> Column:
    if days.mostly(Kind.NUMBER) and dates.are_serials(days) and days.filled.all():
        days = days.rewritten(pa.array(dates.read_dates(days, None).strftime("%Y-%m-%d").tolist()))
    column = parts.get("time") or parts["hour"]
    if (untimed := days.filled & ~column.filled).any():
        raise Error(
            f"{column.has(untimed.argmax())}, where a time of day should be. Mend or delete the "
            f"line, or take the rows in the file's order with {option('date_column', 'none')}."
        )
    if "hour" in parts or _all_match(column, r"\d\d?"):
        fields = [parts.get(role) for role in ("minute", "second")]
        padded = [pc.utf8_lpad(dates.whole(field), 2, "0") if field else "00" for field in fields]
        times = _joined([dates.whole(column), *padded], ":")
    elif _all_match(column, r"\d{1,6}"):  # 930 or 93000.
        digits = pc.utf8_lpad(dates.whole(column), 4 if _within(column, 0, 2400) else 6, "0")
        times = pc.utf8_rtrim(pc.replace_substring_regex(digits, r"(\d\d)", r"\1:"), ":")
    else:
        times = _joined([parts[role].cells.text for role in ("time", "half") if role in parts], " ")
    return days.rewritten(
        pc.if_else(days.filled, _joined([_without_midnight(days), times], " "), "")
    )

"""Which columns a model predicts and reads."""

import difflib
import itertools
from collections.abc import Sequence

import pandas as pd

from tfmgpu.data.series.scaling import Column, Scaler, require_numbers
from tfmgpu.data.series.sources import Series, is_text
from tfmgpu.errors import Error
from tfmgpu.log import log

MAX_CATEGORIES = 32
_NAMES_TO_SHOW = 30
_FINEST_SHARE = 1e-4  # Of a common scale. Smaller changes are lost in float32.


def choose_columns(
    training: Sequence[Series],
    target: Sequence[str] | None,
    features: Sequence[str] | None,
    inherited: Scaler | None = None,
) -> Scaler:
    """Settle the columns and fit their scales, from the training rows alone.

    Args:
        training: The training part of each series.
        target: The user's names. None will do where only one column can be meant.
        features: The user's names. None takes every column that can be of use.
        inherited: In fine-tuning, gives the columns that are not named, and their scales.
    """
    target = target or (inherited.target_names if inherited else ())
    targets = _names("--target", target, training) or [_only_choice(training)]
    if features is None and inherited and inherited.target_names == targets:
        features = [column.name for column in inherited.features]
    if features is None:
        others = _useful(training, [name for name in training[0].frame if name not in targets])
    else:
        others = [name for name in _names("--features", features, training) if name not in targets]
    given = {column.name: column for column in inherited.columns} if inherited else {}
    values = {name: _pooled(name, training, name in targets) for name in targets + others}
    columns = [given.get(name) or _fit(name, column) for name, column in values.items()]
    for column, (name, frame) in itertools.product(columns[: len(targets)], training):
        if 0 < require_numbers(frame[column.name], name).std() < _FINEST_SHARE * column.scale:
            raise Error(
                f"{column.name!r} varies far less in {name} than over all the series, so one "
                "scale cannot serve both. Train on it separately, or give it in other units."
            )
    return Scaler(columns[: len(targets)], columns[len(targets) :])


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_TO_SHOW:,} more" if len(names) > _NAMES_TO_SHOW else ""
    return ", ".join(map(repr, names[:_NAMES_TO_SHOW])) + more


def _names(flag: str, given: Sequence[str], training: Sequence[Series]) -> list[str]:
    """Return the columns that the user means, who may have put commas between them."""
    columns, found = list(training[0].frame), []
    for entry in given:
        for name in [entry] if _matches(entry, columns) else filter(str.strip, entry.split(",")):
            for series in training:
                if len(_matches(name, list(series.frame))) != 1:
                    raise _no_column(flag, name, series)
            found += _matches(name, columns)
    return list(dict.fromkeys(found))


def _matches(name: str, columns: list[str]) -> list[str]:
    if name in columns:
        return [name]
    return [column for column in columns if column.strip().lower() == name.strip().lower()]


def _no_column(flag: str, name: str, series: Series) -> Error:
    columns = list(series.frame)
    nearest = difflib.get_close_matches(name, columns, 1)
    return Error(
        f"{flag} names {name!r}, but {series.name} has no such column of values. "
        + (f"Did you mean {nearest[0]!r}? " if nearest else "")
        + f"It has {listed(columns)}."
    )


def _only_choice(training: Sequence[Series]) -> str:
    frame = training[0].frame
    numeric = [name for name in frame if not is_text(frame[name])]
    if not numeric:
        raise Error(
            f"{training[0].name} has no column of numbers, only {listed(list(frame))}. "
            "Check --decimal and --missing_value."
        )
    choices = [name for name in numeric if not _counts_rows(frame[name])] or numeric
    if len(choices) > 1:
        raise Error(f"--target is missing. Name the columns to predict, from {listed(choices)}.")
    return _names("--target", choices, training)[0]


def _useful(training: Sequence[Series], names: list[str]) -> list[str]:
    flaws = {name: _flaw(name, training) for name in names}
    for flaw in dict.fromkeys(filter(None, flaws.values())):
        log.info(f"Leaving out {listed([n for n in names if flaws[n] == flaw])}: {flaw}.")
    return [name for name in names if not flaws[name]]


def _flaw(name: str, training: Sequence[Series]) -> str | None:
    if not all(name in series.frame for series in training):
        return "not in every series"
    columns = [series.frame[name] for series in training]
    values = pd.concat(columns, ignore_index=True)
    if values.isna().mean() > 0.5:
        return "mostly gaps"
    if all(column.nunique() < 2 for column in columns):
        return "the same in every training row"
    if not is_text(values):
        return "a row counter" if all(map(_counts_rows, columns)) else None
    if pd.to_numeric(values, errors="coerce").notna().mean() > 0.5:
        return "numbers mixed with text, which --missing_value could turn into gaps"
    few = values.nunique() <= min(MAX_CATEGORIES, values.count() / 2)
    return None if few else "text with too many values to be categories"


def _counts_rows(values: pd.Series) -> bool:
    steps = values.dropna().diff().dropna()
    one_way = (steps > 0).all() or (steps < 0).all()
    return bool(one_way and (steps.abs() == 1).mean() > 0.5 and (steps % 1 == 0).all())


def _pooled(name: str, training: Sequence[Series], is_target: bool) -> pd.Series:
    columns = []
    for series in training:
        if name not in series.frame:
            raise _no_column("--target" if is_target else "--features", name, series)
        column = series.frame[name]
        columns.append(require_numbers(column, series.name) if is_target else column)
    values = pd.concat(columns, ignore_index=True)
    if not values.count():
        raise Error(f"The column {name!r} has no value in the training rows. Choose another.")
    return values.astype("str") if is_text(values) else values


def _fit(name: str, values: pd.Series) -> Column:
    column = Column.fit(name, values)
    if column.width > MAX_CATEGORIES:
        raise Error(
            f"The column {name!r} is text with {column.width:,} different values, and at most "
            f"{MAX_CATEGORIES} can be categories. Leave it out of --features."
        )
    if column.categories:
        log.info(f"The text in {name!r} is read as the categories {listed(column.categories)}.")
    return column

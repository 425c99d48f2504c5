"""`read_series`: a table of dated numbers, from the file as it was saved."""

from typing import Any

import pandas as pd

from tfmgpu.files import PathLike


def read_series(
    path: PathLike,
    *,
    date_format: str | None = None,
    date_column: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    missing_value: Any = None,
) -> pd.DataFrame:
    """Read a plain CSV file whose dates, if it has any, are in ISO form."""
    frame = pd.read_csv(path, na_values=missing_value, decimal=decimal or ".", encoding=encoding)
    first = date_column or frame.columns[0]
    if not pd.api.types.is_numeric_dtype(frame[first]):
        frame.index = pd.DatetimeIndex(pd.to_datetime(frame.pop(first), format="ISO8601"))
    return frame.sort_index().astype(dict.fromkeys(frame.select_dtypes("number"), float))

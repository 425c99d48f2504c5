"""The cells of an xlsx workbook, spelt as text that can be read in only one way."""

import datetime
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from typing import Any

import openpyxl
import pyarrow as pa
from openpyxl.cell.read_only import EMPTY_CELL

from tfmgpu.data.series.table.cells import Grid, check_size
from tfmgpu.data.series.table.delimited import ROWS
from tfmgpu.errors import Error, unknown_name


def read_sheets(data: bytes, source: str, sheet: str | int | None) -> dict[str, Grid]:
    """Return the sheet that was asked for, or else all the visible ones."""
    try:
        with warnings.catch_warnings(action="ignore"), closing(_open(data, values=True)) as book:
            return {
                page.title: _grid(page, data, f"{source} (sheet {page.title!r})")
                for page in _chosen(book.worksheets, sheet)
            }
    except Error:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part makes its parser raise.
        raise Error(
            f"{source} is a damaged workbook ({error}). Save it again, as xlsx or CSV."
        ) from error


def _open(data: bytes, values: bool) -> Any:
    return openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values)


def _chosen(pages: list[Any], sheet: str | int | None) -> list[Any]:
    if sheet is None:
        return [page for page in pages if page.sheet_state == "visible"] or pages
    by_name = {page.title.strip().casefold(): page for page in pages}
    by_number = {str(number): page for number, page in enumerate(pages, 1)}
    if page := (by_number | by_name).get(str(sheet).strip().casefold()):
        return [page]
    raise unknown_name("sheet", sheet, [page.title for page in pages])


def _rows(page: Any) -> Iterator[tuple[Any, ...]]:
    page.reset_dimensions()  # Some programs declare too few rows, and the rest would be lost.
    return page.iter_rows()


def _grid(page: Any, data: bytes, source: str) -> Grid:
    texts: list[list[str]] = []
    plains, valueless, count = [], set(), 0
    for row in _rows(page):
        count += len(row)
        check_size(source, len(texts), 0, count)
        spelt = [_spelt(cell) for cell in row]
        while spelt and not spelt[-1][0]:
            spelt.pop()
        texts.append([text for text, _ in spelt])
        plains.append([plain for _, plain in spelt])
        valueless |= {
            (cell.row, cell.column)
            for cell in row
            if cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n"
        }
    if valueless:
        _refuse_formulas(data, page.title, valueless, source)
    return Grid.of(source, pa.array(texts, ROWS), None, pa.array(plains, ROWS))


def _refuse_formulas(data: bytes, title: str, valueless: set[Any], source: str) -> None:
    with closing(_open(data, values=False)) as book:
        for cell in (cell for row in _rows(book[title]) for cell in row):
            if cell.data_type == "f" and (cell.row, cell.column) in valueless:
                raise Error(
                    f"{source} has a formula in {cell.coordinate} that was never calculated. "
                    "Open the workbook in a spreadsheet program and save it."
                )


def _spelt(cell: Any) -> tuple[str, str]:
    """A cell's text as people would write it, and as it is parsed."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool):
        if "%" in re.sub(r'"[^"]*"|[\\_].', "", cell.number_format):
            value = float(Decimal(repr(value)) * 100)  # As it is shown, and as CSV would have it.
        text = repr(value).removesuffix(".0")
        # With an exponent, the point cannot be taken for a mark between thousands.
        return text, f"{text}e0" if "." in text and "e" not in text else text
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        value = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    text = "" if value is None else str(value)
    return text, text

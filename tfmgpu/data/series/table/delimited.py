"""Cuts text into rows and cells, at the separator that makes the most sense of it."""

import csv
import io
import re
from collections import Counter
from functools import lru_cache
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfmgpu.data.series.table import spelling
from tfmgpu.data.series.table.cells import Grid, check_size
from tfmgpu.data.series.table.spelling import Kind
from tfmgpu.errors import Error

ROWS = pa.list_(pa.string())
_MARKS = ("\t", ";", "|", ",")
_ALIGNED, _SPACES, _NONE = "  ", " ", "\0"
_SAMPLE_LINES = 60
_SAMPLE_CHARACTERS = 2000  # Of each line.
_BATCH_ROWS = 2**14


def read_grid(text: str, source: str, decimal: str | None) -> Grid:
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.rstrip("\n\x1a")
    check_size(source, text.count("\n") + 1, 0, 0)
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE):
        separator, text = declared[1], text[declared.end() - 1 :]
    else:
        separator = _find_separator(_lines(text), decimal)
    if separator in (_ALIGNED, _SPACES):
        text = _with_tabs(text, separator)
    mark = "\t" if separator in (_ALIGNED, _SPACES) else separator
    check_size(source, 0, 0, text.count(mark))
    # Without quotes every separator is a true one, and Arrow is ten times faster.
    rows = _unquoted(text, mark, source) if '"' in text else pc.split_pattern(_lines(text), mark)
    grid = Grid.of(source, rows, _SPACES if separator == _ALIGNED else separator)
    _check_quotes(grid, mark)
    return grid


def _lines(text: str) -> pa.Array:
    return pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()


def _with_tabs(text: str, separator: str) -> str:
    """Put one tab for each gap between the cells of a table that is laid out with spaces."""
    text = re.sub(r"(?m)^[ \t]*(#?)[ \t]*|[ \t]+$", r"\1", text)
    gap = r"[ \t]{2,}|\t" if separator == _ALIGNED else r"[ \t]+"
    if '"' not in text:
        return re.sub(gap, "\t", text)
    return re.sub(rf'("[^"\n]*")|{gap}', lambda found: found[1] or "\t", text)


def _unquoted(text: str, mark: str, source: str) -> pa.ListArray:
    reader = csv.reader(io.StringIO(f"{text}\n"), delimiter=mark, skipinitialspace=True)
    batches, rows, line = [pa.array([], ROWS)], [], 1
    try:
        for row in reader:
            rows.append(row or [""])
            start, line = line, reader.line_num + 1
            if len(rows) == _BATCH_ROWS:
                batches.append(pa.array(rows, ROWS))
                rows = []
    except csv.Error as error:
        raise _open_quote(source, line) from error
    last = rows[-1][-1] if rows else batches[-1][-1][-1].as_py()
    if last.endswith("\n") and not text.endswith('"'):
        raise _open_quote(source, start)
    return pa.concat_arrays([*batches, pa.array(rows, ROWS)])


def _check_quotes(grid: Grid, mark: str) -> None:
    """Refuse a cell that runs over whole rows of the table: it began with a stray quote."""
    for row in islice(np.flatnonzero(np.diff(grid.lines, append=0) > 1), 10_000):
        for cell in grid.row(row):
            for line in cell.split("\n")[1:]:
                if _share_of_values(line.split(mark)) > 0.5 and mark in line:
                    raise _open_quote(grid.source, grid.lines[row])


def _open_quote(source: str, line: int) -> Error:
    return Error(
        f'{source} opens a quote (") in line {line} that is not closed where the cell ends. '
        "The file is cut short, or the quote is a stray one: mend that line."
    )


def _find_separator(lines: pa.Array, decimal: str | None) -> str:
    lines = lines.filter(pc.not_equal(pc.utf8_trim(lines, ' \t,;|"'), ""))
    lines = pc.utf8_slice_codeunits(lines[: 10**5], 0, _SAMPLE_CHARACTERS)
    head = lines[:_SAMPLE_LINES].to_pylist()
    spread = lines[:: max(len(lines) // _SAMPLE_LINES, 1)].to_pylist()
    order = [*_MARKS, _ALIGNED, _SPACES, _NONE]
    scores = {separator: _score(separator, head, spread) for separator in order}
    if decimal == ",":
        scores[","] -= 0.01  # 1,5 is then one number, unless something else speaks against it.
    if any(scores[mark] > 0 for mark in _MARKS):  # Spaces are also found within cells.
        scores[_ALIGNED] *= 0.6
        scores[_SPACES] *= 0.6
    return max(order, key=scores.__getitem__)


def _score(separator: str, head: list[str], spread: list[str]) -> float:
    """How much of the text turns into numbers and dates, and whether the header agrees."""
    rows = [_split(line, separator) for line in spread]
    shares = [_share_of_values(row) for row in rows]
    widths = Counter(len(row) for row, share in zip(rows, shares, strict=True) if share)
    if not widths or (max(widths) == 1 and separator != _NONE):
        return 0
    width = widths.most_common(1)[0][0]
    if width == 1 and separator != _NONE and widths[1] > len(rows) / 2:
        return 0.001
    above = None
    for row in (_split(line, separator) for line in head):
        if _share_of_values(row):
            break
        above = row
    agrees = above is None or len(above) == width
    return float(np.mean(shares)) * (1 if agrees else 0.9)


def _split(line: str, separator: str) -> list[str]:
    if separator in (_ALIGNED, _SPACES):
        line, separator = _with_tabs(line, separator), "\t"
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _share_of_values(row: list[str]) -> float:
    cells = [cell.translate(spelling.PLAIN_CHARACTERS).strip() for cell in row]
    values = [cell for cell in cells if _is_value(re.sub(r"\d", "9", cell))]
    return sum(map(len, values)) / max(sum(map(len, cells)), 1)


@lru_cache(4096)
def _is_value(shape: str) -> bool:
    return spelling.kind(shape) in (Kind.NUMBER, Kind.DATE, Kind.CLOCK)

"""Cells of text in bulk: what each holds, and where in the file it is."""

import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfmgpu.data.series.table import spelling
from tfmgpu.data.series.table.spelling import Kind
from tfmgpu.errors import Error

MAX_BYTES = 2**29
MAX_ROWS = 10_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 50_000_000
_NINES = bytes.maketrans(b"012345678", b"999999999")


def check_bytes(source: str, size: int, limit: int | None = None) -> None:
    limit = limit or MAX_BYTES
    if size > limit:
        raise Error(
            f"{source} holds more than {limit >> 20} MiB once unpacked, the limit. Keep only the "
            "rows and columns that you need, in a CSV file."
        )


def check_size(source: str, rows: int, columns: int, cells: int) -> None:
    for count, limit, what in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (cells, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise Error(
                f"{source} has more than {limit:,} {what}, the limit. Keep only the rows and "
                "columns that you need."
            )


def option(name: str, value: object) -> str:
    """Name an option for users of the command and of Python alike."""
    shown = f'"{value}"' if set(str(value)) & set(" #<>()*?&;|$'") else value
    return f"--{name}={shown} (in Python, {name}={value!r})"


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


@dataclass(frozen=True)
class Cells:
    text: pa.Array  # As written.
    plain: pa.Array  # With ASCII digits, signs and spaces.
    shapes: list[str]
    shape_ids: np.ndarray
    kinds: np.ndarray

    @classmethod
    def of(cls, text: pa.Array, plain: pa.Array | None = None) -> "Cells":
        text = pc.utf8_trim_whitespace(text)
        plain = text if plain is None else pc.utf8_trim_whitespace(plain)
        foreign = pc.invert(pc.string_is_ascii(text))
        if pc.any(foreign).as_py():
            written = text.filter(foreign).to_pylist()
            composed = [unicodedata.normalize("NFC", cell) for cell in written]
            simple = [cell.translate(spelling.PLAIN_CHARACTERS).strip() for cell in composed]
            text = pc.replace_with_mask(text, foreign, pa.array(composed, pa.string()))
            plain = pc.replace_with_mask(plain, foreign, pa.array(simple, pa.string()))
        _, offsets, data = plain.buffers()
        nines = pa.py_buffer(data.to_pybytes().translate(_NINES))
        encoded = pa.StringArray.from_buffers(len(plain), offsets, nines).dictionary_encode()
        shapes, ids = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        kinds = np.array([spelling.kind(shape) for shape in shapes], np.int8)[ids]
        return cls(text, plain, shapes, ids, kinds)

    def with_missing(self, words: Collection[str]) -> "Cells":
        """Count these words as missing too, in any letter case."""
        if not words:
            return self
        given = pc.utf8_lower(Cells.of(pa.array(list(words), pa.string())).plain)
        found = np.asarray(pc.is_in(pc.utf8_lower(self.plain), given))
        return replace(
            self, kinds=np.where(found, np.minimum(self.kinds, Kind.MISSING.value), self.kinds)
        )

    def take(self, indices: np.ndarray) -> "Cells":
        text = self.text.take(indices)
        plain = text if self.plain is self.text else self.plain.take(indices)
        return Cells(text, plain, self.shapes, self.shape_ids[indices], self.kinds[indices])

    def by_shape(self, chosen: np.ndarray) -> Iterator[tuple[str, np.ndarray, pa.Array]]:
        """Yield each shape among the chosen cells, with the rows and the texts that have it."""
        rows = np.flatnonzero(chosen)
        rows = rows[np.argsort(self.shape_ids[rows], kind="stable")]
        for alike in np.split(rows, np.flatnonzero(np.diff(self.shape_ids[rows])) + 1):
            if len(alike):
                yield self.shapes[self.shape_ids[alike[0]]], alike, self.plain.take(alike)


@dataclass(frozen=True)
class Column:
    source: str
    name: str
    cells: Cells
    lines: np.ndarray
    named: bool = True  # False if the name is ours.

    @cached_property
    def filled(self) -> np.ndarray:
        return self.cells.kinds > Kind.MISSING

    def mostly(self, *kinds: Kind) -> bool:
        """Whether at least half of the cells that hold anything are of these kinds."""
        return bool(2 * np.isin(self.cells.kinds, kinds).sum() >= max(self.filled.sum(), 1))

    @cached_property
    def whole(self) -> pa.Array:
        """The texts, with 2020 for the 2020.0 that a column of floats has."""
        return pc.replace_substring_regex(self.cells.text, r"^(\d+)[.,]0+$", r"\1")

    def all_match(self, pattern: str) -> bool:
        matches = pc.match_substring_regex(self.whole.filter(self.filled), f"^({pattern})$")
        return bool(pc.all(matches).as_py())

    def within(self, low: int, high: int, share: float = 0.9) -> bool:
        """Whether more than a share of the cells are whole numbers in a range."""
        texts = self.whole.filter(self.filled)
        digits = texts.filter(pc.match_substring_regex(texts, r"^\d{1,9}$"))
        values = digits.cast(pa.int64()).to_numpy()
        return bool(((low <= values) & (values <= high)).sum() > share * len(texts))

    def take(self, rows: np.ndarray) -> "Column":
        return replace(self, cells=self.cells.take(rows), lines=self.lines[rows])

    def rewritten(self, texts: pa.Array) -> "Column":
        return replace(self, cells=Cells.of(texts))

    def text(self, row: int | np.integer) -> str:
        return self.cells.text[int(row)].as_py()

    def quote(self, row: int | np.integer) -> str:
        return f"{excerpt(self.text(row))} in line {self.lines[row]}"

    def has(self, row: int | np.integer) -> str:
        """The start of a message about one cell."""
        return f"Column {self.name!r} of {self.source} has {self.quote(row)}"


def joined(texts: list[pa.Array], mark: str) -> pa.Array:
    return pc.binary_join_element_wise(*texts, mark)


def distinct(*columns: Column) -> int:
    """How many different rows the columns have between them."""
    return len(joined([column.cells.text for column in columns], " ").unique())


@dataclass(frozen=True)
class Grid:
    """The rows of a file, which may differ in length, before anything is known about them."""

    source: str
    cells: Cells  # Row after row, and then an empty one that stands for those that a row lacks.
    widths: np.ndarray
    lines: np.ndarray
    separator: str | None  # None where the file keeps each cell in its place, as a workbook does.

    @classmethod
    def of(
        cls,
        source: str,
        rows: pa.ListArray,
        separator: str | None,
        plain: pa.ListArray | None = None,
    ) -> "Grid":
        def flat(lists: pa.ListArray) -> pa.Array:
            return pa.concat_arrays([lists.flatten(), pa.array([""])])

        widths = rows.value_lengths().to_numpy()
        check_size(source, len(rows), widths.max(initial=0), widths.sum())
        text = flat(rows)
        lines = np.arange(1, len(rows) + 1)
        if separator and b"\n" in text.buffers()[2].to_pybytes():
            breaks = np.append(0, np.cumsum(pc.count_substring(text, "\n").to_numpy()))
            lines += breaks[np.cumsum(widths) - widths]
        cells = Cells.of(text, None if plain is None else flat(plain))
        return cls(source, cells, widths, lines, separator)

    def with_missing(self, words: Collection[str]) -> "Grid":
        return replace(self, cells=self.cells.with_missing(words))

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.widths) - self.widths

    def _indices(self, position: int, rows: np.ndarray | slice) -> np.ndarray:
        absent = len(self.cells.kinds) - 1
        return np.where(position < self.widths[rows], self._starts[rows] + position, absent)

    @cached_property
    def extents(self) -> np.ndarray:
        """The length of each row up to its last cell that is not empty."""
        filled = np.append(-1, np.flatnonzero(self.cells.kinds))
        last = filled[np.searchsorted(filled, self._starts + self.widths) - 1]
        return np.maximum(last + 1 - self._starts, 0)

    @cached_property
    def kinds(self) -> np.ndarray:
        """The kind of every cell, by row and column. Freak rows, such as prose, are cut off."""
        used = self.extents > 0
        usual = int(np.median(self.widths[used])) if used.any() else 0
        width = max(min(int(self.extents.max(initial=0)), 2 * usual + 8), 1)
        check_size(self.source, 0, 0, len(used) * min(usual, width))
        return np.array([self.cells.kinds[self._indices(j, slice(None))] for j in range(width)]).T

    def row(self, row: int | np.integer) -> list[str]:
        return self.cells.text.slice(self._starts[row], self.widths[row]).to_pylist()

    def quote(self, row: int | np.integer) -> str:
        text = (self.separator or ", ").join(self.row(row)[: self.extents[row]])
        return f"line {self.lines[row]} ({excerpt(text)})"

    def column(self, position: int, rows: np.ndarray, name: str = "", named: bool = True) -> Column:
        cells = self.cells.take(self._indices(position, rows))
        return Column(self.source, name, cells, self.lines[rows], named)

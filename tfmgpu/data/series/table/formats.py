"""Opens a file by its content: text, compressed text, a zip archive, a workbook or Parquet."""

import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfmgpu.data import chunks as raw
from tfmgpu.data.chunks import Chunks
from tfmgpu.data.encoding import Decoder, ascii_compatible, checked
from tfmgpu.data.series.table import delimited
from tfmgpu.data.series.table.cells import Grid, check_size, option
from tfmgpu.errors import Error
from tfmgpu.files import PathLike
from tfmgpu.log import log

MAX_BYTES = 2**29
MAX_WORKBOOK_BYTES = 2**27
_SAVE = "Save it as CSV or xlsx."
_NOT_TABLES = {
    rb"\xd0\xcf\x11\xe0": f"an xls workbook, or one with a password. {_SAVE}",
    rb"ARROW1|\x89HDF|CDF[\x01\x02]|\x93NUMPY|SQLite format|\x80[\x02-\x05]": (
        "Feather, HDF5, NetCDF, NumPy, SQLite or pickle data. Save it as CSV or Parquet."
    ),
    rb"(?i)\s*<(!doctype|html|head|body|table|\?xml)": (
        f"a web page or XML. If a download failed, fetch it again. Otherwise: {_SAVE}"
    ),
    rb'\s*(\{\s*"|\[\s*[\[{])': "JSON. Save it as CSV, with a row for each date.",
}


def read_grids(
    path: PathLike, encoding: str | None, decimal: str | None, sheet: str | int | None
) -> dict[str, Grid]:
    """Return the file's cells: a grid for each sheet of a workbook, and otherwise just one."""
    source, encoding = str(path), checked(encoding)
    with raw.rereadable(path) as read:
        _check_bytes(source, Path(path).expanduser().stat().st_size)
        data = _gathered(read(), source)
    if data.startswith(b"PK\x03\x04") and not _is_workbook(data, source):
        data = _only_member(data, source)
    if data.startswith(b"PK\x03\x04") and _is_workbook(data, source):
        from tfmgpu.data.series.table.workbook import read_sheets  # openpyxl is slow to import.

        return read_sheets(data, source, sheet)
    if sheet is not None:
        log.warning(f"{source} is not a workbook, so {option('sheet', sheet)} has no effect on it.")
    if data.startswith(b"PAR1\x15"):
        return {"": _parquet(data, source)}
    return {"": delimited.read_grid(_text(data, source, encoding), source, decimal)}


def _check_bytes(source: str, size: int, limit: int | None = None) -> None:
    limit = limit or MAX_BYTES
    if size > limit:
        raise Error(
            f"{source} holds more than {limit >> 20} MiB once unpacked, the limit. Keep only the "
            "rows and columns that you need, in a CSV file."
        )


def _gathered(chunks: Chunks, source: str) -> bytes:
    gathered = io.BytesIO()
    for chunk in chunks:
        gathered.write(chunk)
        _check_bytes(source, gathered.tell())
    return gathered.getvalue()


def _refuse_other_formats(head: bytes, source: str) -> None:
    for magic, what in _NOT_TABLES.items():
        if re.match(magic, head):
            raise Error(f"{source} is not a table that can be read: it is {what}")


def _text(data: bytes, source: str, encoding: str | None) -> str:
    _refuse_other_formats(data[:512], source)
    pieces = (data[at : at + raw.CHUNK_BYTES] for at in range(0, len(data), raw.CHUNK_BYTES))
    text = _gathered(ascii_compatible(raw.unpacked(pieces, source), source, encoding), source)
    _refuse_other_formats(text[:512], source)
    text = text.rstrip(b"\0")  # Data loggers leave their files padded.
    if (zero := text.find(0)) >= 0:
        line = text.count(b"\n", 0, zero) + 1
        raise Error(f"{source} is binary or damaged: line {line} has a zero byte. {_SAVE}")
    decoder = Decoder(source, encoding)
    decoder.study(text, 1)
    if notice := decoder.conclude():
        log.warning(notice)
    return decoder.decode(text, 1).replace("\ufeff", "")  # `cat` leaves marks within a file.


@contextmanager
def _archive(data: bytes, source: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError) as error:
        raise Error(f"{source} is damaged or cut short ({error}). Copy it again.") from error
    except RuntimeError as error:  # A password, or a rare method of compression.
        raise Error(f"Cannot unpack {source} ({error}). Unpack it yourself.") from error


def _is_workbook(data: bytes, source: str) -> bool:
    with _archive(data, source) as archive:
        names = set(archive.namelist())
        if "xl/workbook.xml" in names:
            size = sum(member.file_size for member in archive.infolist())
            _check_bytes(source, size, MAX_WORKBOOK_BYTES)
            return True
    if names & {"mimetype", "[Content_Types].xml", "Index/Document.iwa"}:
        raise Error(f"{source} is an ods, xlsb, Numbers or other office document. {_SAVE}")
    return False


def _only_member(data: bytes, source: str) -> bytes:
    with _archive(data, source) as archive:
        members = [
            member
            for member in archive.infolist()
            if not member.is_dir()
            and not re.match(r"(?i)\.|readme|licen[cs]e", PurePosixPath(member.filename).name)
        ]
        if len(members) != 1:
            names = ", ".join(member.filename for member in members[:5])
            raise Error(
                f"{source} is a zip archive of {len(members)} files ({names}). Unpack it and name "
                "the files that you want."
            )
        _check_bytes(source, members[0].file_size)
        with archive.open(members[0]) as file:
            return _gathered(raw.as_they_arrive(file), source)


def _parquet(data: bytes, source: str) -> Grid:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
        rows, width = file.metadata.num_rows + 1, file.metadata.num_columns
        check_size(source, rows, width, rows * width)
        size, batches = 0, []
        for batch in file.iter_batches():
            batches.append([_spelt(column) for column in batch.columns])
            size += sum(column.nbytes for column in batches[-1])
            _check_bytes(source, size)
    except (pa.ArrowException, OSError) as error:
        raise Error(f"Cannot read the Parquet file {source} ({error}). {_SAVE}") from error
    names = [re.sub(r"__index_level_\d+__", "", name) for name in file.schema_arrow.names]
    by_column = pa.concat_arrays(
        [
            part
            for position, name in enumerate(names)
            for part in (pa.array([name]), *(batch[position] for batch in batches))
        ]
    )
    by_row = by_column.take(np.arange(rows * width).reshape(width, rows).T.ravel())
    starts = np.arange(rows + 1, dtype=np.int32) * width
    lists = [
        pa.ListArray.from_arrays(starts, cells)
        for cells in (by_row, pc.replace_substring_regex(by_row, r"^-?\d+\.\d{3}$", r"\0e0"))
    ]
    return Grid.of(source, lists[0], None, lists[1])


def _spelt(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
    return column.cast(pa.string()).fill_null("")

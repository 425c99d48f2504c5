"""The columns of a Parquet file, spelt as text so that they are judged like any others."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from tfmgpu.data.series.table.cells import Cells, Column, check_bytes, check_size
from tfmgpu.errors import Error


def read_columns(data: bytes, source: str) -> list[Column]:
    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
        rows, width = file.metadata.num_rows, file.metadata.num_columns
        check_size(source, rows, width, rows * width)
        size, batches = 0, []
        for batch in file.iter_batches():
            size += batch.nbytes
            check_bytes(source, size)
            batches.append(batch)
        if not rows or not width:
            raise Error(f"{source} has no rows. Export it again.")
        table = pa.Table.from_batches(batches)
        spelt = [_spelt(column.combine_chunks()) for column in table.columns]
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise Error(f"Cannot read the Parquet file {source} ({error}). Save it as CSV.") from error
    columns = []
    for position, (name, cells) in enumerate(zip(table.column_names, spelt, strict=True), 1):
        named = not re.fullmatch(r"(__index_level_\d+__)?", name)
        name = name if named else f"column_{position}"
        columns.append(Column(source, name, cells, np.arange(1, rows + 1), named))
    return columns


def _spelt(column: pa.Array) -> Cells:
    if not (pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)):
        return Cells.of(column.cast(pa.string()).fill_null(""))
    text = column.cast(pa.float64()).cast(pa.string()).fill_null("")
    # With an exponent, the point cannot be taken for a mark between thousands.
    return Cells.of(text, pc.replace_substring_regex(text, r"^-?\d+\.\d+$", r"\0e0"))

"""The columns of a Parquet file, with the types that it gives them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from tfmgpu.data.series.table.cells import Cells, Column, check_bytes, check_size
from tfmgpu.errors import Error


def read_columns(data: bytes, source: str) -> list[Column]:
    try:
        table = _table(data, source)
        typed = [Cells.of_array(column.combine_chunks()) for column in table.columns]
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise Error(f"Cannot read the Parquet file {source} ({error}). Save it as CSV.") from error
    columns = []
    for position, (name, cells) in enumerate(zip(table.column_names, typed, strict=True), 1):
        named = not re.fullmatch(r"(__index_level_\d+__)?", name)
        name = name if named else f"column_{position}"
        columns.append(Column(source, name, cells, np.arange(1, len(table) + 1), named))
    return columns


def _table(data: bytes, source: str) -> pa.Table:
    """Read in batches, unlike `pandas.read_parquet`: a tiny file can unpack to any size."""
    file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
    rows, width = file.metadata.num_rows, file.metadata.num_columns
    check_size(source, rows, width, rows * width)
    if not rows or not width:
        raise Error(f"{source} has no rows. Export it again.")
    size, batches = 0, []
    for batch in file.iter_batches():
        size += batch.nbytes
        check_bytes(source, size)
        batches.append(batch)
    return pa.Table.from_batches(batches)

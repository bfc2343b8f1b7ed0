"""Latency tables as parquet files."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from moe_autotune.errors import InputError, describe
from moe_autotune.formats import latency_cells as cells
from moe_autotune.formats.latency import SIXTEEN_BITS, LatencyTable
from moe_autotune.formats.numbers import parse_number
from moe_autotune.formats.text import MAX_BYTES
from moe_autotune.records import LatencyRow

_MAX_UNPACKED_BYTES = 2 * MAX_BYTES
_BATCH_BYTES, _BATCH_ROWS = MAX_BYTES // 2, 1 << 16
_FIXED_BYTES = 12
"""The size of parquet's widest number."""
_TYPES = {
    **dict.fromkeys(LatencyRow._fields, pa.string()),
    **dict.fromkeys(cells.WHOLE, pa.int64()),
    **dict.fromkeys(("latency", *cells.POWER), pa.float64()),
}


def read_parquet(path: Path, data: bytes) -> LatencyTable:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if file.metadata.num_rows > cells.MAX_ROWS:
            raise InputError(f"{path} has more than {cells.MAX_ROWS:,} rows")
        if sum(group.total_byte_size for group in groups) > MAX_BYTES:
            raise InputError(f"{path} unpacks to more than {MAX_BYTES >> 20} MiB")
        names = [cells.column_name(name) for name in file.schema_arrow.names]
        cells.check_names(path, names)
        columns = dict(zip(names, (c.to_pylist() for c in _unpack(path, file)), strict=True))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is a damaged parquet file ({describe(error)})") from None
    return cells.build_table(columns, lambda row, name: f"{path}, row {row + 1}, {name}", _number)


def _unpack(path: Path, file: Any) -> list[Any]:
    """Returns the columns, read in batches that cannot exceed the limit by much.

    A value that is repeated is stored once, so a file's stated size says little of its memory.
    """
    too_large = InputError(f"{path} unpacks to more than {_MAX_UNPACKED_BYTES >> 20} MiB")
    columns, size = [], 0
    for field in file.schema_arrow:
        if (widest := _widest_row(file, field.name)) > _MAX_UNPACKED_BYTES:
            raise too_large
        rows, parts = min(_BATCH_ROWS, max(1, _BATCH_BYTES // widest)), []
        for batch in file.iter_batches(rows, columns=[field.name], use_threads=False):
            part = batch.column(field.name)
            parts.append(part.dictionary_decode() if pa.types.is_dictionary(part.type) else part)
            if (size := size + parts[-1].nbytes) > _MAX_UNPACKED_BYTES:
                raise too_large
        columns.append(pa.chunked_array(parts or [pa.nulls(0)]))
    return columns


def _widest_row(file: Any, name: str) -> int:
    """Returns a bound on the bytes that one row of a column takes in memory."""
    widest = _FIXED_BYTES
    for index, column in enumerate(file.schema):
        if column.path != name and not column.path.startswith(f"{name}."):
            continue
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            chunk = group.column(index)
            is_text = "BYTE_ARRAY" in chunk.physical_type
            value = chunk.total_uncompressed_size if is_text else _FIXED_BYTES
            # One row of a column of lists may hold nearly all of its values.
            widest = max(widest, value * (chunk.num_values - group.num_rows + 1))
    return widest


def parquet_bytes(table: LatencyTable) -> bytes:
    columns = table.columns()
    columns["moe_dtype"] = ["bfloat16" if d == SIXTEEN_BITS else d for d in columns["moe_dtype"]]
    arrays = {name: pa.array(values, _TYPES.get(name)) for name, values in columns.items()}
    sink = pa.BufferOutputStream()
    # AIConfigurator cannot read gzip, so the file uses snappy.
    pq.write_table(pa.table(arrays), sink, compression="snappy")
    return bytes(sink.getvalue())


def _number(cell: Any) -> float:
    if isinstance(cell, str):
        return parse_number(cell.strip(), ".")
    if cell is None or isinstance(cell, bool):
        raise ValueError("is not a number")
    return float(cell)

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
        values = (column.to_pylist() for column in file.read(use_threads=False).columns)
        columns = dict(zip(names, values, strict=True))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is a damaged parquet file ({describe(error)})") from None
    return cells.build_table(columns, lambda row, name: f"{path}, row {row + 1}, {name}", _number)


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

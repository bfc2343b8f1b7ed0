"""What the columns of a latency table may hold, in CSV and in parquet."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_type_hints

from moe_autotune.errors import InputError
from moe_autotune.formats.latency import FRAMEWORKS, SIXTEEN_BITS, LatencyTable
from moe_autotune.formats.text import quoted
from moe_autotune.records import LatencyRow

MAX_ROWS = 2_000_000
MAX_COLUMNS = 256
WHOLE = tuple(name for name, kind in get_type_hints(LatencyRow).items() if kind is int)
POWER = ("power", "power_limit")
"""Optional columns of the schema, in watts."""
_LARGEST = 2**31

Place = Callable[[int, str], str]
"""A function that says where a cell is, given its row's index and its column's name."""


def column_name(heading: str) -> str:
    """Returns the schema's name for a heading, or else the heading itself."""
    name = re.sub(r"[\s_-]+", "_", heading.strip().casefold())
    return name if name in LatencyRow._fields or name in POWER else heading.strip()


def check_names(where: str | Path, names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{where}: more than {MAX_COLUMNS} columns")
    if missing := [name for name in LatencyRow._fields if name not in names]:
        raise InputError(f"{where}: the header lacks {', '.join(missing)}")
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{where}: the header has {quoted(twice[0])} twice")


def build_table(
    columns: Mapping[str, Sequence[Any]],
    place: Place,
    number: Callable[[Any], float],
    fraction: Callable[[Any], float] | None = None,
) -> LatencyTable:
    """Check and convert every cell. `number` reads one, or raises ValueError with the reason.

    If `fraction` is given, it takes the place of `number` in the columns that have decimals.
    """
    measured = fraction or number

    def whole(cell: Any) -> int:
        if not 0 < (value := number(cell)) < _LARGEST or value != int(value):
            raise ValueError("must be a whole number above 0")
        return int(value)

    def latency(cell: Any) -> float:
        if not 0 < (value := measured(cell)) < math.inf:
            raise ValueError("must be a number of milliseconds above 0")
        return float(value)

    readers: dict[str, Callable[[Any], Any]] = {
        "framework": lambda cell: FRAMEWORKS.get(_text(cell).casefold(), _text(cell)),
        "version": _text,
        "device": _text,
        "op_name": _word,
        "kernel_source": lambda cell: _text(cell) if cell else "",
        "moe_dtype": lambda cell: SIXTEEN_BITS if _word(cell) == "bfloat16" else _word(cell),
        "distribution": _word,
        "latency": latency,
        **dict.fromkeys(WHOLE, whole),
        **dict.fromkeys(POWER, lambda cell: None if cell in (None, "") else float(measured(cell))),
    }
    read = {
        name: _read_column(name, cells, readers[name], place) if name in readers else list(cells)
        for name, cells in columns.items()
    }
    rows = map(LatencyRow._make, zip(*map(read.pop, LatencyRow._fields), strict=True))
    return LatencyTable(list(rows), read)


def _read_column(
    name: str, cells: Sequence[Any], reader: Callable[[Any], Any], place: Place
) -> list[Any]:
    reader, values = functools.lru_cache(maxsize=1024, typed=True)(reader), []
    for cell in cells:
        try:
            values.append(reader(cell))
        except (ValueError, TypeError) as error:
            reason = str(error) if isinstance(error, ValueError) else "is not a single value"
            problem = "it is empty" if cell in (None, "") else f"{quoted(cell)} {reason}"
            raise InputError(f"{place(len(values), name)}: {problem}") from None
    return values


def _text(cell: Any) -> str:
    if not isinstance(cell, str) or not cell.strip():
        raise ValueError("must be text")
    return cell.strip()


def _word(cell: Any) -> str:
    return _text(cell).lower()

"""Latency tables as CSV, read in the many forms in which spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from moe_autotune.errors import InputError
from moe_autotune.formats import latency_cells as cells
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.formats.numbers import decimal_mark, parse_number
from moe_autotune.formats.text import quoted
from moe_autotune.records import LatencyRow

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_LEAST_KNOWN_NAMES = 3
# A name that itself begins with apostrophes gets one more, so that reading can take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_SIGNED = re.compile(r"[+-]\d+([.,]\d+)?([eE][+-]?\d+)?", re.ASCII)
"""A signed number that an extra column holds as text. It is no formula, and is not escaped."""
_PLAIN_WHOLE, _PLAIN_FRACTION = re.compile(r"0|-?[1-9]\d{0,14}"), re.compile(r"-?\d+\.\d+(e.\d+)?")
_BOOLEANS = {"true": True, "false": False, "": None}


def find_header(text: str) -> tuple[int, str] | None:
    """Returns the number of lines above the header and the separator, or None without a header."""
    lines = text[: 1 << 16].split("\n")[:_HEADER_WITHIN_LINES]
    known = {
        (above, separator): len({*_names(line, separator)} & {*LatencyRow._fields})
        for above, line in enumerate(lines)
        for separator in _SEPARATORS
    }
    best = max(known, key=known.__getitem__)
    return best if known[best] >= _LEAST_KNOWN_NAMES else None


def read_csv(path: Path, text: str, above: int, separator: str) -> LatencyTable:
    rows = _rows(path, text, above, separator)
    header_line, header = next(rows)
    names = [cells.column_name(heading) for heading in header]
    cells.check_names(f"{path}, line {header_line}", names)
    _check_length(path, text, header_line, separator)
    lines: list[int] = []
    by_position: list[list[str]] = [[] for _ in names]
    # Most cells repeat, so each distinct text is held only once.
    seen: dict[str, str] = {}
    for line, row in rows:
        # Files that were joined repeat their header.
        if row == header:
            continue
        if any(row[len(names) :]):
            raise InputError(
                f"{path}, line {line}, column {len(names) + 1}: more cells than the header has; "
                f"a cell that holds {separator!r} needs quotes"
            )
        if len(lines) == cells.MAX_ROWS:
            raise InputError(f"{path} has more than {cells.MAX_ROWS:,} rows")
        lines.append(line)
        for column, cell in zip(by_position, itertools.chain(row, itertools.repeat(""))):  # noqa: B905
            column.append(seen.setdefault(cell, cell))

    positions = {name or f"column_{i + 1}": i for i, name in enumerate(names)}
    columns = {n: by_position[i] for n, i in positions.items() if names[i] or any(by_position[i])}
    mark = _decimal_mark(columns, separator)
    table = cells.build_table(
        columns,
        lambda row, name: f"{path}, line {lines[row]}, column {positions[name] + 1} ({name})",
        lambda cell: parse_number(cell, mark),
        lambda cell: parse_number(cell, mark, is_fraction=True),
    )
    extra = {n: c if n in cells.POWER else _typed(c, mark) for n, c in table.extra.items()}
    return LatencyTable(table.rows, extra)


def csv_bytes(table: LatencyTable) -> bytes:
    # The writer quotes a carriage return only if its own line end has one, so that is cut off here.
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lambda line: lines.append(f"{line[:-2]}\n")))
    writer.writerow(map(_as_text, [*LatencyRow._fields, *table.extra]))
    for row, *extra in zip(table.rows, *table.extra.values(), strict=True):
        extra = [c if isinstance(c, str) and _SIGNED.fullmatch(c) else _as_text(c) for c in extra]
        writer.writerow([*map(_as_text, row), *extra])
    return "".join(lines).encode()


def _check_length(path: Path, text: str, header_line: int, separator: str) -> None:
    """Refuse a table with too many rows before parsing it, which takes ten times as long."""
    if text.count("\n") <= cells.MAX_ROWS:
        return
    header, *lines = text.split("\n")[header_line - 1 :]
    least, blank = len(LatencyRow._fields) - 1, f'{separator} \t"'
    rows = (line for line in lines if line != header and line.strip(blank))
    if sum(row.count(separator) >= least for row in rows) > cells.MAX_ROWS:
        raise InputError(f"{path} has more than {cells.MAX_ROWS:,} rows")


def _names(line: str, separator: str) -> list[str]:
    return [cells.column_name(cell.strip().strip('"')) for cell in line.split(separator)]


def _rows(path: Path, text: str, above: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, each with the line on which it begins."""
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))
    reader = csv.reader(
        itertools.islice(lines, above, None), delimiter=separator, skipinitialspace=True
    )
    line = above + 1
    try:
        for row in reader:
            if above + reader.line_num > line and _holds_a_row(row, separator):
                raise InputError(f"{path}, line {line}: a quote is open, and takes in later rows")
            row = [cell.strip() for cell in row]
            if any(row):
                yield line, [_from_text(cell) if cell[:1] == "'" else cell for cell in row]
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {quoted(str(error))}; is a quote open?") from None


def _holds_a_row(row: list[str], separator: str) -> bool:
    """Whether a cell of several lines has swallowed a row, as one does after an open quote."""
    later = (line for cell in row for line in cell.split("\n")[1:])
    return any(line.count(separator) >= len(LatencyRow._fields) - 1 for line in later)


def _decimal_mark(columns: dict[str, list[str]], separator: str) -> str | None:
    fractions = [columns[name] for name in ("latency", *cells.POWER) if name in columns]
    if mark := decimal_mark(itertools.chain(*fractions)):
        return mark
    # Where commas separate the cells, a dot can only be the decimal mark.
    return "." if separator == "," and not any("," in c for c in columns["latency"]) else None


def _typed(column: Sequence[str], mark: str | None) -> list[Any]:
    """Returns an extra column as Booleans or numbers, unless that would alter a cell like `007`."""
    if all(cell.casefold() in _BOOLEANS for cell in set(column)):
        return [_BOOLEANS[cell.casefold()] for cell in column]
    values: dict[str, Any] = {"": None}
    for cell in set(column) - {""}:
        dotted = cell.replace(mark or ".", ".")
        if _PLAIN_WHOLE.fullmatch(cell):
            values[cell] = int(cell)
        elif _PLAIN_FRACTION.fullmatch(dotted) and repr(float(dotted)) == dotted:
            values[cell] = float(dotted)
        else:
            return [cell or None for cell in column]
    return [values[cell] for cell in column]


def _as_text(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _from_text(cell: str) -> str:
    return cell[1:] if _FORMULA.match(cell) else cell

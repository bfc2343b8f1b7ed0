"""Reads and writes the commands' files. A file's content tells its format, not its extension."""

import sys
from pathlib import Path

from moe_autotune.errors import CacheError, InputError
from moe_autotune.formats import engine_config, latency_csv, shape_log, tactics
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.formats.text import decode, parse_json, read_bytes
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, replace_file

Document = (
    Cache | LatencyTable | shape_log.ShapeLog | tactics.TacticCache | engine_config.ConfigFile
)
KINDS: dict[type, str] = {
    Cache: "a cache",
    LatencyTable: "a latency table",
    shape_log.ShapeLog: "a shape log",
    tactics.TacticCache: "a tactic cache",
    engine_config.ConfigFile: "an engine's config file",
}
_PACKED = {
    b"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}


def is_cache(path: Path) -> bool:
    """Whether the file is named as a cache, or begins as one."""
    if not path.is_file():
        return False
    # A cache begins with a msgpack map, whose first byte begins no text.
    with path.open("rb") as file:
        return path.suffix == ".msgpack" or b"\x80" <= file.read(1) <= b"\x8f"


def read_document(path: Path) -> Document:
    if not path.exists():
        raise CacheError(f"there is no file at {path}")
    if is_cache(path):
        return read_cache(path)
    data = read_bytes(path)
    if data.startswith(b"PAR1"):
        from moe_autotune.formats.latency_parquet import read_parquet

        return read_parquet(path, data)
    for start, what in _PACKED.items():
        if data.startswith(start):
            raise InputError(f"{path} is {what}")
    return _from_text(path, decode(path, data))


def table_bytes(table: LatencyTable, *, parquet: bool) -> bytes:
    if not parquet:
        return latency_csv.csv_bytes(table)
    from moe_autotune.formats.latency_parquet import parquet_bytes

    return parquet_bytes(table)


def write_file(target: Path | None, data: bytes) -> None:
    if target and is_cache(target):
        raise InputError(f"{target} is a cache, which would be lost; choose another file")
    write_output(target, data)


def write_output(path: Path | None, data: bytes) -> None:
    """Replace the file atomically, or write to standard output if `path` is None."""
    if path is None:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    elif path.exists() and not path.is_file():
        # A special file, such as a pipe, cannot be replaced.
        path.write_bytes(data)
    else:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        replace_file(path.resolve(), data)


def _from_text(path: Path, text: str) -> Document:
    if not text.strip():
        raise InputError(f"{path} is empty")
    if text.lstrip().startswith("{") or path.suffix.lower() == ".json":
        content = parse_json(path, text)
        if dialect := tactics.json_dialect(content):
            return tactics.read_json(path, text, content, dialect)
        if engine_config.is_config_file(path, content):
            return engine_config.parse_config_file(path, text, content)
    elif header := latency_csv.find_header(text):
        return latency_csv.read_csv(path, text, *header)
    elif assignment := tactics.ASSIGNMENT.search(text):
        return tactics.read_legacy(path, text, assignment)
    elif shape_log.MARK.search(text):
        return shape_log.read_shape_log(path, text)
    *others, last = KINDS.values()
    raise InputError(f"{path} is not {', '.join(others)} or {last}; a table needs its header")

"""Reads and writes the commands' files. A file's content tells its format, not its extension."""

import json
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from moe_autotune.errors import CacheError, InputError
from moe_autotune.formats import engine_config, latency_csv, shape_log, tactic_store, tactics
from moe_autotune.formats.latency import LatencyTable, joined
from moe_autotune.formats.text import MAX_BYTES, MAX_NESTED_BYTES, decode, parse_json, read_bytes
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
_SUFFIXES = (".msgpack", ".parquet", ".csv", ".tsv", ".txt", ".log", ".json", ".py")
"""The files of a folder that are looked at."""
_HEAD_BYTES = 1 << 16
_TACTIC_KEY = re.compile(r""" "\s*\(\s*' | "_records"\s*: """, re.VERBOSE)
"""The key of a tactic, or that of FlashInfer's other records, which come first and may be long."""
_SIZE_IN_NAME = re.compile(r"^E=|\bE=\d+,N=\d|\bexpert_num=\d", re.IGNORECASE)
_NESTED = (dict, tactics.TacticCache, engine_config.ConfigFile)
WITH_LATENCIES = (Cache, LatencyTable)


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
    if path.is_dir():
        return _read_folder(path)
    if is_cache(path):
        return read_cache(path)
    is_nested = path.is_file() and _kind_by_head(path) in _NESTED
    data = read_bytes(path, MAX_NESTED_BYTES if is_nested else MAX_BYTES)
    if data.startswith(b"PAR1"):
        from moe_autotune.formats.latency_parquet import read_parquet

        return read_parquet(path, data)
    for start, what in _PACKED.items():
        if data.startswith(start):
            raise InputError(f"{path} is {what}")
    return _from_text(path, decode(path, data))


def files_in(folder: Path, kinds: Collection[type] = KINDS) -> list[Path]:
    """Returns the files of these kinds at any depth. A managed store counts as one file."""
    walked = list(_walk(folder))
    if found := [path for path, kind in walked if kind in kinds]:
        return found
    refusals = (engine_config.why_another_kernels(path) for path, _ in walked)
    if engine_config.ConfigFile in kinds and (refusal := next(filter(None, refusals), None)):
        raise refusal
    raise InputError(f"the folder {folder} holds no file that is {_one_of(kinds)}")


def with_folders_opened(paths: Collection[Path], kinds: Collection[type]) -> list[Path]:
    return [file for path in paths for file in (files_in(path, kinds) if path.is_dir() else [path])]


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
        if tactic_store.is_entry(content):
            return tactic_store.read_entry(path)
    elif header := latency_csv.find_header(text):
        return latency_csv.read_csv(path, text, *header)
    elif assignment := tactics.ASSIGNMENT.search(text):
        return tactics.read_legacy(path, text, assignment)
    elif shape_log.MARK.search(text):
        return shape_log.read_shape_log(path, text)
    raise InputError(f"{path} is not {_one_of(KINDS)}; a table needs its header")


def _one_of(kinds: Collection[type]) -> str:
    *others, last = (KINDS[kind] for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last


def _read_folder(folder: Path) -> Document:
    """Returns a folder's one file, or else all its caches or all its latency tables as one."""
    if tactic_store.is_store(folder):
        return tactic_store.read_store(folder)
    paths = files_in(folder)
    documents = [read_document(path) for path in paths]
    if len(documents) == 1:
        return documents[0]
    tables = [each for each in documents if isinstance(each, LatencyTable)]
    if len(tables) == len(documents):
        return joined(tables)
    caches = [each for each in documents if isinstance(each, Cache)]
    if len(caches) < len(documents):
        raise InputError(
            f"the folder {folder} holds {len(paths)} files that cannot be read as one; "
            f"name one of them, such as {paths[0]}"
        )
    for cache in caches[1:]:
        caches[0].merge(cache)
    return caches[0]


def _walk(folder: Path) -> Iterator[tuple[Path, type | None]]:
    if tactic_store.is_store(folder):
        yield folder, tactics.TacticCache
        return
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)
        elif path.is_file() and path.suffix.lower() in _SUFFIXES:
            yield path, _kind_by_head(path)


def _kind_by_head(path: Path) -> type | None:
    """Tell a file's kind by its name and its beginning, so that a damaged one is recognized too.

    JSON of no known kind gives `dict`.
    """
    if path.suffix == ".msgpack":
        return Cache
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"PAR1"):
        return LatencyTable
    text = head.decode(json.detect_encoding(head), errors="replace").replace("\r", "\n")
    if text.lstrip().startswith("{") or path.suffix.lower() == ".json":
        if _TACTIC_KEY.search(text):
            return tactics.TacticCache
        return engine_config.ConfigFile if _SIZE_IN_NAME.search(path.name) else dict
    if latency_csv.find_header(text) and path.suffix != ".py":
        return LatencyTable
    if tactics.ASSIGNMENT.search(text):
        return tactics.TacticCache
    return shape_log.ShapeLog if shape_log.MARK.search(text) else None

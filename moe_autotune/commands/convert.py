"""The `convert` command: writes a file in its clean form, or in the format of an extension."""

from pathlib import Path

from moe_autotune.errors import InputError
from moe_autotune.formats.documents import KINDS, Document, read_document, table_bytes, write_file
from moe_autotune.formats.engine_config import ConfigFile
from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.formats.shape_log import ShapeLog
from moe_autotune.formats.tactics import Dialect, TacticCache
from moe_autotune.policy.bans import measurements
from moe_autotune.store.cache import Cache


def convert_file(source: Path, target: Path | None) -> None:
    """Write to standard output if `target` is None. Of a cache, only the latency rows are taken."""
    document = read_document(source)
    if isinstance(document, Cache):
        if target and target.suffix.lower() == ".msgpack":
            raise InputError(f"{source} is a cache; copy it, or write its rows as .csv or .parquet")
        document = LatencyTable(latency_rows(measurements(document)))
        if not document.rows:
            raise InputError(f"{source} has no latency rows yet")
    suffix, allowed = target.suffix.lower() if target else "", _suffixes(document)
    if suffix and suffix not in allowed:
        raise InputError(f"{_why_not(source, document)}; write it as {' or '.join(allowed)}")
    if isinstance(document, LatencyTable):
        write_file(target, table_bytes(document, parquet=suffix == ".parquet"))
    else:
        write_file(target, document.to_bytes())


def _suffixes(document: Document) -> tuple[str, ...]:
    if isinstance(document, TacticCache):
        return (".py", ".txt") if document.dialect is Dialect.LEGACY else (".json",)
    if isinstance(document, ConfigFile):
        return (".json",)
    return (".txt", ".log") if isinstance(document, ShapeLog) else (".csv", ".txt", ".parquet")


def _why_not(source: Path, document: Document) -> str:
    if not isinstance(document, TacticCache):
        return f"{source} is {KINDS[type(document)]}"
    return (
        f"{source} is a {document.dialect} tactic cache and cannot change its dialect: a tactic "
        "is an index into one build's kernels, and its keys would load elsewhere but never match"
    )

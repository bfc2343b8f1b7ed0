"""The cache's tables: their names and keys, their limits, and which of two records is kept."""

import io

import msgpack

from moe_autotune.errors import DamagedCacheError
from moe_autotune.records import (
    BANNED,
    BackendCurve,
    Ban,
    Decision,
    ImportedConfig,
    ImportedTraffic,
    LiftedBan,
    Measurement,
    ModelName,
    PendingCurve,
    Rejection,
    Routing,
    Start,
    StockRange,
    Table,
    Traffic,
    TunedTactic,
)
from moe_autotune.store.codec import Plain, pack

TABLES: dict[type, tuple[str, tuple[str, ...]]] = {
    # Stock and workload are in a decision's key, so that servers with different config folders or
    # traffic share a file without undoing each other's work.
    Decision: ("decisions", ("environment", "shape", "low", "tokens", "high", "stock", "workload")),
    Rejection: ("rejections", ("environment", "shape", "candidate")),
    # Earlier releases look for bans among the rejections.
    Ban: ("rejections", ("environment", "shape", "candidate", "has_own_key")),
    Measurement: ("measurements", ("environment", "shape", "tuned", "tokens", "distribution")),
    Traffic: ("workloads", ("shape", "writer", "day", "name")),
    Routing: ("routings", ("shape", "writer", "day", "band", "name")),
    Table: ("tables", ("environment", "shape", "digest")),
    Start: ("starts", ("environment", "shape", "writer")),
    ModelName: ("models", ("shape", "name")),
    StockRange: ("stock_ranges", ("environment", "shape", "low")),
    ImportedConfig: (
        "imported_configs",
        ("local_experts", "sharded_intermediate", "tokens", "candidate", "quantization", "device"),
    ),
    ImportedTraffic: ("imported_workloads", ("source", "name")),
    BackendCurve: ("backend_curves", ("environment", "checkpoint", "libraries", "backend")),
    PendingCurve: ("pending_curves", ("environment", "checkpoint", "libraries", "backend")),
    TunedTactic: ("tactics", ("environment", "shape", "libraries", "op")),
    LiftedBan: ("lifted_bans", ("shape", "candidate")),
}
NAMES = list(dict.fromkeys(name for name, _ in TABLES.values()))
REJECTIONS, LIFTS = TABLES[Rejection][0], TABLES[LiftedBan][0]
MOST_PER_SHAPE: dict[type, int] = {Traffic: 512, Routing: 4096, Table: 256, ImportedTraffic: 512}
"""The most records of these kinds per shape and workload. Every process adds some."""


TRAFFIC = (Traffic, Routing, ImportedTraffic)


def is_ban(plain: Plain) -> bool:
    return plain.get("reason") == BANNED


def time_of(plain: Plain) -> float:
    at = plain.get("at")
    return at if isinstance(at, int | float) else 0


def latest_first(item: tuple[str, Plain]) -> tuple[float, str]:
    return -time_of(item[1]), item[0]


def precedence(plain: Plain) -> tuple[bool, float, int, bytes]:
    """Order two records of one key: a ban wins, then the later, then the one with more fields.

    Their bytes break a tie, so that every writer keeps the same one.
    """
    return is_ban(plain), time_of(plain), len(plain), pack(plain)


def keys_with_latency(table: bytes) -> list[str]:
    """Skips over the packed latency rows, which takes a quarter of the time of unpacking them."""
    rows, withdrawn, keys = msgpack.Unpacker(io.BytesIO(table)), pack({"latency_ms": None})[1:], []
    try:
        for _ in range(rows.read_map_header()):
            key, start = str(rows.unpack()), rows.tell()
            rows.skip()
            if table.find(withdrawn, start, rows.tell()) < 0:
                keys.append(key)
    except (ValueError, msgpack.UnpackException):
        raise DamagedCacheError("its latency rows are cut short or are not msgpack") from None
    return keys

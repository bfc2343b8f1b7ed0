"""The contents of a cache: tables of keyed records, in which the later record wins."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import hashlib
import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgpack

from moe_autotune import log
from moe_autotune.errors import CacheError, DamagedCacheError
from moe_autotune.records import (
    BANNED,
    DAY_S,
    RETENTION_S,
    BackendCurve,
    Candidate,
    Decision,
    Environment,
    ImportedConfig,
    ImportedTraffic,
    LayerShape,
    LiftedBan,
    Measurement,
    ModelName,
    Record,
    Rejection,
    Routing,
    Start,
    StockRange,
    Table,
    Traffic,
    TunedTactic,
)
from moe_autotune.store.codec import (
    ID_LENGTH,
    SHARED,
    SHORT_ID_LENGTH,
    Plain,
    decode,
    encode,
    id_of,
    pack,
)

R = TypeVar("R", bound=Record)

FORMAT = "moe-autotune"
VERSION = 1

Scope = tuple[Environment, LayerShape]
_Index = dict[tuple[str, ...], list[Plain]]

_TABLES: dict[type, tuple[str, tuple[str, ...]]] = {
    # Stock and workload are in a decision's key, so that servers with different config folders or
    # traffic share a file without undoing each other's work.
    Decision: ("decisions", ("environment", "shape", "low", "tokens", "high", "stock", "workload")),
    Rejection: ("rejections", ("environment", "shape", "candidate")),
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
    TunedTactic: ("tactics", ("environment", "shape", "libraries", "op")),
    LiftedBan: ("lifted_bans", ("shape", "candidate")),
}
_REJECTIONS, _LIFTS = _TABLES[Rejection][0], _TABLES[LiftedBan][0]
_MOST_PER_SHAPE: dict[type, int] = {Traffic: 512, Routing: 4096, Table: 256, ImportedTraffic: 512}
"""The most records of these kinds per shape and workload. Every process adds some."""


_TRAFFIC = (Traffic, Routing, ImportedTraffic)
_HEADER = pack("format") + pack(FORMAT)


def has_header(data: bytes) -> bool:
    """Whether a file begins as every cache does, with a small map whose first key is `format`."""
    return data.startswith(_HEADER, 1)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which takes a third of the time to read a million records.

    Records form no cycles, so it would find nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Cache:
    """A cache's records in memory.

    Records are kept as they were read, so that the tables and fields of later releases survive. A
    table stays packed until it is needed, so saving traffic does not unpack the latency rows.
    """

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self._envelope: Plain = {}
        self._tables: dict[str, bytes | dict[str, Plain]] = {}
        self._indexes: dict[str, dict[tuple[str, ...], _Index]] = {}
        """For each table, its records by the values of some of their fields."""
        self._shared: dict[tuple[type, str], Any] = {}
        """The shared values that have been decoded. Equal ones are then the same object."""
        self.add(records)

    @classmethod
    def from_bytes(cls, data: bytes) -> Cache:
        envelope = _unpack_map(data)
        version, body = envelope.get("version"), envelope.get("body")
        intact = isinstance(body, bytes) and envelope.get("checksum") == _checksum(body)
        if envelope.get("format") != FORMAT or type(version) is not int:
            raise DamagedCacheError("it is not a moe-autotune cache")
        # The checksum covers the version, so a match means that the number itself is damaged.
        if version > VERSION and not intact:
            raise CacheError(f"it has format {version}; this release reads format {VERSION}")
        if version != VERSION or not intact:
            raise DamagedCacheError("its checksum does not match")
        cache = cls()
        cache._envelope = envelope
        cache._tables = _unpack_map(envelope.pop("body"))
        cache._drop_lifted_bans()
        return cache

    def to_bytes(self) -> bytes:
        body = pack(
            {
                name: table if isinstance(table, bytes) else pack(dict(sorted(table.items())))
                for name, table in sorted(self._tables.items())
            }
        )
        ours = {"format": FORMAT, "version": VERSION, "checksum": _checksum(body), "body": body}
        return pack({"format": FORMAT} | self._envelope | ours)

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            for field in dataclasses.fields(record):
                value = getattr(record, field.name)
                if type(value) in SHARED:
                    self._table(SHARED[type(value)]).setdefault(id_of(value), encode(value))
            name, key_fields = _TABLES[type(record)]
            plain = encode(record)
            self._put(name, "/".join(str(plain[f]) for f in key_fields if f in plain), plain)
        self._drop_lifted_bans()

    def merge(self, other: Cache) -> None:
        # Lifts come first, so that a lifted ban does not displace a later rejection.
        for name in sorted(other._tables, key=lambda name: name != _LIFTS):
            for key, plain in other._table(name).items():
                if name != _REJECTIONS or not self._is_lifted(plain):
                    self._put(name, key, plain)
            if name == _LIFTS:
                self._drop_lifted_bans()

    def only_traffic(self) -> Cache:
        """Returns a cache with this one's traffic and routing."""
        part = Cache()
        for name in (SHARED[LayerShape], *(_TABLES[kind][0] for kind in _TRAFFIC)):
            if name in self._tables:
                part._tables[name] = dict(self._table(name))
        return part

    def retained_from(self) -> float:
        """Returns the time at which the latest four weeks of days with traffic begin, or else 0.

        A writer keeps what is later, whatever its clock says. A clock that is far ahead therefore
        costs the fleet one day of its traffic for each day that it runs, and not all at once.
        """
        names = (name for kind in _TRAFFIC if (name := _TABLES[kind][0]) in self._tables)
        days = {_time(plain) // DAY_S for name in names for plain in self._table(name).values()}
        latest_first = sorted(days, reverse=True)[RETENTION_S // DAY_S :]
        return latest_first[0] * DAY_S if latest_first else 0

    def trim(self, traffic_from: float) -> None:
        """Drop expired and surplus records, which bounds the file however many processes write."""
        for kind, most in _MOST_PER_SHAPE.items():
            name, kept, seen = _TABLES[kind][0], {}, Counter[str]()
            if name not in self._tables:
                continue
            for key, plain in sorted(self._table(name).items(), key=_latest_first):
                owner = f"{plain.get('shape')}/{plain.get('name')}"
                seen[owner] += 1
                if seen[owner] <= most and (kind is Table or _time(plain) >= traffic_from):
                    kept[key] = plain
            self._tables[name], self._indexes = kept, {}

    def drop(self, unwanted: Callable[[Plain], bool]) -> int:
        """Drop these records and the shared values that only they name. Returns how many went."""
        before, self._indexes, self._shared = self.size(), {}, {}
        for name, _ in _TABLES.values():
            self._tables[name] = {k: v for k, v in self._table(name).items() if not unwanted(v)}
        # A value stays if any table names it, including the tables of later releases.
        others = (self._table(name) for name in list(self._tables) if name not in SHARED.values())
        named = {
            v for t in others for plain in t.values() for v in plain.values() if type(v) is str
        }
        # A config table names its candidates by their short ids, and a pin needs them all.
        texts = (str(plain.get("text")) for plain in self._table(_TABLES[Table][0]).values())
        in_tables = {word for text in texts for word in text.split()}
        for name in SHARED.values():
            self._tables[name] = {
                key: plain
                for key, plain in self._table(name).items()
                if key in named or key[:SHORT_ID_LENGTH] in in_tables
            }
        return before - self.size()

    def read(
        self,
        kind: type[R],
        environment: Environment | None = None,
        shape: LayerShape | None = None,
    ) -> list[R]:
        """Returns the records of one kind, and skips malformed ones with a warning.

        The latency row of a banned winner is returned as withdrawn.
        """
        records: list[Any]
        records = self._read(kind, environment, shape, lambda why: log.warn_once(f"ignoring {why}"))
        if kind is Measurement and (withdrawn := self._of_banned_winners(shape)):
            return [
                dataclasses.replace(r, latency_ms=None) if r in withdrawn else r for r in records
            ]
        return records

    def banned(self, shape: LayerShape) -> set[Candidate]:
        """Returns the candidates that are banned on this shape, in whichever environment."""
        index, found = self._index(_REJECTIONS, ("shape", "reason")), set()
        for plain in index.get((id_of(shape), BANNED), ()):
            with contextlib.suppress(ValueError, TypeError):
                found.add(decode(Rejection, plain, self._resolve).candidate)
        return found

    @without_collection()
    def count_latencies(self) -> dict[Scope, int]:
        """Returns the number of latency rows by layer group, without the cost of decoding them."""
        table = self._tables.get(_TABLES[Measurement][0], {})
        packed = table if isinstance(table, bytes) else pack(table)
        counts = Counter(self._count_by_scope(_keys_with_latency(packed)))
        return counts - Counter((m.environment, m.shape) for m in self._of_banned_winners(None))

    @without_collection()
    def scopes(self, kind: type[Record]) -> list[Scope]:
        """Returns the layer groups that have a record of a kind whose keys begin with the group."""
        return list(self._count_by_scope(self._table(_TABLES[kind][0])))

    def candidates(self) -> list[Candidate]:
        """Returns every stored candidate, including those whose records have been replaced."""
        found = []
        for plain in self._table(SHARED[Candidate]).values():
            with contextlib.suppress(ValueError, TypeError):
                found.append(decode(Candidate, plain, lambda kind, key: None))
        return found

    def first_problem(self) -> str:
        problems: list[str] = []
        for kind in _TABLES:
            self._read(kind, None, None, problems.append)
        return next(iter(problems), "")

    def size(self) -> int:
        return sum(len(self._table(name)) for name, _ in _TABLES.values())

    def _read(
        self,
        kind: type[R],
        environment: Environment | None,
        shape: LayerShape | None,
        complain: Callable[[str], None],
    ) -> list[R]:
        records, resolve = [], self._resolve
        with without_collection():
            for plain in self._select(kind, environment, shape):
                try:
                    records.append(decode(kind, plain, resolve))
                except (ValueError, TypeError) as error:
                    complain(f"a malformed entry in the cache's {_TABLES[kind][0]}: {error}")
        return records

    def _of_banned_winners(self, shape: LayerShape | None) -> set[Measurement]:
        """Returns the latency rows of banned candidates, except where such a one is stock."""
        rows: set[Measurement] = set()
        for each in {r.shape for r in self.read(Rejection, shape=shape) if r.reason == BANNED}:
            banned = self.banned(each)
            ranges: list[Decision | StockRange]
            ranges = [*self.read(Decision, shape=each), *self.read(StockRange, shape=each)]
            ranges = [r for r in ranges if r.stock in banned]
            rows.update(
                m
                for m in self._read(Measurement, None, each, lambda why: None)
                if m.tuned and m.latency_ms is not None and m.candidate in banned
                if not any(
                    (r.environment, r.stock) == (m.environment, m.candidate)
                    and r.low <= m.tokens <= r.high
                    for r in ranges
                )
            )
        return rows

    def _is_lifted(self, rejection: Plain) -> bool:
        if _LIFTS not in self._tables or rejection.get("reason") != BANNED:
            return False
        lift = self._table(_LIFTS).get(f"{rejection.get('shape')}/{rejection.get('candidate')}")
        return lift is not None and _time(lift) > _time(rejection)

    def _drop_lifted_bans(self) -> None:
        """The ban itself goes, so that a release which knows nothing of lifts obeys them too."""
        if _LIFTS in self._tables:
            rejections = self._table(_REJECTIONS).items()
            self._tables[_REJECTIONS] = {k: v for k, v in rejections if not self._is_lifted(v)}
            self._indexes.pop(_REJECTIONS, None)

    def _count_by_scope(self, keys: Iterable[str]) -> dict[Scope, int]:
        counts = {}
        for ids, count in Counter([key[: 2 * ID_LENGTH + 1] for key in keys]).items():
            with contextlib.suppress(ValueError, TypeError):
                where, shape = ids.split("/")
                counts[self._resolve(Environment, where), self._resolve(LayerShape, shape)] = count
        return counts

    def _resolve(self, kind: type, key: str) -> Any:
        if (value := self._shared.get((kind, key))) is None:
            plain = self._table(SHARED[kind]).get(key, {})
            value = self._shared[kind, key] = decode(kind, plain, self._resolve)
        return value

    def _select(
        self, kind: type, environment: Environment | None, shape: LayerShape | None
    ) -> list[Plain]:
        scope = {"environment": environment, "shape": shape}
        wanted = {field: id_of(value) for field, value in scope.items() if value}
        return self._index(_TABLES[kind][0], tuple(wanted)).get(tuple(wanted.values()), [])

    def _index(self, name: str, fields: tuple[str, ...]) -> _Index:
        """Index the table on first use, because a command reads it once for each layer group."""
        indexes = self._indexes.setdefault(name, {})
        if fields not in indexes:
            with without_collection():
                table = self._table(name)
                index: _Index = defaultdict(list)
                in_order = map(table.__getitem__, sorted(table))
                # A group's records are neighbours, as its ids begin their keys.
                for ids, run in itertools.groupby(in_order, lambda p: [*map(p.get, fields)]):
                    index[tuple(map(str, ids))] += run
            indexes[fields] = dict(index)
        return indexes[fields]

    def _put(self, name: str, key: str, plain: Plain) -> None:
        self._indexes.pop(name, None)
        table = self._table(name)
        table[key] = max(table[key], plain, key=_precedence) if key in table else plain

    def _table(self, name: str) -> dict[str, Plain]:
        table = self._tables.get(name, {})
        if not isinstance(table, dict):
            table = _unpack_map(table)
            if not all(isinstance(plain, dict) for plain in table.values()):
                raise DamagedCacheError(f"its table {name!r} holds something other than records")
        self._tables[name] = table
        return table


def _keys_with_latency(table: bytes) -> list[str]:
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


def _time(plain: Plain) -> float:
    at = plain.get("at")
    return at if isinstance(at, int | float) else 0


def _latest_first(item: tuple[str, Plain]) -> tuple[float, str]:
    return -_time(item[1]), item[0]


def _precedence(plain: Plain) -> tuple[bool, float, int, bytes]:
    """Order two records of one key: a ban wins, then the later, then the one with more fields.

    Their bytes break a tie, so that every writer keeps the same one.
    """
    return plain.get("reason") == BANNED, _time(plain), len(plain), pack(plain)


def _checksum(body: bytes) -> str:
    digest = hashlib.sha256(f"{FORMAT} {VERSION}\n".encode())
    digest.update(body)
    return digest.hexdigest()


def _unpack_map(data: bytes) -> Plain:
    try:
        value = msgpack.unpackb(data)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise DamagedCacheError("it is cut short or is not msgpack") from None
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise DamagedCacheError("it is not a moe-autotune cache")
    return value

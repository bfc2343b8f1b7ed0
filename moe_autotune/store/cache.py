"""The contents of a cache: tables of keyed records, in which the later record wins."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from moe_autotune import log
from moe_autotune.errors import DamagedCacheError
from moe_autotune.records import (
    BANNED,
    DAY_S,
    RETENTION_S,
    Candidate,
    Decision,
    Environment,
    LayerShape,
    Measurement,
    Record,
    Rejection,
    StockRange,
    Table,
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
from moe_autotune.store.envelope import unpack_map, unwrap, wrap
from moe_autotune.store.tables import (
    LIFTS,
    MOST_PER_SHAPE,
    REJECTIONS,
    TABLES,
    TRAFFIC,
    keys_with_latency,
    latest_first,
    precedence,
    time_of,
)

R = TypeVar("R", bound=Record)

Scope = tuple[Environment, LayerShape]
_Index = dict[tuple[str, ...], list[Plain]]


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
        cache = cls()
        cache._envelope, cache._tables = unwrap(data)
        cache._drop_lifted_bans()
        return cache

    def to_bytes(self) -> bytes:
        body = pack(
            {
                name: table if isinstance(table, bytes) else pack(dict(sorted(table.items())))
                for name, table in sorted(self._tables.items())
            }
        )
        return wrap(body, self._envelope)

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            for field in dataclasses.fields(record):
                value = getattr(record, field.name)
                if type(value) in SHARED:
                    self._table(SHARED[type(value)]).setdefault(id_of(value), encode(value))
            name, key_fields = TABLES[type(record)]
            plain = encode(record)
            self._put(name, "/".join(str(plain[f]) for f in key_fields if f in plain), plain)
        self._drop_lifted_bans()

    def merge(self, other: Cache) -> None:
        # Lifts come first, so that a lifted ban does not displace a later rejection.
        for name in sorted(other._tables, key=lambda name: name != LIFTS):
            for key, plain in other._table(name).items():
                if name != REJECTIONS or not self._is_lifted(plain):
                    self._put(name, key, plain)
            if name == LIFTS:
                self._drop_lifted_bans()

    def only_traffic(self) -> Cache:
        """Returns a cache with this one's traffic and routing."""
        part = Cache()
        for name in (SHARED[LayerShape], *(TABLES[kind][0] for kind in TRAFFIC)):
            if name in self._tables:
                part._tables[name] = dict(self._table(name))
        return part

    def retained_from(self) -> float:
        """Returns the time at which the latest four weeks of days with traffic begin, or else 0.

        A writer keeps what is later, whatever its clock says. A clock that is far ahead therefore
        costs the fleet one day of its traffic for each day that it runs, and not all at once.
        """
        names = (name for kind in TRAFFIC if (name := TABLES[kind][0]) in self._tables)
        days = {time_of(plain) // DAY_S for name in names for plain in self._table(name).values()}
        days_before = sorted(days, reverse=True)[RETENTION_S // DAY_S :]
        return days_before[0] * DAY_S if days_before else 0

    def trim(self, traffic_from: float) -> None:
        """Drop expired and surplus records, which bounds the file however many processes write."""
        for kind, most in MOST_PER_SHAPE.items():
            name, kept, seen = TABLES[kind][0], {}, Counter[str]()
            if name not in self._tables:
                continue
            for key, plain in sorted(self._table(name).items(), key=latest_first):
                owner = f"{plain.get('shape')}/{plain.get('name')}"
                seen[owner] += 1
                if seen[owner] <= most and (kind is Table or time_of(plain) >= traffic_from):
                    kept[key] = plain
            self._tables[name], self._indexes = kept, {}

    def drop(self, unwanted: Callable[[Plain], bool]) -> int:
        """Drop these records and the shared values that only they name. Returns how many went."""
        before, self._indexes, self._shared = self.size(), {}, {}
        for name, _ in TABLES.values():
            self._tables[name] = {k: v for k, v in self._table(name).items() if not unwanted(v)}
        # A value stays if any table names it, including the tables of later releases.
        others = (self._table(name) for name in list(self._tables) if name not in SHARED.values())
        named = {
            v for t in others for plain in t.values() for v in plain.values() if type(v) is str
        }
        # A config table names its candidates by their short ids, and a pin needs them all.
        texts = (str(plain.get("text")) for plain in self._table(TABLES[Table][0]).values())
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
        index, found = self._index(REJECTIONS, ("shape", "reason")), set()
        for plain in index.get((id_of(shape), BANNED), ()):
            with contextlib.suppress(ValueError, TypeError):
                found.add(decode(Rejection, plain, self._resolve).candidate)
        return found

    @without_collection()
    def count_latencies(self) -> dict[Scope, int]:
        """Returns the number of latency rows by layer group, without the cost of decoding them."""
        table = self._tables.get(TABLES[Measurement][0], {})
        packed = table if isinstance(table, bytes) else pack(table)
        counts = Counter(self._count_by_scope(keys_with_latency(packed)))
        return counts - Counter((m.environment, m.shape) for m in self._of_banned_winners(None))

    @without_collection()
    def scopes(self, kind: type[Record]) -> list[Scope]:
        """Returns the layer groups that have a record of a kind whose keys begin with the group."""
        return list(self._count_by_scope(self._table(TABLES[kind][0])))

    def candidates(self) -> list[Candidate]:
        """Returns every stored candidate, including those whose records have been replaced."""
        found = []
        for plain in self._table(SHARED[Candidate]).values():
            with contextlib.suppress(ValueError, TypeError):
                found.append(decode(Candidate, plain, lambda kind, key: None))
        return found

    def first_problem(self) -> str:
        problems: list[str] = []
        for kind in TABLES:
            self._read(kind, None, None, problems.append)
        return next(iter(problems), "")

    def size(self) -> int:
        return sum(len(self._table(name)) for name, _ in TABLES.values())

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
                    complain(f"a malformed entry in the cache's {TABLES[kind][0]}: {error}")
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
        if LIFTS not in self._tables or rejection.get("reason") != BANNED:
            return False
        lift = self._table(LIFTS).get(f"{rejection.get('shape')}/{rejection.get('candidate')}")
        return lift is not None and time_of(lift) > time_of(rejection)

    def _drop_lifted_bans(self) -> None:
        """The ban itself goes, so that a release which knows nothing of lifts obeys them too."""
        if LIFTS in self._tables:
            rejections = self._table(REJECTIONS).items()
            self._tables[REJECTIONS] = {k: v for k, v in rejections if not self._is_lifted(v)}
            self._indexes.pop(REJECTIONS, None)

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
        return self._index(TABLES[kind][0], tuple(wanted)).get(tuple(wanted.values()), [])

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
        table[key] = max(table[key], plain, key=precedence) if key in table else plain

    def _table(self, name: str) -> dict[str, Plain]:
        table = self._tables.get(name, {})
        if not isinstance(table, dict):
            table = unpack_map(table)
            if not all(isinstance(plain, dict) for plain in table.values()):
                raise DamagedCacheError(f"its table {name!r} holds something other than records")
        self._tables[name] = table
        return table

"""The contents of a cache: tables of keyed records, in which the later record wins."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

from moe_autotune import log
from moe_autotune.errors import DamagedCacheError
from moe_autotune.records import (
    BANNED,
    DAY_S,
    RETENTION_S,
    Ban,
    Candidate,
    Environment,
    LayerShape,
    Measurement,
    Record,
    Rejection,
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
    NAMES,
    REJECTIONS,
    TABLES,
    TRAFFIC,
    is_ban,
    keys_with_latency,
    latest_first,
    precedence,
    time_of,
)

R = TypeVar("R", bound=Record)
S = TypeVar("S", Environment, LayerShape, Candidate)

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
        self._decoded: dict[str, dict[object, list[Any]]] = {}
        """For each table, what `read` has returned."""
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

    def add(self, records: Iterable[Record], *, over_later: bool = False) -> None:
        """With `over_later`, a record replaces the one with its key whatever their dates."""
        for record in records:
            for field in dataclasses.fields(record):
                value = getattr(record, field.name)
                if type(value) in SHARED:
                    self._table(SHARED[type(value)]).setdefault(id_of(value), encode(value))
            name, key_fields = TABLES[type(record)]
            plain = encode(record) | ({"reason": BANNED} if isinstance(record, Ban) else {})
            key = "/".join(str(plain[field]) for field in key_fields if field in plain)
            if over_later:
                self._table(name).pop(key, None)
            self._put(name, key, plain)
        self._drop_lifted_bans()

    def merge(self, other: Cache) -> None:
        # Lifts come first, so that a lifted ban does not displace a later rejection.
        for name in sorted(other._tables, key=lambda name: name != LIFTS):
            for key, plain in other._table(name).items():
                if name != REJECTIONS or not self._is_lifted(plain):
                    self._put(name, key, plain)
            if name == LIFTS:
                self._drop_lifted_bans()

    def take_out(self, kind: type[R]) -> list[R]:
        records = self.read(kind)
        self._set(TABLES[kind][0], {})
        del self._tables[TABLES[kind][0]]
        return records

    def only_bans(self) -> Cache:
        """Returns the bans and their lifts, with the shared values that they name."""
        bans = Cache()
        for name in self._tables.keys() & {REJECTIONS, LIFTS}:
            for key, plain in self._table(name).items():
                if name == LIFTS or is_ban(plain):
                    bans._put(name, key, plain)
                    named = {value for value in plain.values() if type(value) is str}
                    for shared in SHARED.values():
                        for each in named & self._table(shared).keys():
                            bans._put(shared, each, self._table(shared)[each])
        return bans

    def covers(self, other: Cache) -> bool:
        """Whether this cache has each of the other's records, or one that replaces it."""
        return all(
            key in self._table(name) and precedence(self._table(name)[key]) >= precedence(plain)
            for name in list(other._tables)
            for key, plain in other._table(name).items()
        )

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
            self._set(name, kept)

    def drop(self, unwanted: Callable[[Plain], bool], spared: Collection[str] = ()) -> int:
        """Drop these records and the shared values that only they name. Returns how many went.

        The shared values whose short ids are `spared` stay in any case.
        """
        before, self._shared = self.size(), {}
        for name in NAMES:
            self._set(name, {k: v for k, v in self._table(name).items() if not unwanted(v)})
        # A value stays if any table names it, including the tables of later releases.
        others = (self._table(name) for name in list(self._tables) if name not in SHARED.values())
        named = {
            v for t in others for plain in t.values() for v in plain.values() if type(v) is str
        }
        for name in SHARED.values():
            self._tables[name] = {
                key: plain
                for key, plain in self._table(name).items()
                if key in named or key[:SHORT_ID_LENGTH] in spared
            }
        return before - self.size()

    def read(
        self,
        kind: type[R],
        environment: Environment | None = None,
        shape: LayerShape | None = None,
    ) -> list[R]:
        """Returns the records of one kind, and skips malformed ones with a warning."""
        # A command asks for the same records once for each forecast.
        known = self._decoded.setdefault(TABLES[kind][0], {})
        if (key := (kind, environment, shape)) not in known:
            known[key] = self._read(*key, lambda why: log.warn_once(f"ignoring {why}"))
        return list(known[key])

    @without_collection()
    def count_latencies(self) -> dict[Scope, int]:
        """Returns the number of latency rows by layer group, without the cost of decoding them."""
        table = self._tables.get(TABLES[Measurement][0], {})
        packed = table if isinstance(table, bytes) else pack(table)
        return self._count_by_scope(keys_with_latency(packed))

    @without_collection()
    def scopes(self, kind: type[Record]) -> list[Scope]:
        """Returns the layer groups that have a record of a kind whose keys begin with the group."""
        return list(self._count_by_scope(self._table(TABLES[kind][0])))

    def shared(self, kind: type[S]) -> list[S]:
        """Returns every stored value of a kind, including those whose records were replaced."""
        found = []
        for key in self._table(SHARED[kind]):
            with contextlib.suppress(ValueError, TypeError):
                found.append(self._resolve(kind, key))
        return found

    def first_problem(self) -> str:
        problems: list[str] = []
        for kind in TABLES:
            self._read(kind, None, None, problems.append)
        return next(iter(problems), "")

    def size(self) -> int:
        return sum(len(self._table(name)) for name in NAMES)

    @without_collection()
    def _read(
        self,
        kind: type[R],
        environment: Environment | None,
        shape: LayerShape | None,
        complain: Callable[[str], None],
    ) -> list[R]:
        records, resolve = [], self._resolve
        for plain in self._select(kind, environment, shape):
            try:
                records.append(decode(kind, plain, resolve))
            except (ValueError, TypeError) as error:
                complain(f"a malformed entry in the cache's {TABLES[kind][0]}: {error}")
        return records

    def _is_lifted(self, rejection: Plain) -> bool:
        if LIFTS not in self._tables or not is_ban(rejection):
            return False
        lift = self._table(LIFTS).get(f"{rejection.get('shape')}/{rejection.get('candidate')}")
        return lift is not None and time_of(lift) > time_of(rejection)

    def _drop_lifted_bans(self) -> None:
        """The ban itself goes, so that a release which knows nothing of lifts obeys them too."""
        if LIFTS in self._tables:
            rejections = self._table(REJECTIONS).items()
            self._set(REJECTIONS, {k: v for k, v in rejections if not self._is_lifted(v)})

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
        found = self._index(TABLES[kind][0], tuple(wanted)).get(tuple(wanted.values()), [])
        if kind in (Ban, Rejection):
            return [plain for plain in found if is_ban(plain) == (kind is Ban)]
        return found

    def _index(self, name: str, fields: tuple[str, ...]) -> _Index:
        """Index the table on first use, because a command reads it once for each layer group."""
        indexes = self._indexes.setdefault(name, {})
        if fields not in indexes:
            table = self._table(name)
            index: _Index = defaultdict(list)
            in_order = map(table.__getitem__, sorted(table))
            # A group's records are neighbours, as its ids begin their keys.
            for ids, run in itertools.groupby(in_order, lambda p: [*map(p.get, fields)]):
                index[tuple(map(str, ids))] += run
            indexes[fields] = dict(index)
        return indexes[fields]

    def _put(self, name: str, key: str, plain: Plain) -> None:
        table = self._table(name)
        table[key] = max(table[key], plain, key=precedence) if key in table else plain
        self._set(name, table)

    def _set(self, name: str, table: dict[str, Plain]) -> None:
        self._tables[name] = table
        self._indexes.pop(name, None)
        self._decoded.pop(name, None)

    def _table(self, name: str) -> dict[str, Plain]:
        table = self._tables.get(name, {})
        if not isinstance(table, dict):
            table = unpack_map(table)
            if not all(isinstance(plain, dict) for plain in table.values()):
                raise DamagedCacheError(f"its table {name!r} holds something other than records")
        self._tables[name] = table
        return table

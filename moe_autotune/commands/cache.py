"""What the `cache` commands do to a cache's contents."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from moe_autotune.backends.forecast import backend_races
from moe_autotune.backends.succession import reinstated
from moe_autotune.commands.selection import Selection
from moe_autotune.commands.show import subject_name
from moe_autotune.errors import AutotuneError, CacheError, describe
from moe_autotune.policy.bans import banned
from moe_autotune.policy.tables import ranges_of, winner_ids
from moe_autotune.policy.traffic import fade
from moe_autotune.records import (
    DAY_S,
    RETENTION_S,
    BackendCurve,
    Ban,
    Candidate,
    Decision,
    Environment,
    LayerShape,
    LiftedBan,
    Measurement,
    Table,
    Traffic,
    TunedTactic,
    after,
)
from moe_autotune.store.cache import Cache, Scope
from moe_autotune.store.codec import Plain, id_of, short_id
from moe_autotune.store.deaths import Deaths, Subject
from moe_autotune.store.file import changing
from moe_autotune.store.tables import is_ban

_SHORTEST_ID = 4
_EARLIEST = 1.7e9
"""No cache is older than this Unix time, in late 2023."""
_Measured = Decision | Measurement | Table | BackendCurve | TunedTactic


@dataclass(frozen=True)
class ServedTable:
    """A config table that a server installed."""

    table: Table
    winners: list[str]
    """The ids of its winners."""
    problem: str
    """Why a server that is pinned to it would not serve it whole, or ""."""


def merge(path: Path, others: Iterable[Cache]) -> Cache:
    """Returns what the file then holds. A backend race that is not whole erases no earlier one."""
    changes, races = Cache(), []
    for other in others:
        races += backend_races(other)
        changes.merge(other)
    changes.trim(time.time() - RETENTION_S)
    with changing(path) as cache:
        races += backend_races(cache)
        cache.merge(changes)
        cache.add(reinstated(races))
    return cache


def prune(cache: Cache, versions: int) -> tuple[int, dict[Scope, int]]:
    """Keep each engine and device's `versions` last used versions, and all that are newer.

    A shape that still has traffic also keeps the last version that has each kind of its results.
    Returns the number of records that went, and how many winners each dropped layer group had.
    """
    kinds: tuple[Any, ...] = Decision, Measurement, Table, BackendCurve, TunedTactic
    by_kind: list[list[_Measured]] = [cache.read(kind) for kind in kinds]
    measured = [record for records in by_kind for record in records]
    recent = _last_used(measured, versions)
    live = {t.shape for t in cache.read(Traffic) if fade(t.at, time.time())}
    # A model that serves on another backend has its traffic under that backend's shape.
    live |= {curve.shape for curve in cache.read(BackendCurve) if curve.backend_shape in live}
    needed: set[Scope] = set()
    for records in by_kind:
        by_shape: dict[LayerShape, list[_Measured]] = defaultdict(list)
        for record in records:
            by_shape[record.shape].append(record)
        needed |= {(e, shape) for shape in live for e in _last_used(by_shape[shape], 1)}
    old = {r.environment for r in measured} - recent
    old_ids, spared = set(map(id_of, old)), {"/".join(map(id_of, scope)) for scope in needed}

    def is_unwanted(plain: Plain) -> bool:
        where = str(plain.get("environment"))
        is_spared = f"{where}/{plain.get('shape')}" in spared or is_ban(plain)
        return where in old_ids and not is_spared

    winners = Counter((d.environment, d.shape) for d in cache.read(Decision) if not d.stock_won)
    scopes = {(r.environment, r.shape) for r in measured if r.environment in old} - needed
    # A table names its winners only by their short ids, and a pin needs their configs.
    kept = (t for t in cache.read(Table) if (t.environment, t.shape) not in scopes)
    dropped = cache.drop(is_unwanted, winner_ids(kept))
    return dropped, {scope: winners[scope] for scope in sorted(scopes, key=str)}


def _last_used(records: Iterable[_Measured], versions: int) -> set[Environment]:
    """Returns the environments of the `versions` last used versions of each engine and device.

    A version stays too unless it is older than all of those, since an old server may start last.
    A date that cannot be right is passed over. A version with no other stays, and takes no place.
    """
    used: dict[Environment, float] = defaultdict(float)
    tomorrow = time.time() + DAY_S
    for record in records:
        at = record.at if _EARLIEST < record.at < tomorrow else 0
        used[record.environment] = max(used[record.environment], at)
    recent: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for environment in sorted(filter(used.get, used), key=used.__getitem__, reverse=True):
        recent[environment.engine, environment.device][environment.engine_version] = None

    def is_outdated(environment: Environment) -> bool:
        by_use = [*recent[environment.engine, environment.device]]
        version = environment.engine_version
        kept, others = by_use[:versions], by_use[versions:]
        return version in others and all(_is_older(version, each) for each in kept)

    return {environment for environment in used if not is_outdated(environment)}


def _is_older(version: str, other: str) -> bool:
    """Returns False if either is no version number, as their order is then unknown."""
    try:
        return Version(version) < Version(other)
    except InvalidVersion:
        return False


def served_tables(selection: Selection) -> list[ServedTable]:
    """Returns the tables, with the one that a server started on most recently first."""
    cache, found = selection.cache, []
    tables = [table for table in cache.read(Table) if selection.has_shape(table.shape)]
    for table in sorted(tables, key=lambda table: -table.at):
        try:
            winners = dict.fromkeys(each.winner for each in ranges_of(table, cache))
        except CacheError as error:
            found.append(ServedTable(table, [], describe(error)))
            continue
        ids = sorted(map(short_id, banned(cache, table.shape) & winners.keys()))
        problem = f"stock would replace the banned {', '.join(ids)}" if ids else ""
        found.append(ServedTable(table, [short_id(winner) for winner in winners], problem))
    return found


def bans(cache: Cache, winner_id: str) -> list[Ban]:
    """Returns a ban for each layer group where this winner has won. A prefix of its id will do."""
    wins = [(d.environment, d.shape, d.winner) for d in cache.read(Decision) if not d.stock_won]
    # A server may still run a winner that a later race has replaced. Only its table names it then.
    fitting = [candidate for candidate in cache.shared(Candidate) if _has_id(candidate, winner_id)]
    for table in cache.read(Table):
        ids = winner_ids([table])
        wins += [(table.environment, table.shape, c) for c in fitting if short_id(c) in ids]
    wins = [win for win in dict.fromkeys(wins) if win[2] in fitting]
    _verify_one({winner for _, _, winner in wins}, winner_id, "winner")
    at = after(
        time.time(), (lift.at for lift in cache.read(LiftedBan) if lift.candidate in fitting)
    )
    return [Ban(*win, at, has_own_key=True) for win in wins]


def lifts(cache: Cache, winner_id: str) -> list[LiftedBan]:
    """Returns a lift for each shape on which this winner is banned."""
    found = [ban for ban in cache.read(Ban) if _has_id(ban.candidate, winner_id)]
    _verify_one({ban.candidate for ban in found}, winner_id, "banned winner")
    at = after(time.time(), (ban.at for ban in found))
    return list(dict.fromkeys(LiftedBan(ban.shape, ban.candidate, at) for ban in found))


def retry(path: Path, name: str) -> set[Subject]:
    """Clear the deaths of the subjects whose name begins with `name`, and return those subjects."""
    deaths = [death for each in Deaths(path).by_scope.values() for death in each]
    chosen = [d for d in deaths if subject_name(d.subject).startswith(name.strip().lower())]
    if name and not chosen:
        raise AutotuneError(f"nothing is set aside under {name!r}; `show` lists what is")
    for death in chosen:
        death.entry.unlink(missing_ok=True)
    return {death.subject for death in chosen}


def _has_id(candidate: Candidate, prefix: str) -> bool:
    return id_of(candidate).startswith(prefix.strip().lower())


def _verify_one(found: set[Candidate], winner_id: str, what: str) -> None:
    if len(winner_id.strip()) < _SHORTEST_ID or len(found) > 1:
        raise AutotuneError(
            f"{winner_id!r} is too short to name one {what}; `show` lists their ids"
        )
    if not found:
        raise AutotuneError(f"no {what} has the id {winner_id!r}; `show` lists their ids")

"""What `cache prune`, `verify` and `reject` do to a cache's contents."""

import time
from collections import defaultdict

from moe_autotune.errors import AutotuneError
from moe_autotune.records import BANNED, Decision, Environment, Measurement, Rejection, Table
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import id_of, short_id

_SHORTEST_ID = 4


def prune(cache: Cache, versions: int) -> int:
    """Keep each engine and device's `versions` last used versions. Returns the records dropped."""
    used: dict[Environment, float] = defaultdict(float)
    records: list[Decision | Measurement | Table] = [*cache.read(Decision), *cache.read(Table)]
    for record in records + cache.read(Measurement):
        used[record.environment] = max(used[record.environment], record.at)
    recent: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for environment in sorted(used, key=used.__getitem__, reverse=True):
        recent[environment.engine, environment.device][environment.engine_version] = None
    old = {
        id_of(e)
        for e in used
        if e.engine_version not in list(recent[e.engine, e.device])[:versions]
    }
    return cache.drop(
        lambda plain: plain.get("environment") in old and plain.get("reason") != BANNED
    )


def bans(cache: Cache, winner_id: str) -> list[Rejection]:
    """Returns a ban for each layer group where this winner has won. A prefix of its id will do."""
    wanted = winner_id.strip().lower()
    wins = [(d.environment, d.shape, d.winner) for d in cache.read(Decision) if not d.stock_won]
    # A server may still run a winner that a later race has replaced. Only its table names it then.
    named = [candidate for candidate in cache.candidates() if id_of(candidate).startswith(wanted)]
    for table in cache.read(Table):
        tuned = "\n".join(line for line in table.text.splitlines() if not line.endswith("(stock)"))
        wins += [(table.environment, table.shape, c) for c in named if f": {short_id(c)} " in tuned]
    wins = [win for win in dict.fromkeys(wins) if win[2] in named]
    if len(wanted) < _SHORTEST_ID or len({winner for _, _, winner in wins}) > 1:
        raise AutotuneError(
            f"{winner_id!r} is too short to name one winner; `show` lists their ids"
        )
    if not wins:
        raise AutotuneError(f"no winner has the id {winner_id!r}; `show` lists their ids")
    return [Rejection(*win, BANNED, time.time()) for win in wins]

"""Config tables. A table's digest is that of its text, which only this module writes or reads."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moe_autotune.errors import CacheError
from moe_autotune.families import label
from moe_autotune.policy.buckets import Stock
from moe_autotune.records import Candidate, Table
from moe_autotune.store.cache import Cache, Scope
from moe_autotune.store.codec import id_of, short_id

_STOCK = " (stock)"
_LINE = re.compile(rf"([1-9]\d{{0,8}})-([1-9]\d{{0,8}}): ([0-9a-f]+) .*?({re.escape(_STOCK)})?")


class TableRange(NamedTuple):
    """Token counts from `low` to `high`, and the winner that a table serves at them."""

    low: int
    high: int
    winner: Candidate


def text_of(winners: Mapping[int, Candidate], stock: Stock, max_tokens: int) -> str:
    def served(tokens: int) -> tuple[Candidate, str]:
        return (winners[tokens], "") if tokens in winners else (stock(tokens), _STOCK)

    runs = itertools.groupby(range(1, max_tokens + 1), served)
    return "\n".join(
        f"{low}-{max([low, *others])}: {short_id(candidate)} {label(candidate)}{note}"
        for (candidate, note), (low, *others) in runs
    )


def table_with(scope: Scope, text: str, at: float) -> Table:
    """Two tables have equal digests if their environments, shapes and configs are equal."""
    identity = " ".join([*map(id_of, scope), text])
    return Table(*scope, hashlib.sha256(identity.encode()).hexdigest()[:12], text, at)


def winner_ids(tables: Iterable[Table]) -> set[str]:
    matches = (_LINE.fullmatch(line) for table in tables for line in table.text.splitlines())
    return {match[3] for match in matches if match and not match[4]}


def ranges_of(table: Table, cache: Cache) -> list[TableRange]:
    """Raises CacheError unless every winner can be rebuilt, so that no table is served in part."""
    ranges, candidates = [], cache.shared(Candidate)
    for line in table.text.splitlines():
        if not (match := _LINE.fullmatch(line)):
            raise CacheError(f"table {table.digest} cannot be rebuilt, as its text is malformed")
        low, high, winner_id, is_stock = match.groups()
        if is_stock:
            continue
        if len(named := [each for each in candidates if short_id(each) == winner_id]) != 1:
            raise CacheError(
                f"table {table.digest} is too old to rebuild, as the cache no longer tells "
                f"which config its winner {winner_id} is"
            )
        ranges.append(TableRange(int(low), int(high), named[0]))
    return ranges

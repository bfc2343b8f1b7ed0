"""Rebuilds the winners of a config table that was once served, from the table's own text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from moe_autotune.errors import CacheError
from moe_autotune.records import Candidate, Table
from moe_autotune.store.codec import short_id

_LINE = re.compile(r"([1-9]\d{0,8})-([1-9]\d{0,8}): ([0-9a-f]+) .*?( \(stock\))?")

ByShortId = Mapping[str, list[Candidate]]


class Range(NamedTuple):
    """Token counts from `low` to `high`, and the winner that is served at them."""

    low: int
    high: int
    winner: Candidate


def by_short_id(candidates: Iterable[Candidate]) -> ByShortId:
    found = defaultdict(list)
    for candidate in candidates:
        found[short_id(candidate)].append(candidate)
    return dict(found)


def winners_of(table: Table, candidates: ByShortId) -> list[Range]:
    """Raises CacheError unless every winner can be rebuilt, so that no table is served in part."""
    return list(_ranges(table, candidates))


def _ranges(table: Table, candidates: ByShortId) -> Iterator[Range]:
    for line in table.text.splitlines():
        if not (match := _LINE.fullmatch(line)):
            raise CacheError(f"table {table.digest} cannot be rebuilt, as its text is malformed")
        low, high, winner_id, is_stock = match.groups()
        if is_stock:
            continue
        if len(named := candidates.get(winner_id, [])) != 1:
            raise CacheError(
                f"table {table.digest} is too old to rebuild, as the cache no longer tells "
                f"which config its winner {winner_id} is"
            )
        yield Range(int(low), int(high), named[0])

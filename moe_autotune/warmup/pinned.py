"""A pinned start, which takes a config table that was served before in place of the decisions."""

import itertools
from collections.abc import Iterator

from moe_autotune import log
from moe_autotune.errors import CacheError, describe
from moe_autotune.policy.pins import by_short_id, winners_of
from moe_autotune.records import PINNED, Decision, Table
from moe_autotune.warmup.audit import table_with
from moe_autotune.warmup.group import GroupState


def take_pinned(group: GroupState) -> None:
    """Fill in the group's decisions from its pinned table, or leave it on stock with a warning.

    The latest winners are never the fallback, since they are what the operator is going back from.
    The decisions are installed like any others, so bans and the output check still apply.
    """
    try:
        table = _pinned_table(group)
        group.decisions.update({d.tokens: d for d in _as_decisions(group, table)})
        group.summary.pin = table
    except CacheError as error:
        group.summary.why_not_pinned = "it has no pinned table that can be served"
        log.warn_once(
            f"refusing the pin, and serving stock for [{group.scope[1]}]: {describe(error)}"
        )


def _pinned_table(group: GroupState) -> Table:
    environment, shape = group.scope
    digests = group.context.settings.pin
    of_shape = [t for t in group.cache.read(Table, shape=shape) if t.digest in digests]
    # A pin of both kinds of host names a table under each key, and this host's own comes first.
    by_key = ([t for t in of_shape if t.environment == key] for key in environment.with_former)
    ours = next(filter(None, by_key), [])
    if len(ours) == 1:
        return _under_own_key(group, ours[0])
    if ours:
        both = " and ".join(table.digest for table in ours)
        raise CacheError(f"tables {both} are both of this layer group; pin only one")
    if of_shape:
        then = of_shape[0].environment
        raise CacheError(
            f"table {of_shape[0].digest} is from another environment: {then.engine} "
            f"{then.engine_version}, Triton {then.triton_version}, {then.device}"
        )
    raise CacheError(
        f"the cache has no table of this layer group among {', '.join(digests)}; "
        "`moe-autotune cache tables` lists them"
    )


def _under_own_key(group: GroupState, table: Table) -> Table:
    if table.environment == group.adapter.environment:
        return table
    renamed = table_with(group.adapter, table.text, table.at)
    log.info(f"the pinned table {table.digest} has the digest {renamed.digest} on this host")
    return renamed


def _as_decisions(group: GroupState, table: Table) -> Iterator[Decision]:
    """A decision has one stock, so a winner gets one for each stock within its range."""
    adapter = group.adapter
    for low, high, winner in winners_of(table, by_short_id(group.cache.candidates())):
        counts = range(low, min(high, adapter.max_tokens) + 1)
        for stock, (first, *others) in itertools.groupby(counts, adapter.stock):
            if winner != stock:
                reach = first, max([first, *others])
                yield Decision(
                    *group.scope, first, first, *reach, stock, winner, 1, 1, PINNED, True, table.at
                )

"""Which config table a pinned server serves for a layer group."""

from collections.abc import Sequence
from typing import NamedTuple

from moe_autotune.errors import CacheError
from moe_autotune.policy.tables import TableRange, ranges_of
from moe_autotune.records import Table
from moe_autotune.store.cache import Cache, Scope


class Pin(NamedTuple):
    """A table that was served before, which takes the place of a layer group's decisions."""

    table: Table
    ranges: Sequence[TableRange]


def tables_named(cache: Cache, scope: Scope, digests: Sequence[str]) -> list[Table]:
    """Returns the pinned tables of this shape: those of our kernels, or those of backends."""
    environment, shape = scope
    named = (table for table in cache.read(Table, shape=shape) if table.digest in digests)
    return [table for table in named if table.environment.is_ours == environment.is_ours]


def pin_of(cache: Cache, scope: Scope, digests: Sequence[str]) -> Pin:
    """Raises CacheError unless exactly one of the digests names a table of this layer group."""
    environment, of_shape = scope[0], tables_named(cache, scope, digests)
    match [table for table in of_shape if table.environment == environment]:
        case [table]:
            return Pin(table, ranges_of(table, cache))
        case [_, *_] as several:
            both = " and ".join(table.digest for table in several)
            raise CacheError(f"tables {both} are both of this layer group", fix="pin only one")
    problem = f"the cache has no table of this layer group among {', '.join(digests)}"
    if of_shape:
        then = of_shape[0].environment
        problem = (
            f"table {of_shape[0].digest} is from another environment: {then.engine} "
            f"{then.engine_version}, Triton {then.triton_version}, {then.device}"
        )
    raise CacheError(problem, fix="pin a table that `moe-autotune cache tables` lists for it")

"""The records of what a start installed, for `show --digest` and for exported config files."""

import functools
import hashlib
import itertools
import time
from collections.abc import Mapping

from moe_autotune.kernels import label
from moe_autotune.measure.adapter import Adapter
from moe_autotune.records import Candidate, Decision, StockRange, Table
from moe_autotune.store.codec import id_of, short_id

_LARGE_COUNTS = [1 << power for power in range(17)]


def table_of(adapter: Adapter, winners: Mapping[int, Decision]) -> Table:
    """Returns the record of the config that is served at every token count.

    Two tables have equal digests if their environments, shapes and configs are equal.
    """
    lines = []

    def served(tokens: int) -> str:
        decision = winners.get(tokens)
        candidate = decision.winner if decision else adapter.stock(tokens)
        return f"{_named(candidate)}{'' if decision else ' (stock)'}"

    for what, counts in itertools.groupby(range(1, adapter.max_tokens + 1), served):
        low, *others = counts
        lines.append(f"{low}-{others[-1] if others else low}: {what}")
    text = "\n".join(lines)
    identity = f"{id_of(adapter.environment)} {id_of(adapter.shape)} {text}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    return Table(adapter.environment, adapter.shape, digest, text, time.time())


def stock_ranges(adapter: Adapter) -> list[StockRange]:
    """Returns stock as ranges of token counts, or nothing if the backend has no config file.

    The ranges reach past this server's largest batch, because an exported file may be used by a
    server with a larger one.
    """
    now, ranges = time.time(), []
    if name := adapter.config_file():
        counts = sorted({*range(1, adapter.max_tokens + 2), *_LARGE_COUNTS})
        scope = adapter.environment, adapter.shape
        for stock, run in itertools.groupby(counts, adapter.stock):
            low, *others = run
            ranges.append(StockRange(*scope, name, low, max([low, *others]), stock, now))
    return ranges


@functools.cache
def _named(candidate: Candidate) -> str:
    return f"{short_id(candidate)} {label(candidate)}"

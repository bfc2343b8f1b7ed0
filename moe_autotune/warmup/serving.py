"""What a start ended up serving for one group of layers: for audits and for metrics."""

import functools
import hashlib
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from moe_autotune.measure.adapter import Adapter
from moe_autotune.records import Decision, StockRange, Table
from moe_autotune.store.codec import id_of, short_id
from moe_autotune.workload.traffic import weighted_gain

_LARGE_COUNTS = [1 << power for power in range(17)]


@dataclass(frozen=True)
class Coverage:
    """How far a start got with its plan."""

    planned: Sequence[int] = ()
    """The buckets' token counts, most urgent first."""
    decided: Sequence[int] = ()
    """Those of them that have a decision, from this start or from the cache."""
    timings: int = 0
    """That this rank took in its races."""


@dataclass(frozen=True)
class Serving:
    adapter: Adapter
    winners: Mapping[int, Decision]
    """By token count. Every other count is on stock."""
    coverage: Coverage = field(default_factory=Coverage)
    ranks_differing: int = 0
    """Other ranks that have this layer, or may have it, and serve another table."""
    unfinished: int = 0
    """Buckets and latency rows that this start set out to do, and left for the next."""

    def table(self) -> Table:
        """Equal digests mean equal configs at every token count, in an equal environment."""
        adapter, lines = self.adapter, []

        def served(tokens: int) -> str:
            decision = self.winners.get(tokens)
            candidate = decision.winner if decision else adapter.stock(tokens)
            return f"{short_id(candidate)} {label(candidate)}{'' if decision else ' (stock)'}"

        label = functools.cache(adapter.family.label)
        for what, counts in itertools.groupby(range(1, adapter.max_tokens + 1), served):
            low, *others = counts
            lines.append(f"{low}-{others[-1] if others else low}: {what}")
        text = "\n".join(lines)
        identity = f"{id_of(adapter.environment)} {id_of(adapter.shape)} {text}"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
        return Table(adapter.environment, adapter.shape, digest, text, time.time())

    def stock_ranges(self) -> list[StockRange]:
        """For an exported config file, which other servers may use with larger batches."""
        adapter, now, ranges = self.adapter, time.time(), []
        if name := adapter.config_file():
            counts = sorted({*range(1, adapter.max_tokens + 2), *_LARGE_COUNTS})
            scope = adapter.environment, adapter.shape
            for stock, run in itertools.groupby(counts, adapter.stock):
                low, *others = run
                ranges.append(StockRange(*scope, name, low, max([low, *others]), stock, now))
        return ranges

    def tuned_share(self, steps: Mapping[int, int]) -> float:
        """`steps` are by token count, and not empty."""
        return sum(n for tokens, n in steps.items() if tokens in self.winners) / sum(steps.values())

    def gain(self, steps: Mapping[int, int]) -> float:
        return weighted_gain(self.adapter.shape, steps, self.winners)

"""What the next start would serve, as far as the cache alone can tell."""

import time
from pathlib import Path

from moe_autotune.families import triton_knobs
from moe_autotune.records import (
    BANNED,
    Candidate,
    Decision,
    Environment,
    LayerShape,
    Rejection,
    StockRange,
)
from moe_autotune.store.cache import Cache
from moe_autotune.store.journal import Journal
from moe_autotune.warmup.lookup import Lookup
from moe_autotune.warmup.table import serving_table
from moe_autotune.workload.plan import distance


class Served:
    def __init__(
        self, cache: Cache, path: Path, environment: Environment, shape: LayerShape
    ) -> None:
        self._known = cache.read(Decision, environment, shape)
        ranges = cache.read(StockRange, environment, shape)
        latest = max((each.at for each in ranges), default=0)
        self._ranges = sorted((r for r in ranges if r.at == latest), key=lambda r: r.low)
        self._barred = {*Journal(path, environment, shape).suspects(time.time()).barred} | {
            r.candidate
            for r in cache.read(Rejection, shape=shape)
            if r.environment == environment or r.reason == BANNED
        }

    def stock(self, tokens: int) -> Candidate:
        """As of the last start. Marlin's is on record only where it was raced."""
        if self._ranges:
            return next((r for r in self._ranges if tokens <= r.high), self._ranges[-1]).stock
        return min(self._known, key=lambda d: (distance(tokens, d.tokens), -d.at)).stock

    def may_run(self, candidate: Candidate, tokens: int) -> bool:
        complete = all(map(triton_knobs.is_complete, (candidate.up, candidate.down)))
        return (complete or candidate.family != triton_knobs.NAME) and candidate not in self._barred

    def decisions(self, workload: str) -> dict[int, Decision]:
        """By the count at which each was raced."""
        usable = Lookup.of(self._known, self.stock, self.may_run, {}, workload).usable
        return dict(sorted(usable.items()))

    def table(self, workload: str) -> dict[int, Decision]:
        decisions = self.decisions(workload).values()
        return serving_table(decisions, max((d.high for d in decisions), default=0), self.stock)

"""The bench of our own kernels, on which a leader must also hold up when tokens share experts.

The decode kernel's time grows with every token, and a backend's only with distinct experts. So a
win on spread routing says nothing of a batch of copies of one prompt, or of a draft's tokens.
"""

import statistics

from moe_autotune.deadline import Deadline
from moe_autotune.families.own_names import DECODE
from moe_autotune.measure.live import LiveBench
from moe_autotune.measure.routing import SHARED
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Bucket, Candidate

_MOST_LOSS = 1.02
_PAIRS = 5


class OwnBench(LiveBench):
    """Its check also refuses a candidate that loses on shared routing, unless traffic is spread."""

    def __init__(self, runner: Runner, deadline: Deadline) -> None:
        super().__init__(runner, deadline)
        self._on_shared = LiveBench(runner, deadline, SHARED)
        self._on_spread = LiveBench(runner, deadline)
        self._losers: dict[Bucket, set[Candidate]] = {}

    def check(self, bucket: Bucket, candidate: Candidate) -> bool:
        if candidate.family == DECODE and bucket.tokens > 1:
            if (ratio := self._time_over_stock(self._on_shared, bucket.tokens, candidate)) is None:
                return False
            if ratio >= _MOST_LOSS:
                self._losers.setdefault(bucket, set()).add(candidate)
                if not self._runner.observed.is_spread(bucket.real_tokens):
                    return False
                # The race may have had padding rows, which cost this kernel nothing.
                if bucket.real_tokens < bucket.tokens:
                    when_full = self._time_over_stock(self._on_spread, bucket.tokens, candidate)
                    if when_full is None or when_full >= _MOST_LOSS:
                        return False
        return super().check(bucket, candidate)

    def spread_of(self, bucket: Bucket, winner: Candidate) -> bool | None:
        """Returns `Decision.spread` for this winner."""
        losers = self._losers.get(bucket, set())
        if self._runner.observed.is_spread(bucket.real_tokens):
            return winner in losers or None
        return False if losers else None

    def _time_over_stock(self, bench: LiveBench, tokens: int, candidate: Candidate) -> float | None:
        """Every row is real here, as a graph that is usually padded may also be full."""
        group, full, ratios = self._runner.group, Bucket(tokens, tokens), []
        try:
            for routing in range(1 if group.environment.interpreted else _PAIRS):
                ours = bench.time(full, candidate, routing)
                theirs = bench.time(full, group.stock(tokens), routing)
                self.samples += 2
                if not (ours and theirs):
                    return None
                ratios.append(ours / theirs)
        finally:
            bench.release()
        return statistics.median(ratios)

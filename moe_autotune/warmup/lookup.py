"""What the cache already knows about a layer, and what is left to race."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.records import Bucket, Candidate, Decision
from moe_autotune.workload.observed import Skew
from moe_autotune.workload.plan import SIGNIFICANT_SHARE, Stock, distance

SETTLED_AFTER_STARTS = 3
_DRIFT = 1.3
"""A change by this ratio in a bucket's real tokens, active experts or busiest load reopens it."""
_DRIFT_SHARE = 0.01


def _unknown(bucket: Bucket) -> None:
    """No routing has been observed."""


def _has_drifted(decision: Decision, bucket: Bucket, skew: Skew | None) -> bool:
    # Plus one, since one token more or less is no change to speak of.
    pairs = [(decision.real_tokens + 1.0, bucket.real_tokens + 1.0)]
    if skew:
        pairs.append((decision.active_experts + 1, skew.active + 1))
        pairs.append((decision.busiest_load + 1, skew.loads[0] + 1))
    return any(distance(then, now) > _DRIFT for then, now in pairs)


@dataclass(frozen=True)
class Lookup:
    usable: dict[int, Decision]
    """By token count: they faced today's stock, and their winner may run."""
    outdated: frozenset[int]
    """Counts that were decided once, and must be raced again even in a settled environment."""

    @classmethod
    def of(
        cls,
        decisions: Sequence[Decision],
        stock: Stock,
        may_run: Callable[[Candidate, int], bool],
        untried: Mapping[Candidate, float],
        workload: str = "default",
    ) -> "Lookup":
        """`untried` are imports and released crash suspects, each with the time that it came."""
        usable = {
            d.tokens: d
            for d in sorted(decisions, key=lambda d: (d.workload == workload, d.at))
            if d.stock == stock(d.tokens) and may_run(d.winner, d.tokens)
        }
        latest = max(untried.values(), default=0)
        current = {tokens for tokens, d in usable.items() if d.at >= latest}
        return cls(usable, frozenset(d.tokens for d in decisions) - current)

    def to_race(
        self, plan: Sequence[Bucket], starts: int, skew: Callable[[Bucket], Skew | None] = _unknown
    ) -> list[Bucket]:
        """Buckets without a decision that still holds, then those whose search was cut short."""
        undecided = [
            b
            for b in plan
            if b.tokens not in self.usable
            or b.tokens in self.outdated
            or (b.share >= _DRIFT_SHARE and _has_drifted(self.usable[b.tokens], b, skew(b)))
        ]
        if starts < SETTLED_AFTER_STARTS:
            decided = (bucket for bucket in plan if bucket not in undecided)
            return undecided + [b for b in decided if not self.usable[b.tokens].final]
        reopened, left = set(self.outdated), sum(bucket.share for bucket in undecided)
        if left > SIGNIFICANT_SHARE:  # the heaviest, until the rest is well under that
            for bucket in sorted(undecided, key=lambda bucket: -bucket.share):
                if left > SIGNIFICANT_SHARE / 2:
                    reopened.add(bucket.tokens)
                    left -= bucket.share
        return [bucket for bucket in undecided if bucket.tokens in reopened]

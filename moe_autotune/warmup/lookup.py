"""What the cache already knows about a layer, and what is left to race."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.records import Bucket, Candidate, Decision
from moe_autotune.workload.plan import SIGNIFICANT_SHARE, Stock

SETTLED_AFTER_STARTS = 3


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
        released: Mapping[Candidate, float],
    ) -> "Lookup":
        """`released` are crash suspects, with the times at which they could be tried again."""
        usable = {
            d.tokens: d
            for d in sorted(decisions, key=lambda d: d.at)
            if d.stock == stock(d.tokens) and may_run(d.winner, d.tokens)
        }
        last_release = max(released.values(), default=0)
        current = {tokens for tokens, d in usable.items() if d.at >= last_release}
        return cls(usable, frozenset(d.tokens for d in decisions) - current)

    def to_race(self, plan: Sequence[Bucket], starts: int) -> list[Bucket]:
        """Buckets without a decision first, then those whose search the budget cut short."""
        undecided = [b for b in plan if b.tokens not in self.usable or b.tokens in self.outdated]
        if starts < SETTLED_AFTER_STARTS:
            decided = (bucket for bucket in plan if bucket not in undecided)
            return undecided + [b for b in decided if not self.usable[b.tokens].final]
        if sum(bucket.share for bucket in undecided) > SIGNIFICANT_SHARE:
            return [b for b in undecided if b.share > 0 or b.tokens in self.outdated]
        return [bucket for bucket in undecided if bucket.tokens in self.outdated]

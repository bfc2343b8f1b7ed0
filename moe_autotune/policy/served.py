"""Which config is launched at each token count, given a layer group's decisions or its pin."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moe_autotune.policy.buckets import Stock, distance
from moe_autotune.policy.tables import TableRange
from moe_autotune.policy.traffic import step_cost
from moe_autotune.records import UNTUNED, Candidate, Decision, LayerShape

if TYPE_CHECKING:
    from moe_autotune.deadline import Pace
    from moe_autotune.families.base import KernelFamily

Source = Decision | TableRange
"""Why a winner is served: it has won a race, or a pinned table has it."""


@dataclass(frozen=True)
class Rules:
    """What decides whether a candidate may be launched on one layer group."""

    stock: Stock
    family: "KernelFamily"
    barred: set[Candidate]
    """The candidates that were rejected or banned, or that are suspected of a crash."""
    fits: Callable[[Candidate, int], bool] = lambda candidate, tokens: True
    """Whether a valid candidate may run at a token count, with the memory that the server has."""

    def is_stock(self, candidate: Candidate, tokens: int) -> bool:
        """Whether this is the engine's own config for a kernel that we tune.

        Those need no crash journal entry. Other backends do, as our made-up inputs may fault them.
        """
        return candidate == self.stock(tokens) and candidate.family != UNTUNED

    def may_run(self, candidate: Candidate, tokens: int) -> bool:
        if candidate == self.stock(tokens):
            return candidate.family != UNTUNED or candidate not in self.barred
        is_valid = candidate not in self.barred and self.family.is_valid(candidate)
        return is_valid and self.fits(candidate, tokens)


@dataclass(frozen=True)
class Served:
    """The decisions that a server would use for one layer group."""

    decisions: dict[int, Decision]
    """The decisions by the token count at which each was raced, in rising order."""
    rules: Rules
    pinned: Sequence[TableRange] = ()
    """A pinned group has these, and no decisions."""

    def at(self, tokens: int) -> Decision | None:
        """Returns the nearest decision that covers this count and was raced against its stock.

        A winner therefore replaces only the config that it beat. None means that stock is served.
        """
        covering = [d for d in self.decisions.values() if d.low <= tokens <= d.high]
        fitting = (d for d in reversed(covering) if d.stock == self.rules.stock(tokens))
        return min(fitting, key=lambda d: distance(tokens, d.tokens), default=None)

    def winners(self, counts: Iterable[int]) -> dict[int, Source]:
        """Returns the source for each of the counts at which stock is not what is served."""
        sources = ((tokens, self.at(tokens) or self._pinned_at(tokens)) for tokens in counts)
        return {
            tokens: each
            for tokens, each in sources
            if each and each.winner != self.rules.stock(tokens)
            if self.rules.fits(each.winner, tokens)
        }

    def uses(self, decision: Decision) -> bool:
        """Under a pin, that is whether the table launches its winner at its token count."""
        if pinned := self._pinned_at(decision.tokens):
            return pinned.winner == decision.winner
        return self.decisions.get(decision.tokens) == decision

    def _pinned_at(self, tokens: int) -> TableRange | None:
        covering = (each for each in self.pinned if each.low <= tokens <= each.high)
        return next((each for each in covering if self.rules.may_run(each.winner, tokens)), None)


def what_is_served(decisions: Iterable[Decision], rules: Rules, workload: str) -> Served:
    """Keep the decisions that were raced against today's stock, and whose winner may run.

    Of several at one token count, this workload's own is taken, and then the latest.
    """
    usable = {
        d.tokens: d
        for d in sorted(decisions, key=lambda d: (d.tokens, d.workload == workload, d.at))
        if d.low <= d.tokens and d.stock == rules.stock(d.tokens)
        if rules.may_run(d.winner, d.tokens)
    }
    return Served(usable, rules)


def weighted_gain(
    shape: LayerShape,
    steps: Mapping[int, float],
    winners: Mapping[int, Source],
    pace: "Pace" = iter,
) -> float:
    """Returns stock's MoE time over ours, across these steps.

    A count that is served by stock may never have been timed, so all counts are weighted by
    `step_cost`.
    """
    stock = ours = 0.0
    for tokens, count in pace(steps.items()):
        cost = count * step_cost(shape, tokens)
        stock += cost
        source = winners.get(tokens)
        ours += cost / source.gain if isinstance(source, Decision) else cost
    return stock / ours

"""The one answer to "what would be served". The server and every command get it from here."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from moe_autotune.policy.buckets import Stock, distance
from moe_autotune.records import (
    UNTUNED,
    Candidate,
    Decision,
    Environment,
    LayerShape,
    Rejection,
)
from moe_autotune.store.cache import Cache

if TYPE_CHECKING:
    from moe_autotune.kernels.base import KernelFamily


@dataclass(frozen=True)
class Rules:
    """What decides whether a candidate may be launched on one layer group."""

    stock: Stock
    family: "KernelFamily"
    barred: set[Candidate]
    """The candidates that were rejected or banned, or that are suspected of a crash."""

    def is_stock(self, candidate: Candidate, tokens: int) -> bool:
        """Whether this is the engine's own config for a kernel that we tune.

        Those need no crash journal entry. Other backends do, as our made-up inputs may fault them.
        """
        return candidate == self.stock(tokens) and candidate.family != UNTUNED

    def may_run(self, candidate: Candidate, tokens: int) -> bool:
        return (candidate not in self.barred and self.family.is_valid(candidate)) or self.is_stock(
            candidate, tokens
        )


@dataclass(frozen=True)
class Served:
    """The decisions that a server would use for one layer group."""

    decisions: dict[int, Decision]
    """The decisions by the token count at which each was raced, in rising order."""
    rules: Rules

    def at(self, tokens: int) -> Decision | None:
        """Returns the nearest decision that covers this count and was raced against its stock.

        A winner therefore replaces only the config that it beat. None means that stock is served.
        """
        covering = [d for d in self.decisions.values() if d.low <= tokens <= d.high]
        fitting = (d for d in reversed(covering) if d.stock == self.rules.stock(tokens))
        return min(fitting, key=lambda d: distance(tokens, d.tokens), default=None)

    def winners(self, counts: Iterable[int]) -> dict[int, Decision]:
        """Returns the decision for each of the counts at which stock is not what is served."""
        return {tokens: d for tokens in counts if (d := self.at(tokens)) and not d.stock_won}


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


def rejected_in(cache: Cache, environment: Environment, shape: LayerShape) -> set[Candidate]:
    """Returns the candidates that were rejected in this environment, or banned in any."""
    rejections = (r for key in environment.with_former for r in cache.read(Rejection, key, shape))
    return {rejection.candidate for rejection in rejections} | cache.banned(shape)


def inherited(cache: Cache, environment: Environment, shape: LayerShape) -> list[Decision]:
    """Returns the decisions under an environment's former key, while it has none of its own.

    They may come from a host with other kernels around the same GEMMs. So they are not final: they
    are served, and a start that tunes races them again.
    """
    _, *former = environment.with_former
    if not former or cache.read(Decision, environment, shape):
        return []
    found = cache.read(Decision, former[0], shape)
    return [replace(decision, environment=environment, final=False) for decision in found]

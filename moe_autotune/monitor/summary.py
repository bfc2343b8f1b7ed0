"""The outcome of a start. The log, the metrics and the `tune` command all render it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from moe_autotune.policy.served import Source
from moe_autotune.records import Candidate, Decision, Environment, LayerShape, group_name
from moe_autotune.settings import Mode
from moe_autotune.store.deaths import Subject

if TYPE_CHECKING:  # It imports numpy, which the command line starts without.
    from moe_autotune.policy.forecast import Forecast


class Verdict(StrEnum):
    """How a layer group is served. Its line in the log begins with this."""

    TUNED = "tuned"
    CACHED = "cached"
    PINNED = "pinned"
    NOT_TUNED = "not tuned"


class Reason(StrEnum):
    """Why a layer group does not serve all that it might. The metrics give these words."""

    NONE = ""
    UNSUPPORTED = "unsupported"
    OBSERVING = "observing"
    FAILED = "failed"
    PIN_REFUSED = "pin refused"
    NOT_PINNED = "not pinned"
    NO_DECISION = "no decision"
    NOT_INSTALLED = "winners not installed"


@dataclass
class Summary:
    """What one start did for one layer group. Buckets are named by their token counts."""

    environment: Environment
    shape: LayerShape
    mode: Mode
    why_untuned: str
    """If this is not empty, the group runs on a backend that is only counted and measured."""
    max_tokens: int
    decisions: dict[int, Decision]
    """The decisions by bucket, from this start's races and from the cache."""
    forecast: "Forecast"
    """What the start went by, such as a pin."""
    planned: list[int] = field(default_factory=list)
    """The buckets that this server needs, the most urgent first."""
    wanted: set[int] = field(default_factory=set)
    """The planned buckets that this start set out to race."""
    raced: set[int] = field(default_factory=set)
    """The buckets that got a new decision."""
    unstable: set[int] = field(default_factory=set)
    """The buckets whose latest result was dropped, because stock's own timings disagreed."""
    winners: Mapping[int, Source] = field(default_factory=dict)
    """The source for every token count at which a winner is installed. Others are on stock."""
    barred: set[Candidate] = field(default_factory=set)
    """The candidates that may not run, whether this start rejected them or found them barred."""
    digest: str = ""
    """A digest of the configs that are served at all token counts."""
    replaces_default: bool = False
    """Whether the winners replace a default config, which the engine has warned of in its log."""
    ranks_differing: int = 0
    """The number of other ranks that have this group, or may have it, and serve other configs."""
    buckets_tuned: int = 0
    """The number of buckets that serve a winner."""
    set_aside: Sequence[Subject] = ()
    timings: int = 0
    """The number of timings that this rank took in its races."""
    rows_wanted: int = 0
    rows_measured: int = 0
    seconds: float = 0
    failure: str = ""
    """If this is not empty, it says why the engine could not run the group's layers."""

    @property
    def name(self) -> str:
        return group_name(self.environment, self.shape)

    @property
    def verdict(self) -> tuple[Verdict, Reason]:
        untuned = {
            Reason.UNSUPPORTED: self.why_untuned,
            Reason.FAILED: self.failure and not self.winners,
            Reason.OBSERVING: self.mode is Mode.OBSERVE,
            Reason.PIN_REFUSED: self.forecast.pin_problem,
            Reason.NOT_PINNED: self.forecast.is_unpinned,
            # A backend has nothing planned if our own kernels serve all of its buckets.
            Reason.NO_DECISION: self.planned and not self.decisions,
        }
        if reason := next((reason for reason, holds in untuned.items() if holds), None):
            return Verdict.NOT_TUNED, reason
        pin = self.forecast.pin
        is_partial = self.digest != pin.table.digest if pin else self.not_installed
        verdict = Verdict.PINNED if pin else Verdict.TUNED if self.raced else Verdict.CACHED
        return verdict, Reason.NOT_INSTALLED if is_partial else Reason.NONE

    @property
    def decided(self) -> list[int]:
        return [tokens for tokens in self.planned if tokens in self.decisions]

    @property
    def unfinished(self) -> int:
        """The number of buckets and latency rows that this start wanted and did not finish."""
        final = {tokens for tokens, decision in self.decisions.items() if decision.final}
        return len(self.wanted - final) + self.rows_wanted - self.rows_measured

    @property
    def is_tuned(self) -> bool:
        """Whether the search of every planned bucket has ended, and every winner is served."""
        final = {tokens for tokens, decision in self.decisions.items() if decision.final}
        return final.issuperset(self.planned) and not self.not_installed

    @property
    def not_installed(self) -> list[int]:
        """The buckets that have a winner, and yet are served by stock."""
        won = (t for t, d in self.decisions.items() if not d.stock_won and t <= self.max_tokens)
        return sorted(tokens for tokens in won if tokens not in self.winners)

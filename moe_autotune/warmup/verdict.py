"""The one message that says how a layer will be served."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moe_autotune.records import Bucket, Candidate, Decision
from moe_autotune.settings import Mode
from moe_autotune.store.codec import short_id

if TYPE_CHECKING:  # `show` uses this module, and must import neither torch nor numpy
    from moe_autotune.families.base import Family
    from moe_autotune.measure.adapter import Adapter
    from moe_autotune.warmup.serving import Coverage

INTERPRETER_NOTE = "timed on the Triton interpreter, which says nothing about a GPU"
_WHY_NOTHING = {
    Mode.TUNE: "no race finished; see any warning above, or raise MOE_AUTOTUNE_BUDGET",
    Mode.USE: (
        "the cache has no decision for this layer on this engine and device; "
        "start once with MOE_AUTOTUNE_MODE=tune and a cache that can be written"
    ),
}


@dataclass(frozen=True)
class Outcome:
    decisions: Mapping[int, Decision]
    installed: Mapping[int, Candidate]
    coverage: "Coverage"
    wanted: Sequence[Bucket]
    """What this start set out to race."""
    raced: Collection[int]
    unstable: Collection[int]
    """The counts whose latest result was dropped because stock's timings disagreed."""
    digest: str


@dataclass(frozen=True)
class Cost:
    timings: int
    latency_rows: int
    seconds: float

    def __str__(self) -> str:
        return (
            f"{self.timings} timings and {self.latency_rows} latency rows in {self.seconds:.1f} s"
        )


def verdict(adapter: "Adapter", mode: Mode, outcome: Outcome, cost: Cost) -> str:
    decisions = outcome.decisions
    if adapter.why_untuned:
        return f"not tuned [{adapter.shape}]: {adapter.why_untuned} ({cost})"
    if mode is Mode.OBSERVE:
        return f"not tuned [{adapter.shape}]: mode observe only counts and measures ({cost})"
    if not decisions:
        summary = f"not tuned [{adapter.shape}]: {_WHY_NOTHING[mode]}"
        return "\n".join([summary, *_what_is_left(adapter, mode, outcome)])
    planned, decided = len(outcome.coverage.planned), len(outcome.coverage.decided)
    serving = sum(outcome.installed.get(d.tokens) == d.winner for d in decisions.values())
    buckets = len({*decisions, *outcome.coverage.planned})
    summary = (
        f"{'tuned' if outcome.raced else 'cached'} [{adapter.shape}]: "
        f"{decided} of {planned} planned token counts are decided, and "
        f"{serving} of {buckets} buckets serve a winner; {cost}; table {outcome.digest}"
    )
    lines = [summary, _table(adapter.family, outcome), *_what_is_left(adapter, mode, outcome)]
    return "\n".join(lines)


def _what_is_left(adapter: "Adapter", mode: Mode, outcome: Outcome) -> list[str]:
    """A line for each reason why some token counts are not done, with what to do about it."""
    decisions, wanted = outcome.decisions, {bucket.tokens for bucket in outcome.wanted}
    undecided = {*outcome.coverage.planned} - {*decisions, *outcome.unstable}
    unfinished = {
        t for t in wanted & decisions.keys() if t not in outcome.raced or not decisions[t].final
    }
    not_installed = {
        tokens
        for tokens, d in decisions.items()
        if not d.stock_won and tokens <= adapter.max_tokens and tokens not in outcome.installed
    }
    more_time = "restart, or raise MOE_AUTOTUNE_BUDGET"
    why_not_raced = (
        "a start in mode tune would race them"
        if mode is Mode.USE
        else "they are raced once their traffic calls for it and no other replica is tuning"
    )
    reasons = {
        f"not decided at {{}} tokens; {more_time}": undecided & wanted,
        f"not decided at {{}} tokens; {why_not_raced}": undecided - wanted,
        "stock's timings were unstable at {} tokens, so those results were dropped": (
            outcome.unstable
        ),
        f"a winner is not installed at {{}} tokens; see any warning above, {more_time}": (
            not_installed
        ),
        f"a longer search may find more at {{}} tokens; {more_time}": unfinished,
    }
    return [
        line.format(", ".join(map(str, sorted(counts))))
        for line, counts in reasons.items()
        if counts
    ]


def gain_text(decision: Decision) -> str:
    """An interpreter's timings are never shown as a speed-up."""
    return "n/a" if decision.environment.interpreted else f"{decision.gain:.2f}x"


def _table(family: "Family", outcome: Outcome) -> str:
    rows: list[tuple[str, ...]] = [("tokens", "stock ms", "winner ms", "gain", "from", "winner")]
    for tokens, d in sorted(outcome.decisions.items()):
        winner = "stock" if d.stock_won else f"{short_id(d.winner)} {family.label(d.winner)}"
        if not d.stock_won and outcome.installed.get(tokens) != d.winner:
            winner += " (not installed)"
        source = "race" if tokens in outcome.raced else "cache"
        times = (f"{ms:.3f}" for ms in (d.stock_ms, d.winner_ms))
        rows.append((str(tokens), *times, gain_text(d), source, winner))
    lines = ["{:>6} {:>10} {:>10} {:>6}  {:<5}  {}".format(*row) for row in rows]
    interpreted = any(d.environment.interpreted for d in outcome.decisions.values())
    note = INTERPRETER_NOTE if interpreted else "gains are of the MoE layer, not of the server"
    return "\n".join([*lines, f"({note})"])

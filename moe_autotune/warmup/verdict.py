"""The one message that says how a layer will be served."""

from collections.abc import Collection, Mapping, Sequence

from moe_autotune.families.base import Family
from moe_autotune.records import Candidate, Decision

INTERPRETER_NOTE = "timed on the Triton interpreter, which says nothing about a GPU"


def decision_table(
    family: Family,
    decisions: Sequence[Decision],
    winners: Mapping[int, Candidate],
    raced: Collection[int],
) -> str:
    interpreted = any(decision.environment.interpreted for decision in decisions)
    rows: list[tuple[str, ...]] = [("tokens", "stock ms", "winner ms", "gain", "from", "winner")]
    for d in sorted(decisions, key=lambda d: d.tokens):
        winner = "stock" if d.stock_won else family.label(d.winner)
        if not d.stock_won and winners.get(d.tokens) != d.winner:
            winner += " (not installed)"
        source = "race" if d.tokens in raced else "cache"
        times = (f"{ms:.3f}" for ms in (d.stock_ms, d.winner_ms))
        rows.append((str(d.tokens), *times, gain_text(d), source, winner))
    lines = ["{:>6} {:>10} {:>10} {:>6}  {:<5}  {}".format(*row) for row in rows]
    note = INTERPRETER_NOTE if interpreted else "gains are of the MoE layer, not of the server"
    return "\n".join([*lines, f"({note})"])


def gain_text(decision: Decision) -> str:
    """An interpreter's timings are never shown as a speed-up."""
    return "n/a" if decision.environment.interpreted else f"{decision.gain:.2f}x"

"""The verdict: the one message in a server's log that says how a layer group will be served."""

import functools

from moe_autotune import log
from moe_autotune.families import label
from moe_autotune.monitor.summary import Reason, Summary
from moe_autotune.policy.pins import Pin
from moe_autotune.records import INTERPRETER_NOTE, Candidate, Decision
from moe_autotune.settings import Mode
from moe_autotune.store.codec import short_id

_MORE_BUDGET = "raise MOE_AUTOTUNE_BUDGET (for `tune`, --budget)"
_WHY_NOTHING = {
    Mode.TUNE: f"no race finished; see any warning above, or {_MORE_BUDGET}",
    Mode.USE: (
        "the cache has no decision for this layer on this engine and device; "
        "start once with MOE_AUTOTUNE_MODE=tune and a cache that can be written"
    ),
}


def log_verdict(summary: Summary, *, leads: bool) -> None:
    """The leading rank gives the verdict. Another rank logs only what it could not install."""
    if summary.failure and not summary.winners:  # The failure has had its own warning.
        return
    if leads:
        log.info(_verdict(summary))
        if summary.replaces_default:
            log.info(
                f'the engine\'s "Using default MoE config" is out of date for [{summary.name}]: '
                f"our winners replace that default at {len(summary.winners)} of "
                f"{summary.max_tokens} token counts"
            )
    elif summary.not_installed:
        log.warn_once(f"this rank did not install the winners at {summary.not_installed} tokens")


def gain_text(decision: Decision) -> str:
    """Returns the gain as text, or "n/a", since an interpreter's timings show no speed-up."""
    return "n/a" if decision.environment.interpreted else f"{decision.gain:.2f}x"


@functools.cache
def label_with_id(candidate: Candidate) -> str:
    """Returns the id by which an operator can ban the candidate, and then its label."""
    return f"{short_id(candidate)} {label(candidate)}"


def _verdict(summary: Summary) -> str:
    name, decisions = summary.name, summary.decisions
    cost = f"{summary.timings} timings and {summary.rows_measured} latency rows"
    cost += f" in {summary.seconds:.1f} s"
    verdict, reason = summary.verdict
    whys = {
        Reason.UNSUPPORTED: f"{summary.why_untuned} ({cost})",
        Reason.OBSERVING: f"mode observe only counts and measures ({cost})",
        Reason.PIN_REFUSED: "it has no pinned table that can be served",
        Reason.NOT_PINNED: "the pin names no table of theirs, so the backend serves alone",
    }
    if reason in whys:
        return f"{verdict} [{name}]: {whys[reason]}"
    if pin := summary.forecast.pin:
        return _pinned(summary, pin)
    if (crash := summary.forecast.halted_by) and not decisions:
        return f"{verdict} [{name}]: a start with one of them {crash.outcome}"
    if not (summary.planned or decisions):
        covered = "our kernels serve every planned token count"
        return f"{verdict} [{name}]: {covered}; {cost}; table {summary.digest}"
    if reason is Reason.NO_DECISION:
        return "\n".join([f"{verdict} [{name}]: {_WHY_NOTHING[summary.mode]}", *_left(summary)])
    serving = sum(summary.winners.get(tokens) == d for tokens, d in decisions.items())
    headline = (
        f"{verdict} [{name}]: "
        f"{len(summary.decided)} of {len(summary.planned)} planned token counts are decided, and "
        f"{serving} of {len({*decisions, *summary.planned})} buckets serve a winner; "
        f"{cost}; table {summary.digest}"
    )
    return "\n".join([headline, _table(summary), *_left(summary)])


def _pinned(summary: Summary, pin: Pin) -> str:
    headline = f"pinned [{summary.name}] in {summary.seconds:.1f} s; table {summary.digest}"
    if summary.digest == pin.table.digest:
        return f"{headline}\ntokens: id config\n{pin.table.text}"
    cause = "the server's largest batch or its stock has changed since"
    reached = [each for each in pin.ranges if each.low <= summary.max_tokens]
    if left_out := sorted({*reached} - {*summary.winners.values()}):
        counts = ", ".join(f"{each.low}-{each.high}" for each in left_out)
        cause = (
            f"stock is served at {counts} tokens, where the winner is banned, rejected, set "
            "aside, stock by now, or was not compiled within MOE_AUTOTUNE_BUDGET"
        )
    digest = pin.table.digest
    log.warn_once(f"[{summary.name}] does not serve all of the pinned table {digest}: {cause}")
    return headline


def _left(summary: Summary) -> list[str]:
    """Returns a line for each reason why some token counts are not done, with what to do."""
    decisions, wanted = summary.decisions, summary.wanted
    undecided = {*summary.planned} - {*decisions, *summary.unstable}
    unfinished = {
        t for t in wanted & decisions.keys() if t not in summary.raced or not decisions[t].final
    }
    more_time = f"restart, or {_MORE_BUDGET}"
    why_not_raced = (
        "a start in mode tune would race them"
        if summary.mode is Mode.USE
        else "they are raced once their traffic calls for it and no other replica is tuning"
    )
    reasons = {
        f"not decided at {{}} tokens; {more_time}": undecided & wanted,
        f"not decided at {{}} tokens; {why_not_raced}": undecided - wanted,
        "stock's timings were unstable at {} tokens, so those results were dropped": (
            summary.unstable
        ),
        f"a winner is not installed at {{}} tokens; see any warning above, {more_time}": (
            summary.not_installed
        ),
        f"a longer search may find more at {{}} tokens; {more_time}": unfinished,
    }
    return [
        line.format(", ".join(map(str, sorted(counts))))
        for line, counts in reasons.items()
        if counts
    ]


def _table(summary: Summary) -> str:
    rows: list[tuple[str, ...]] = [("tokens", "stock ms", "winner ms", "gain", "from", "winner")]
    for tokens, d in sorted(summary.decisions.items()):
        winner = "stock" if d.stock_won else label_with_id(d.winner)
        if not d.stock_won and summary.winners.get(tokens) != d:
            winner += " (not installed)"
        if d.spread is False:
            winner += " (a faster one loses when tokens share their experts)"
        source = "race" if tokens in summary.raced else "cache"
        times = (f"{ms:.3f}" for ms in (d.stock_ms, d.winner_ms))
        rows.append((str(tokens), *times, gain_text(d), source, winner))
    lines = ["{:>6} {:>10} {:>10} {:>6}  {:<5}  {}".format(*row) for row in rows]
    on_gpu = not summary.environment.interpreted
    note = "gains are of the MoE layer, not of the server" if on_gpu else INTERPRETER_NOTE
    return "\n".join([*lines, f"({note})"])

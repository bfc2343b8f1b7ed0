"""The last step of a start: measure latency rows for what is now served, where none are cached."""

import time
from collections.abc import Sequence

from moe_autotune import log
from moe_autotune.engine.own_group import as_own
from moe_autotune.errors import CacheError, CaptureError, describe
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.latency import profile_latency_ms
from moe_autotune.measure.routing import POWER_LAWS
from moe_autotune.policy.bans import measurements
from moe_autotune.policy.buckets import TOKEN_GRID
from moe_autotune.policy.observed import OBSERVED
from moe_autotune.records import Candidate, Decision, Measurement, after
from moe_autotune.settings import Mode
from moe_autotune.warmup.group import Context, GroupState
from moe_autotune.warmup.install import wait_until_built
from moe_autotune.warmup.team import Team

Point = tuple[int, str]
"""A token count and a routing distribution."""


def profile(team: Team, context: Context) -> None:
    """Measure the missing rows. The installed winners stay, whatever happens in this step."""
    try:
        for group in team.led:
            # A paused winner's rows must stay, as it will be served again.
            may_measure = group.mode is not Mode.USE and not group.forecast.paused
            if may_measure and group.adapter.runs_alone and not group.runner.failure:
                missing = _missing_points(group, context)
                group.summary.rows_wanted = len(missing)
                steady = [point for point in missing if point[0] not in group.summary.unstable]
                _measure(group, [] if group.device_is_busy else steady, context)
    except (CaptureError, CacheError) as error:
        log.warn_once(f"measuring no more latency rows: {describe(error)}")


def _missing_points(group: GroupState, context: Context) -> list[Point]:
    """Returns the points that need a new row.

    A cached row of a candidate that is no longer served is withdrawn here, so that it is not
    exported even if there is no time to measure its replacement.
    """
    summary, runner, tuned = group.summary, group.runner, group.mode is Mode.TUNE
    cached = measurements(group.cache, *group.scope)
    group.row_dates = {(m.tuned, m.tokens, m.distribution): m.at for m in cached}
    known = {
        (m.tokens, m.distribution): m.candidate
        for m in cached
        if m.tuned == tuned and m.latency_ms is not None
        # A change in routing may be why this count was raced again, so its observed row is stale.
        if not (m.distribution == OBSERVED and m.tokens in summary.raced)
    }
    # The servers of another workload may serve other winners, and their rows must stay.
    elsewhere = [
        d
        for d in group.cache.read(Decision, *group.scope)
        if tuned and d.workload != context.settings.workload
        if runner.rules.may_run(d.winner, d.tokens)
    ]
    counts = sorted(t for t in {*TOKEN_GRID, *group.decisions} if t <= group.adapter.max_tokens)
    points = [(tokens, distribution) for tokens in counts for distribution in POWER_LAWS]
    points += [(tokens, OBSERVED) for tokens in counts if runner.observed.at(tokens)]
    if as_own(group.adapter):  # A count that stays on the backend has its row in that group.
        points = [point for point in points if point in known or point[0] in summary.winners]
    missing = [
        (tokens, distribution)
        for tokens, distribution in points
        if (measured := known.get((tokens, distribution))) != _served(group, tokens)
        and not any(d.winner == measured and d.low <= tokens <= d.high for d in elsewhere)
    ]
    context.writer.add(_row(group, *point, None) for point in missing if point in known)
    if as_own(group.adapter):
        missing = [point for point in missing if point[0] in summary.winners]
    if tuned and group.forecast.settled and not summary.wanted:
        # A settled group measures nothing more, except its first rows on observed routing.
        is_first = not any(row.distribution == OBSERVED for row in cached)
        return [point for point in missing if is_first and point[1] == OBSERVED]
    return missing


def _measure(group: GroupState, points: Sequence[Point], context: Context) -> None:
    runner, deadline = group.runner, context.budget.end
    for tokens, _ in points:
        if not deadline.passed:
            runner.prepare(_served(group, tokens), tokens, Priority.SERVING)
    for tokens, distribution in points:
        candidate = _served(group, tokens)
        if wait_until_built(runner, candidate, tokens, deadline) and (
            latency_ms := profile_latency_ms(runner, candidate, tokens, distribution)
        ):
            context.writer.add([_row(group, tokens, distribution, latency_ms)])
            group.summary.rows_measured += 1
            context.server.progress("measuring", group.summary.rows_measured, len(points))


def _served(group: GroupState, tokens: int) -> Candidate:
    decision = group.summary.winners.get(tokens)
    return decision.winner if decision else group.adapter.stock(tokens)


def _row(
    group: GroupState, tokens: int, distribution: str, latency_ms: float | None
) -> Measurement:
    tuned, served = group.mode is Mode.TUNE, _served(group, tokens)
    key, source = (tuned, tokens, distribution), group.adapter.kernel_source
    if (own := as_own(group.adapter)) and tokens in group.summary.winners:
        source = own.source_of(served.family)
    group.row_dates[key] = at = after(time.time(), [group.row_dates.get(key, 0)])
    return Measurement(*group.scope, tuned, tokens, distribution, served, source, latency_ms, at)

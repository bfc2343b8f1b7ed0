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
from moe_autotune.warmup.install import wait_until_built
from moe_autotune.warmup.team import Team
from moe_autotune.warmup.tuning import Context, Tuning

Point = tuple[int, str]
"""A token count and a routing distribution."""


def profile(team: Team, context: Context) -> None:
    """Measure the missing rows. The installed winners stay, whatever happens in this step."""
    try:
        for tuning in team.led:
            # A paused winner's rows must stay, as it will be served again.
            may_measure = tuning.mode is not Mode.USE and not tuning.forecast.paused
            if may_measure and tuning.group.runs_alone and not tuning.runner.failure:
                missing = _missing_points(tuning, context)
                tuning.summary.rows_wanted = len(missing)
                steady = [point for point in missing if point[0] not in tuning.summary.unstable]
                _measure(tuning, [] if tuning.device_is_busy else steady, context)
    except (CaptureError, CacheError) as error:
        log.warn_once(f"measuring no more latency rows: {describe(error)}")


def _missing_points(tuning: Tuning, context: Context) -> list[Point]:
    """Returns the points that need a new row.

    A cached row of a candidate that is no longer served is withdrawn here, so that it is not
    exported even if there is no time to measure its replacement.
    """
    summary, runner, tuned = tuning.summary, tuning.runner, tuning.mode is Mode.TUNE
    cached = measurements(tuning.cache, *tuning.scope)
    tuning.row_dates = {(m.tuned, m.tokens, m.distribution): m.at for m in cached}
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
        for d in tuning.cache.read(Decision, *tuning.scope)
        if tuned and d.workload != context.settings.workload
        if runner.rules.may_run(d.winner, d.tokens)
    ]
    counts = sorted(t for t in {*TOKEN_GRID, *tuning.decisions} if t <= tuning.group.max_tokens)
    points = [(tokens, distribution) for tokens in counts for distribution in POWER_LAWS]
    points += [(tokens, OBSERVED) for tokens in counts if runner.observed.at(tokens)]
    if as_own(tuning.group):  # A count that stays on the backend has its row in that group.
        points = [point for point in points if point in known or point[0] in summary.winners]
    missing = [
        (tokens, distribution)
        for tokens, distribution in points
        if (measured := known.get((tokens, distribution))) != _served(tuning, tokens)
        and not any(d.winner == measured and d.low <= tokens <= d.high for d in elsewhere)
    ]
    context.writer.add(_row(tuning, *point, None) for point in missing if point in known)
    if as_own(tuning.group):
        missing = [point for point in missing if point[0] in summary.winners]
    if tuned and tuning.forecast.settled and not summary.wanted:
        # A settled group measures nothing more, except its first rows on observed routing.
        is_first = not any(row.distribution == OBSERVED for row in cached)
        return [point for point in missing if is_first and point[1] == OBSERVED]
    return missing


def _measure(tuning: Tuning, points: Sequence[Point], context: Context) -> None:
    runner, deadline = tuning.runner, context.budget.end
    for tokens, _ in points:
        if not deadline.passed:
            runner.prepare(_served(tuning, tokens), tokens, Priority.SERVING)
    for tokens, distribution in points:
        candidate = _served(tuning, tokens)
        if wait_until_built(runner, candidate, tokens, deadline) and (
            latency_ms := profile_latency_ms(runner, candidate, tokens, distribution)
        ):
            context.writer.add([_row(tuning, tokens, distribution, latency_ms)])
            tuning.summary.rows_measured += 1
            context.server.progress("measuring", tuning.summary.rows_measured, len(points))


def _served(tuning: Tuning, tokens: int) -> Candidate:
    decision = tuning.summary.winners.get(tokens)
    return decision.winner if decision else tuning.group.stock(tokens)


def _row(tuning: Tuning, tokens: int, distribution: str, latency_ms: float | None) -> Measurement:
    tuned, served = tuning.mode is Mode.TUNE, _served(tuning, tokens)
    key, source = (tuned, tokens, distribution), tuning.group.kernel_source
    if (own := as_own(tuning.group)) and tokens in tuning.summary.winners:
        source = own.source_of(served.family)
    tuning.row_dates[key] = at = after(time.time(), [tuning.row_dates.get(key, 0)])
    return Measurement(*tuning.scope, tuned, tokens, distribution, served, source, latency_ms, at)

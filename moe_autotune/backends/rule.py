"""Which backend a server should take, given the curves of one backend race and its traffic."""

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.backends.swaps import why_other_arithmetic
from moe_autotune.policy.traffic import step_cost
from moe_autotune.records import DEFAULT_BACKEND, BackendCurve

LEAST_GAIN = 1.03
MOST_GROWTH = 0.005
"""The share of the device's memory by which a choice may shrink the KV cache."""
DEFAULT_UNTUNED = "the default was timed before its own tuning was finished; race again"
"""The problem of every rival in such a race. A server would go on to tune the default."""
_MOST_DECODE_TOKENS = 256
_FEW_REQUESTS = 64
"""A limit of this many requests at once is below the engines' defaults, and marks a chat pool."""
_REACH = 2
"""A curve is trusted up to this factor beyond its smallest and its largest token count."""
_MOST_UNCOVERED = 0.1
"""The share of the MoE time that may lie beyond that reach."""

Steps = Mapping[int, float]
"""The number of steps, by token count."""


@dataclass(frozen=True)
class Standing:
    """How one backend does against the default."""

    curve: BackendCurve
    gain: float | None
    """The default's traffic-weighted time over this backend's, or None if it has no times."""
    growth_mib: float
    """How much more memory than the default it takes, at the largest batch."""
    objection: str
    """Why it is not advised. It is empty for the default, and for those that may be."""


@dataclass(frozen=True)
class Choice:
    """The backends of one race, with the default first, and the one to serve on."""

    standings: Sequence[Standing]
    chosen: Standing
    has_traffic: bool
    """If it is False, each measured token count was given an equal share of the MoE time."""
    requests: int = 0
    """If it is not 0, only the token counts up to this one were."""

    @property
    def basis(self) -> str:
        if self.has_traffic:
            return "on this workload's traffic"
        return f"at 1 to {self.requests} requests" if self.requests else "over all token counts"

    @property
    def default(self) -> Standing:
        return self.standings[0]

    @property
    def keeps_default(self) -> bool:
        return self.chosen is self.default


def choose(
    curves: Sequence[BackendCurve],
    steps: Steps,
    why_never: Callable[[BackendCurve, BackendCurve], str],
    largest_batch: int = 0,
    requests: int = 0,
) -> Choice:
    """`curves` must include the default's, with its times. `why_never` holds the engine's rules.

    `largest_batch` and `requests` are the server's, as in `Deployment`.
    """
    default = next(curve for curve in curves if curve.backend == DEFAULT_BACKEND)
    largest = largest_batch or max(default.tokens + default.memory_tokens)
    requests = min(requests, largest) if requests <= _FEW_REQUESTS and not steps else 0
    counts = sorted({min(tokens, requests or largest) for tokens in default.tokens})
    standings = [Standing(default, 1.0, 0.0, "")]
    for rival in sorted(set(curves) - {default}, key=lambda curve: curve.backend):
        if not has_times(rival):
            standings.append(Standing(rival, None, 0.0, rival.problem or "it has no times"))
            continue
        gain = _gain(default, rival, steps or _equal_shares(default, counts))
        growth_mib = _growth_mib(default, rival, largest)
        objection = (
            why_other_arithmetic(default, rival)
            or why_never(default, rival)
            or rival.problem
            or _why_too_large(growth_mib, default.device_mib, largest)
            or _why_too_slow(gain)
        )
        if steps:
            objection = objection or _why_uncovered(rival, steps)
        else:
            objection = objection or _why_traffic_decides(
                default, rival, counts, requests or largest
            )
        standings.append(Standing(rival, gain, growth_mib or 0, objection))
    permitted = (standing for standing in standings if not standing.objection)
    fastest = max(permitted, key=lambda standing: standing.gain or 0)
    return Choice(standings, fastest, bool(steps), requests)


def with_problem(race: Sequence[BackendCurve], problem: str) -> list[BackendCurve]:
    """Returns the race with a problem of the whole held against each rival that has no other."""
    return [race[0], *(dataclasses.replace(c, problem=c.problem or problem) for c in race[1:])]


def has_times(curve: BackendCurve) -> bool:
    """Whether the curve has a time for each of its token counts, which must be in order."""
    return _is_series(curve.tokens, curve.nanoseconds) and min(curve.nanoseconds) > 0


def latency_ms(curve: BackendCurve, tokens: int) -> float:
    """Interpolate linearly. Beyond the curve's ends, follow the layer's rough cost."""
    counts, times = curve.tokens, curve.nanoseconds
    if not counts[0] < tokens < counts[-1]:
        end = 0 if tokens <= counts[0] else -1
        return (
            times[end] / 1e6 * step_cost(curve.shape, tokens) / step_cost(curve.shape, counts[end])
        )
    return _interpolated(counts, times, tokens) / 1e6


def _is_series(counts: Sequence[int], values: Sequence[int]) -> bool:
    in_order = list(counts) == sorted(set(counts))
    return in_order and len(counts) == len(values) > 0 and counts[0] > 0


def _interpolated(counts: Sequence[int], values: Sequence[float], tokens: int) -> float:
    """It takes at least two counts. Beyond them, the nearest line is continued."""
    high = bisect.bisect_left(counts, tokens, 1, len(counts) - 1)
    share = (tokens - counts[high - 1]) / (counts[high] - counts[high - 1])
    return values[high - 1] + share * (values[high] - values[high - 1])


def _total_ms(curve: BackendCurve, steps: Steps) -> float:
    return sum(count * latency_ms(curve, tokens) for tokens, count in steps.items())


def _gain(default: BackendCurve, rival: BackendCurve, steps: Steps) -> float:
    return _total_ms(default, steps) / _total_ms(rival, steps)


def _equal_shares(default: BackendCurve, counts: Sequence[int]) -> Steps:
    return {tokens: 1 / latency_ms(default, tokens) for tokens in counts}


def _growth_mib(default: BackendCurve, rival: BackendCurve, largest_batch: int) -> float | None:
    """Beyond the batch sizes that were measured, the growth is never taken to shrink."""
    counts = default.memory_tokens
    is_whole = all(_is_series(counts, curve.memory_kib) for curve in (default, rival))
    if not (is_whole and counts == rival.memory_tokens):
        return None
    growths = [(a - b) / 1024 for a, b in zip(rival.memory_kib, default.memory_kib, strict=True)]
    if len(counts) == 1:
        return growths[0] if largest_batch <= counts[0] else None
    growth = _interpolated(counts, growths, max(largest_batch, counts[0]))
    return max(growth, growths[-1]) if largest_batch > counts[-1] else growth


def _why_too_large(growth_mib: float | None, device_mib: float, largest_batch: int) -> str:
    if growth_mib is None:
        return f"its memory at {largest_batch} tokens is not known; race again"
    if growth_mib <= 0 or growth_mib < MOST_GROWTH * device_mib:
        return ""
    return (
        f"it takes {growth_mib:.0f} MiB more at {largest_batch} tokens, "
        f"which is over {MOST_GROWTH:.1%} of the device"
    )


def _why_too_slow(gain: float) -> str:
    if gain < 1:
        return "it is slower than the default"
    return f"it gains less than {LEAST_GAIN - 1:.0%}" if gain < LEAST_GAIN else ""


def _why_uncovered(rival: BackendCurve, steps: Steps) -> str:
    low, high = rival.tokens[0], rival.tokens[-1]
    beyond = {t: count for t, count in steps.items() if not low / _REACH <= t <= high * _REACH}
    if _total_ms(rival, beyond) <= _MOST_UNCOVERED * _total_ms(rival, steps):
        return ""
    return f"it was timed only from {low} to {high} tokens, and the traffic lies elsewhere"


def _why_traffic_decides(
    default: BackendCurve, rival: BackendCurve, counts: Sequence[int], largest_batch: int
) -> str:
    """A server with unknown traffic may do only decode or only prefill, so neither may lose."""
    low, high = rival.tokens[0], rival.tokens[-1]
    if low > _REACH or high * _REACH < largest_batch:
        return (
            f"it was timed only from {low} to {high} tokens, a batch may have from 1 to "
            f"{largest_batch}, and no traffic has been counted yet"
        )
    decode = [tokens for tokens in counts if tokens <= _MOST_DECODE_TOKENS]
    for name, part in (("decode", decode), ("prefill", counts[len(decode) :])):
        if part and _gain(default, rival, _equal_shares(default, part)) < 1:
            return f"it is slower at {name}, and no traffic has been counted yet"
    return ""

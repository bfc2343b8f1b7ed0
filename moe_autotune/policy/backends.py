"""Which backend a server should take, given the curves of one backend race and its traffic."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.policy.swaps import why_other_arithmetic
from moe_autotune.policy.traffic import step_cost
from moe_autotune.records import DEFAULT_BACKEND, BackendCurve

LEAST_GAIN = 1.03
MOST_GROWTH = 0.005
"""The share of the device's memory by which a choice may shrink the KV cache."""
_MOST_DECODE_TOKENS = 256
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
    objection: str
    """Why a server would not take it. It is empty for the default, and for those it may take."""


@dataclass(frozen=True)
class Choice:
    """The backends of one race, with the default first, and the one to serve on."""

    standings: Sequence[Standing]
    chosen: Standing
    has_traffic: bool
    """If it is False, every measured token count was given an equal share of the MoE time."""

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
) -> Choice:
    """`curves` must include the default's, with its times. `why_never` holds the engine's rules."""
    default = next(curve for curve in curves if curve.backend == DEFAULT_BACKEND)
    standings = [Standing(default, 1.0, 0.0, "")]
    for rival in sorted(set(curves) - {default}, key=lambda curve: curve.backend):
        if not has_times(rival):
            standings.append(Standing(rival, None, 0.0, rival.problem or "it has no times"))
            continue
        gain = _gain(default, rival, steps or _equal_shares(default, default.tokens))
        growth_mib = rival.memory_mib - default.memory_mib
        objection = (
            why_other_arithmetic(default, rival)
            or why_never(default, rival)
            or rival.problem
            or _why_too_large(growth_mib, default.device_mib)
            or (f"it gains less than {LEAST_GAIN - 1:.0%}" if gain < LEAST_GAIN else "")
            or (_why_uncovered(rival, steps) if steps else _why_traffic_decides(default, rival))
        )
        standings.append(Standing(rival, gain, growth_mib, objection))
    permitted = (standing for standing in standings if not standing.objection)
    return Choice(standings, max(permitted, key=lambda standing: standing.gain or 0), bool(steps))


def has_times(curve: BackendCurve) -> bool:
    """Whether the curve has a time for each of its token counts, which must be in order."""
    tokens, times = curve.tokens, curve.nanoseconds
    in_order = list(tokens) == sorted(set(tokens))
    return in_order and len(tokens) == len(times) > 0 and min(*tokens, *times) > 0


def latency_ms(curve: BackendCurve, tokens: int) -> float:
    """Interpolate linearly. Beyond the curve's ends, follow the layer's rough cost."""
    counts, times = curve.tokens, curve.nanoseconds
    if not counts[0] < tokens < counts[-1]:
        end = 0 if tokens <= counts[0] else -1
        return (
            times[end] / 1e6 * step_cost(curve.shape, tokens) / step_cost(curve.shape, counts[end])
        )
    high = bisect.bisect_left(counts, tokens)
    share = (tokens - counts[high - 1]) / (counts[high] - counts[high - 1])
    return (times[high - 1] + share * (times[high] - times[high - 1])) / 1e6


def _total_ms(curve: BackendCurve, steps: Steps) -> float:
    return sum(count * latency_ms(curve, tokens) for tokens, count in steps.items())


def _gain(default: BackendCurve, rival: BackendCurve, steps: Steps) -> float:
    return _total_ms(default, steps) / _total_ms(rival, steps)


def _equal_shares(default: BackendCurve, counts: Sequence[int]) -> Steps:
    return {tokens: 1 / latency_ms(default, tokens) for tokens in counts}


def _why_too_large(growth_mib: float, device_mib: float) -> str:
    if growth_mib <= 0 or growth_mib < MOST_GROWTH * device_mib:
        return ""
    return f"it takes {growth_mib:.0f} MiB more, which is over {MOST_GROWTH:.1%} of the device"


def _why_uncovered(rival: BackendCurve, steps: Steps) -> str:
    low, high = rival.tokens[0], rival.tokens[-1]
    beyond = {t: count for t, count in steps.items() if not low / _REACH <= t <= high * _REACH}
    if _total_ms(rival, beyond) <= _MOST_UNCOVERED * _total_ms(rival, steps):
        return ""
    return f"it was timed only from {low} to {high} tokens, and the traffic lies elsewhere"


def _why_traffic_decides(default: BackendCurve, rival: BackendCurve) -> str:
    """A server with unknown traffic may do only decode or only prefill, so neither may lose."""
    decode = [tokens for tokens in default.tokens if tokens <= _MOST_DECODE_TOKENS]
    for name, counts in (("decode", decode), ("prefill", default.tokens[len(decode) :])):
        if counts and _gain(default, rival, _equal_shares(default, counts)) < 1:
            return f"it is slower at {name}, and no traffic has been counted yet"
    return ""

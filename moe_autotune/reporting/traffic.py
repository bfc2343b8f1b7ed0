"""What a cache says of one workload on one shape: its steps, their dates and the experts' load."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moe_autotune.policy.observed import Observed
from moe_autotune.policy.traffic import fade, step_cost, summarize
from moe_autotune.records import ImportedTraffic, LayerShape, Routing, Traffic
from moe_autotune.reporting.labels import date_text

DIGITS = 6
"""Traffic fades by the second. Rounding keeps that from changing the last digits of its shares."""
_LOAD_CURVES = 4


class Shares(NamedTuple):
    """A part of the traffic, as its share of the steps and its share of the MoE time."""

    steps: float
    time: float

    def rounded(self) -> "Shares":
        return Shares(round(self.steps, DIGITS), round(self.time, DIGITS))


@dataclass(frozen=True)
class Workload:
    """Traffic has no environment, so every environment of a shape shares this."""

    tokens: list[int]
    """The token counts that have steps, in rising order."""
    steps: list[float]
    costs: list[float]
    """The estimated MoE time of each token count's steps."""
    data: dict[str, Any]
    """The dates and the experts' loads, for the page."""

    def shares(self, low: int, high: int) -> Shares:
        """Returns the shares of the steps and of the MoE time from `low` to `high` tokens."""
        part = slice(bisect.bisect_left(self.tokens, low), bisect.bisect_right(self.tokens, high))
        steps, costs = self._totals
        return Shares(sum(self.steps[part]) / steps, sum(self.costs[part]) / costs)

    @functools.cached_property
    def _totals(self) -> tuple[float, float]:
        return sum(self.steps), sum(self.costs)


def workload_of(
    shape: LayerShape,
    traffic: Sequence[Traffic | ImportedTraffic],
    routing: Sequence[Routing],
    now: float,
) -> Workload:
    steps = {tokens: load.steps for tokens, load in summarize(traffic, now).items()}
    costs = {tokens: count * step_cost(shape, tokens) for tokens, count in steps.items()}
    with_steps = [each for each in traffic if each.counts]
    data = {
        "counted": _dates([each.at for each in with_steps if fade(each.at, now)]),
        "expired": _dates([each.at for each in with_steps if not fade(each.at, now)]),
        "routing_expired": _dates([each.at for each in routing if not fade(each.at, now)]),
        "loads": _loads(Observed(shape, routing, now), costs) if routing else [],
    }
    return Workload(list(steps), list(steps.values()), list(costs.values()), data)


def _dates(times: list[float]) -> str:
    """Returns the first and the last day as text, or "" if there are none."""
    days = [date_text(at) or "an unknown day" for at in (min(times), max(times))] if times else []
    return " to ".join(dict.fromkeys(days))


def _loads(observed: Observed, costs: dict[int, float]) -> list[dict[str, Any]]:
    """Returns the experts' loads at the token counts that take the most time."""
    loads: list[dict[str, Any]] = []
    for tokens in sorted(costs, key=lambda tokens: -costs[tokens]):
        if len(loads) < _LOAD_CURVES and (skew := observed.at(tokens)):
            rows = [round(load, 3) for load in skew.loads]
            loads.append({"tokens": tokens, "active": round(skew.active, 1), "rows": rows})
    return sorted(loads, key=lambda load: load["tokens"])

"""What a cache says of one workload on one shape: its steps, their dates and the experts' load."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moe_autotune.policy.observed import Observed
from moe_autotune.policy.traffic import fade, step_cost, summarize
from moe_autotune.records import ImportedTraffic, LayerShape, Routing, Traffic
from moe_autotune.reporting.labels import date_text

_LOAD_CURVES = 4


@dataclass(frozen=True)
class Workload:
    """Traffic has no environment, so every environment of a shape shares this."""

    step_shares: dict[int, float]
    time_shares: dict[int, float]
    """This and `step_shares` are by token count, and add up to 1 unless they are empty."""
    data: dict[str, Any]
    """The dates and the experts' loads, for the page."""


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
    return Workload(_shares(steps), _shares(costs), data)


def _shares(values: dict[int, float]) -> dict[int, float]:
    whole = sum(values.values())
    return {tokens: value / whole for tokens, value in values.items()}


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

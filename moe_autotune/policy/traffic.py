"""Saved step counts, summed over writers and faded by age."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moe_autotune.records import (
    DAY_S,
    RETENTION_S,
    ImportedTraffic,
    LayerShape,
    Traffic,
)

if TYPE_CHECKING:
    from moe_autotune.store.cache import Cache

HALF_LIFE_S = 7 * DAY_S
_ROWS_PER_WEIGHT_READ = 256
"""About the rows that an expert multiplies in the time its weights take to read (A100 to H100)."""


@dataclass(frozen=True)
class Load:
    """The steps in which the kernel saw one token count."""

    steps: float
    real_tokens: float
    """The mean number of real tokens in those steps. The rest were padding."""


def fade(at: float, now: float) -> float:
    """Returns the weight of a record made at `at`: it halves weekly, and is 0 once it expires."""
    age_s = max(0.0, now - at)
    return 0.5 ** (age_s / HALF_LIFE_S) if age_s <= RETENTION_S else 0


def summarize(records: Iterable[Traffic | ImportedTraffic], now: float) -> dict[int, Load]:
    steps: dict[int, float] = defaultdict(float)
    real: dict[int, float] = defaultdict(float)
    for traffic in records:
        if weight := fade(traffic.at, now):
            for real_tokens, tokens, count in traffic.counts:
                steps[tokens] += weight * count
                real[tokens] += weight * count * real_tokens
    return {tokens: Load(steps[tokens], real[tokens] / steps[tokens]) for tokens in sorted(steps)}


def traffic_of(
    cache: "Cache", shape: LayerShape, workload: str, now: float, *, with_imported: bool = True
) -> dict[int, Load]:
    """Returns, by token count, the traffic that was counted or imported for this workload."""
    imported = [t for t in cache.read(ImportedTraffic) if t.name == workload and t.fits(shape)]
    counted = [t for t in cache.read(Traffic, shape=shape) if t.name == workload]
    return summarize([*counted, *imported] if with_imported else counted, now)


def step_cost(shape: LayerShape, tokens: int) -> float:
    """Returns a step's rough MoE time, in reads of one expert's weights. Only ratios are used."""
    rows = tokens * shape.topk / shape.ep_size
    return shape.active_experts(tokens) + rows / _ROWS_PER_WEIGHT_READ


def roofline_cost(shape: LayerShape, tokens: int) -> float:
    """Returns `step_cost` for an ideal kernel, whose reading and arithmetic overlap entirely."""
    reading = shape.active_experts(tokens)
    return max(reading, step_cost(shape, tokens) - reading)

"""What a cache says of each layer group: its winners, its traffic and its experts' load."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_autotune.kernels import label
from moe_autotune.monitor.verdict import gain_text
from moe_autotune.offline.next_start import served_next
from moe_autotune.policy.observed import PLACES, Observed
from moe_autotune.policy.traffic import step_cost, traffic_of, weighted_gain
from moe_autotune.records import (
    Decision,
    Environment,
    LayerShape,
    Measurement,
    ModelName,
    Routing,
    Traffic,
)
from moe_autotune.reporting.roofline import roofline_ms
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id

_LOAD_CURVES = 4


def layers_of(cache: Cache, path: Path) -> Iterator[dict[str, Any]]:
    """Yields the report's data for each layer group and workload, the latest first."""
    decisions, traffic = cache.read(Decision), cache.read(Traffic)
    timed: list[Decision | Measurement] = [*decisions, *cache.read(Measurement)]
    scopes: dict[tuple[Environment | None, LayerShape], None] = dict.fromkeys(
        (each.environment, each.shape) for each in sorted(timed, key=lambda each: -each.at)
    )
    shapes = {shape for _, shape in scopes}
    scopes |= dict.fromkeys((None, t.shape) for t in traffic if t.shape not in shapes)
    for where, shape in scopes:
        workloads = {t.name for t in traffic if t.shape == shape}
        workloads |= {d.workload for d in decisions if (d.environment, d.shape) == (where, shape)}
        for workload in sorted(workloads):
            yield _group(cache, path, where, shape, workload)


def _group(
    cache: Cache, path: Path, where: Environment | None, shape: LayerShape, workload: str
) -> dict[str, Any]:
    served = served_next(cache, path, where, shape, workload) if where else None
    decisions = list(served.decisions.values()) if served else []
    steps = {t: load.steps for t, load in traffic_of(cache, shape, workload, time.time()).items()}
    winners = served.winners(steps) if served else {}
    costs = {tokens: count * step_cost(shape, tokens) for tokens, count in steps.items()}
    whole = sum(costs.values())
    on_gpu = where is not None and not where.interpreted
    models = ", ".join(model.name for model in cache.read(ModelName, shape=shape))
    source = f"{where.engine} {where.engine_version} on {where.device}" if where else "not timed"
    return {
        "title": f"{models or shape}: {source}"
        + f" ({workload})" * (workload != Settings.workload),
        "about": f"{shape}; {source}" + (f", Triton {where.triton_version}" if where else ""),
        "interpreted": where is not None and where.interpreted,
        "gain": weighted_gain(shape, steps, winners) if on_gpu and steps and decisions else None,
        "best": max((d.gain for d in decisions), default=None) if on_gpu else None,
        "tuned_share": sum(costs[t] for t in costs if t in winners) / whole if steps else None,
        "decisions": [_decision(decision) for decision in decisions],
        "traffic": [
            {"tokens": t, "steps": n / sum(steps.values()), "time": costs[t] / whole}
            for t, n in steps.items()
        ],
        "loads": _loads(cache, shape, workload, sorted(costs, key=lambda tokens: -costs[tokens])),
    }


def _decision(d: Decision) -> dict[str, Any]:
    active = d.active_experts or d.shape.active_experts(d.real_tokens)
    return {
        "tokens": d.tokens,
        "stock_ms": d.stock_ms,
        "winner_ms": d.winner_ms,
        "roofline_ms": roofline_ms(d.environment.device, d.shape, d.real_tokens, active),
        "gain": gain_text(d),
        "id": "" if d.stock_won else short_id(d.winner),
        "winner": ("stock" if d.stock_won else label(d.winner)) + " (so far)" * (not d.final),
        "stock": label(d.stock),
    }


def _loads(cache: Cache, shape: LayerShape, name: str, heaviest: list[int]) -> list[dict[str, Any]]:
    records = (r for r in cache.read(Routing, shape=shape) if r.name == name)
    observed = Observed(shape, records, time.time())
    skews = [(tokens, skew) for tokens in heaviest if (skew := observed.at(tokens))]
    return [
        {"tokens": t, "places": [1 + p * (skew.active - 1) for p in PLACES], "rows": skew.loads}
        for t, skew in sorted(skews[:_LOAD_CURVES], key=lambda pair: pair[0])
    ]

"""What a cache holds, as `show` gives it."""

import dataclasses
import functools
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from moe_autotune.policy.traffic import summarize
from moe_autotune.records import (
    Decision,
    Environment,
    ImportedConfig,
    ImportedTraffic,
    LayerShape,
    Measurement,
    Rejection,
    Traffic,
)
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id


def as_json(cache: Cache) -> dict[str, Any]:
    return {
        "decisions": [
            dataclasses.asdict(d)
            | {
                "winner_id": short_id(d.winner),
                "stock_won": d.stock_won,
                "gain": None if d.environment.interpreted else d.gain,
            }
            for d in sorted(cache.read(Decision), key=lambda d: (str(d.shape), d.tokens))
        ],
        "rejections": [dataclasses.asdict(r) for r in cache.read(Rejection)],
        "traffic": [
            {
                "shape": dataclasses.asdict(shape),
                "workload": name,
                "counts": [
                    {"tokens": tokens, **dataclasses.asdict(load)}
                    for tokens, load in summarize(records, time.time()).items()
                ],
            }
            for (shape, name), records in traffic(cache).items()
        ],
        "imported_traffic": [dataclasses.asdict(t) for t in cache.read(ImportedTraffic)],
        "imported_candidates": len(cache.read(ImportedConfig)),
        "latency_rows": len(latencies(cache)),
    }


def decisions_of(
    cache: Cache, path: Path, environment: Environment, shape: LayerShape
) -> dict[Decision, bool]:
    """Returns a group's decisions, each with whether its workload's next start would use it."""
    from moe_autotune.offline.next_start import served_next

    served = functools.cache(functools.partial(served_next, cache, path, environment, shape))
    known = cache.read(Decision, environment, shape)
    return {d: served(d.workload).decisions.get(d.tokens) == d for d in known}


def latencies(cache: Cache) -> list[Measurement]:
    return [m for m in cache.read(Measurement) if m.latency_ms is not None]


def traffic(cache: Cache) -> dict[tuple[LayerShape, str], list[Traffic]]:
    by_workload = defaultdict(list)
    for record in cache.read(Traffic):
        by_workload[record.shape, record.name].append(record)
    return by_workload

"""What a cache holds, as `show` gives it."""

import dataclasses
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from moe_autotune.engine.choice import BackendRace, backend_races, choice_for
from moe_autotune.policy.served import what_is_served
from moe_autotune.policy.traffic import summarize
from moe_autotune.records import (
    Decision,
    Environment,
    ImportedConfig,
    ImportedTraffic,
    LayerShape,
    Rejection,
    Traffic,
    TunedTactic,
)
from moe_autotune.settings import Settings, named_workload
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
        "latency_rows": sum(cache.count_latencies().values()),
        "backend_races": [_race_as_json(cache, race) for race in backend_races(cache)],
        "tactics": len(cache.read(TunedTactic)),
    }


def _race_as_json(cache: Cache, race: BackendRace) -> dict[str, Any]:
    first, choice = race[0], choice_for(cache, race, named_workload() or Settings.workload)
    return {
        "environment": dataclasses.asdict(first.environment),
        "shape": dataclasses.asdict(first.shape),
        "at": first.at,
        "chosen": choice.chosen.curve.backend,
        "backends": [
            {
                "backend": each.curve.backend,
                "gain": None if first.environment.interpreted else each.gain,
                "extra_mib": each.growth_mib,
                "objection": each.objection,
            }
            for each in choice.standings
        ],
    }


def date_of(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def decisions_of(
    cache: Cache, path: Path, environment: Environment, shape: LayerShape
) -> list[tuple[Decision, bool]]:
    """Returns a group's decisions, each with whether its workload's next start would use it."""
    from moe_autotune.offline.next_start import rules_next

    known = cache.read(Decision, environment, shape)
    rules = rules_next(cache, path, environment, shape, known)
    served = {w: what_is_served(known, rules, w).decisions for w in {d.workload for d in known}}
    return [(d, served[d.workload].get(d.tokens) is d) for d in known]


def traffic(cache: Cache) -> dict[tuple[LayerShape, str], list[Traffic]]:
    by_workload = defaultdict(list)
    for record in cache.read(Traffic):
        by_workload[record.shape, record.name].append(record)
    return by_workload

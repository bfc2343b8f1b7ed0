"""What a cache holds, as `show` gives it."""

import dataclasses
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_autotune.backends.advice import flags_of
from moe_autotune.backends.forecast import BackendRace, backend_races, choice_for
from moe_autotune.commands.show import files
from moe_autotune.formats.documents import Document
from moe_autotune.policy.bans import count_latencies
from moe_autotune.policy.traffic import Load
from moe_autotune.records import (
    BANNED,
    Ban,
    Decision,
    Environment,
    ImportedConfig,
    ImportedTraffic,
    LayerShape,
    Rejection,
    Traffic,
    TunedTactic,
)
from moe_autotune.settings import settings_for_command
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.deaths import TACTICS, Subject, Tactics

if TYPE_CHECKING:
    from moe_autotune.warmup.next_start import NextStart


def next_start(path: Path, cache: Cache) -> "NextStart":
    from moe_autotune.warmup.next_start import NextStart

    return NextStart(cache, settings_for_command(path))


def as_json(path: Path, document: Document) -> dict[str, Any]:
    if not isinstance(document, Cache):
        return files.as_json(document)
    start = next_start(path, cache := document)
    decisions = [each for scope in cache.scopes(Decision) for each in decisions_of(start, *scope)]
    bans = (Rejection(b.environment, b.shape, b.candidate, BANNED, b.at) for b in cache.read(Ban))
    return {
        "decisions": [
            dataclasses.asdict(d)
            | {
                "winner_id": short_id(d.winner),
                "stock_won": d.stock_won,
                "gain": None if d.environment.interpreted else d.gain,
                "served": is_served,
            }
            for d, is_served in sorted(decisions, key=lambda d: (str(d[0].shape), d[0].tokens))
        ],
        "rejections": [dataclasses.asdict(r) for r in (*bans, *cache.read(Rejection))],
        "traffic": [
            {
                "shape": dataclasses.asdict(shape),
                "workload": name,
                "counts": [
                    {"tokens": tokens, **dataclasses.asdict(load)} for tokens, load in loads.items()
                ],
            }
            for (shape, name), loads in traffic(start).items()
        ],
        "imported_traffic": [dataclasses.asdict(t) for t in cache.read(ImportedTraffic)],
        "imported_candidates": len(cache.read(ImportedConfig)),
        "latency_rows": sum(count_latencies(cache).values()),
        "backend_races": [_race_as_json(start, race) for race in backend_races(cache)],
        "tactics": len(cache.read(TunedTactic)),
        "set_aside": [
            {
                "name": subject_name(each.subject),
                "environment": environment and dataclasses.asdict(environment),
                "shape": shape and dataclasses.asdict(shape),
                "until": each.until if math.isfinite(each.until) else None,
                "flags": each.flags,
                "ending": each.ending.name.lower(),
            }
            for environment, shape, each in start.set_aside()
        ],
    }


def _race_as_json(start: "NextStart", race: BackendRace) -> dict[str, Any]:
    first, choice = race[0], choice_for(start, race)
    return {
        "environment": dataclasses.asdict(first.environment),
        "shape": dataclasses.asdict(first.shape),
        "at": first.at,
        "chosen": choice.chosen.curve.backend,
        "flags": flags_of(choice),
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


def subject_name(subject: Subject) -> str:
    """Returns a candidate's id, or "tactics". `cache retry` takes it."""
    return TACTICS if isinstance(subject, Tactics) else short_id(subject)


def set_aside_lines(start: "NextStart") -> Iterator[str]:
    for environment, shape, each in start.set_aside():
        layer = f" on [{shape}]" if shape else ""
        engine = f" in {environment.engine} {environment.engine_version}" if environment else ""
        yield f"{subject_name(each.subject)}{layer}{engine}: a start with it {each.outcome}"


def date_of(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def decisions_of(
    start: "NextStart", environment: Environment, shape: LayerShape
) -> list[tuple[Decision, bool]]:
    """Returns a group's decisions, each with whether its workload's next start would use it."""
    known = start.group(environment, shape).decisions
    served = {w: start.served(environment, shape, w) for w in {d.workload for d in known}}
    return [(d, served[d.workload].uses(d)) for d in known]


def traffic(start: "NextStart") -> dict[tuple[LayerShape, str], dict[int, Load]]:
    workloads = dict.fromkeys((record.shape, record.name) for record in start.cache.read(Traffic))
    return {key: start.traffic(*key, with_imported=False) for key in workloads}

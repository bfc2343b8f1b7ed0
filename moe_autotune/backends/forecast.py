"""Reads the backend races in a cache, and says which backend each leads to for a workload."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from moe_autotune.backends.rule import Choice, against_untuned_default, choose, has_times
from moe_autotune.engine.description import known_engines
from moe_autotune.formats.tactics import tokens_of
from moe_autotune.formats.tuned_tactics import is_moe
from moe_autotune.records import (
    DEFAULT_BACKEND,
    BackendCurve,
    Decision,
    TunedTactic,
)
from moe_autotune.store.cache import Cache
from moe_autotune.store.deaths import BACKEND, Change

if TYPE_CHECKING:
    from moe_autotune.offline.next_start import NextStart

BackendRace = list[BackendCurve]
"""The curves that one run of `tune --moe-backend best` measured, with the default's first."""


def backend_races(cache: Cache) -> list[BackendRace]:
    """Returns each model's latest race in each environment and set of libraries, latest first."""
    by_race: dict[object, BackendRace] = defaultdict(list)
    for curve in cache.read(BackendCurve):
        by_race[curve.environment, curve.checkpoint, curve.libraries, curve.at].append(curve)
    # A later race replaces the default's curve, so what is left of an earlier race has none.
    races = [sorted(race, key=lambda c: c.backend != DEFAULT_BACKEND) for race in by_race.values()]
    whole = [race for race in races if race[0].backend == DEFAULT_BACKEND and has_times(race[0])]
    known = [race for race in whole if race[0].environment.engine in known_engines()]
    return sorted(known, key=lambda race: -race[0].at)


def choice_for(
    start: "NextStart", race: Sequence[BackendCurve], workload: str = "", largest_batch: int = 0
) -> Choice:
    """Returns what a start under `best` does. `largest_batch` is 0 for that of the race."""
    cache, workload = start.cache, workload or start.settings.workload
    steps = _steps(start, race, workload)
    # The releases that recorded no `memory_tokens` did not say either whether tuning was cut short.
    if not race[0].memory_tokens and _is_partly_tuned(cache, race[0]):
        race = [against_untuned_default(curve) for curve in race]
    why_never = known_engines()[race[0].environment.engine].why_never
    choice = choose(race, steps, why_never, largest_batch)
    barred = start.suspects(race[0].environment, race[0].shape).barred
    aside = barred.get(change_to(choice.chosen.curve))
    if aside is None:
        return choice
    return choice.without_chosen(
        f"an earlier start on {choice.chosen.curve.backend} {aside.outcome}"
    )


def change_to(curve: BackendCurve) -> Change:
    return Change(BACKEND, curve.backend, str(curve.at))


def _is_partly_tuned(cache: Cache, curve: BackendCurve) -> bool:
    """Whether the cache shows a tuning of this backend that stopped short of the curve's counts."""
    scope = curve.environment, curve.shape
    cut_short = [decision for decision in cache.read(Decision, *scope) if not decision.final]
    if any(each.low <= tokens <= each.high for each in cut_short for tokens in curve.tokens):
        return True
    # Every power of two is one of FlashInfer's buckets.
    buckets = {tokens for tokens in curve.tokens if tokens.bit_count() == 1}
    tuned = {tokens_of(tactic.op) for tactic in cache.read(TunedTactic, *scope) if is_moe(tactic)}
    return bool(tuned and buckets - tuned)


def _steps(start: "NextStart", race: Sequence[BackendCurve], workload: str) -> dict[int, float]:
    """Traffic is counted by shape, and the model may have been served on any of the backends."""
    steps: dict[int, float] = defaultdict(float)
    for shape in {curve.backend_shape or curve.shape for curve in race} | {race[0].shape}:
        loads = start.traffic(shape, workload, with_imported=shape == race[0].shape)
        for tokens, load in loads.items():
            steps[tokens] += load.steps
    return steps

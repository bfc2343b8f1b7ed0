"""When a later backend race may take the place of an earlier one.

A race that has no verdict on some backend must not erase an earlier race's good curve of it. Times
are comparable only within a race, so the earlier race is then kept whole.
"""

import dataclasses
from collections.abc import Iterable, Iterator

from moe_autotune.backends.forecast import BackendRace
from moe_autotune.backends.rule import DEFAULT_UNTUNED, has_times
from moe_autotune.records import BackendCurve, after


def subject_of(curve: BackendCurve) -> object:
    """Races with one subject have the same keys in the cache, which holds only one of them."""
    return curve.environment, curve.checkpoint, curve.libraries


def sound_backends(race: BackendRace) -> set[str]:
    return {curve.backend for curve in race if has_times(curve) and not curve.problem}


def would_erase(later: BackendRace, earlier: BackendRace) -> bool:
    unjudged = {c.backend for c in later if not has_times(c) or c.problem == DEFAULT_UNTUNED}
    return bool(unjudged & sound_backends(earlier))


def reinstated(races: Iterable[BackendRace]) -> Iterator[BackendCurve]:
    """Yields the curves that a merge of these races must keep, dated so that it does."""
    kept: dict[object, BackendRace] = {}
    latest_at: dict[object, float] = {}
    for race in sorted(races, key=lambda race: race[0].at):
        subject = subject_of(race[0])
        latest_at[subject] = race[0].at
        if not would_erase(race, kept.get(subject, [])):
            kept[subject] = race
    for subject, race in kept.items():
        if race[0].at < latest_at[subject]:
            at = after(0, [latest_at[subject]])
            yield from (dataclasses.replace(curve, at=at) for curve in race)

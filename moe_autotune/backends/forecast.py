"""Reads the backend races in a cache, and says which backend each leads to for a workload."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata
from typing import TYPE_CHECKING

from moe_autotune.backends.rule import Choice, choose, has_times, with_problem
from moe_autotune.engine.description import known_engines
from moe_autotune.records import DEFAULT_BACKEND, BackendCurve, LayerShape
from moe_autotune.server import Deployment
from moe_autotune.settings import Kernels
from moe_autotune.store.cache import Cache

if TYPE_CHECKING:
    from moe_autotune.warmup.next_start import NextStart

BackendRace = list[BackendCurve]
"""The curves that one run of `tune` measured, with the default's first."""
_KERNEL_LIBRARY = re.compile(r"flashinfer|deep_?gemm|humming|^triton|^hpc")


@functools.cache
def installed_libraries() -> str:
    """Returns the names and versions of the kernel libraries, without importing them.

    A library that an engine bundles has no version of its own, and changes only with the engine.
    """
    names = {re.sub(r"[-_.]+", "_", each.name or "").lower() for each in metadata.distributions()}
    found = sorted(filter(_KERNEL_LIBRARY.search, names))
    return ", ".join(f"{name} {metadata.version(name)}" for name in found)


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


def shapes_of(race: Sequence[BackendCurve]) -> set[LayerShape]:
    """Returns the shapes that the model has on the backends of its race."""
    return {curve.backend_shape or curve.shape for curve in race} | {race[0].shape}


def choice_for(
    start: "NextStart",
    race: Sequence[BackendCurve],
    workload: str = "",
    deployment: Deployment | None = None,
) -> Choice:
    """Without a `deployment`, the choice is for the server that was raced."""
    default, steps = race[0], defaultdict[int, float](float)
    # Traffic is counted by shape, and the model may have been served on any of the backends.
    for shape in shapes_of(race):
        name = workload or start.settings.workload
        for tokens, load in start.traffic(
            shape, name, with_imported=shape == default.shape
        ).items():
            steps[tokens] += load.steps
    # Our kernels do not stand in front of every backend, so they can change which is the fastest.
    if default.own_kernels != (start.settings.kernels is Kernels.ALL):
        problem = f"it was timed {'with' if default.own_kernels else 'without'} our kernels"
        race = with_problem(race, f"{problem} in front, unlike this server; race again")
    server = deployment or Deployment(requests=default.requests)
    why_never = known_engines()[default.environment.engine].why_never
    return choose(race, steps, why_never, server.largest_batch, server.requests)

"""How `gpu.py` times what it reports: side by side, on routing that no race has seen."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TypeVar, cast

import torch

import gpu_layers
from moe_autotune.deadline import Deadline
from moe_autotune.engine.group import LayerGroup
from moe_autotune.families import label
from moe_autotune.families.base import KernelFamily
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.inputs import Inputs
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.resources import compiler_count
from moe_autotune.measure.routing import RACE_ROUTING
from moe_autotune.measure.runner import Runner
from moe_autotune.measure.timers import Stopwatch, Timer
from moe_autotune.policy.served import Rules
from moe_autotune.policy.suspects import suspects_of
from moe_autotune.records import Candidate
from moe_autotune.store.deaths import Deaths
from moe_autotune.store.journal import Journal
from moe_autotune.warmup.install import wait_until_built

K = TypeVar("K")
RunLayer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]
"""A function that runs a layer on hidden states, top-k weights and top-k ids."""

_SEED = 1 << 62
"""Far from the seeds of a race, which derive from its token count."""
_DRAWS, _ROUNDS = 32, 6
_RESOLUTION_MS = 0.0005
"""The resolution of CUDA's events. In a rehearsal, a kernel may take no time at all."""
_NEVER = Deadline(math.inf)


class FreshDraws:
    """Routing draws for one token count, which are the same in every stage of a visit.

    A winner is partly the config that its race's few draws happened to suit. Timing it on those
    draws again would count that luck as gain.
    """

    def __init__(self, group: LayerGroup, tokens: int) -> None:
        inputs, self._interpreted = Inputs(group, _SEED + tokens), group.environment.interpreted
        self.tokens, self.hidden = tokens, inputs.hidden(tokens)
        count = 1 if self._interpreted else _DRAWS
        self.routings = [inputs.routing(self.hidden, RACE_ROUTING, tokens) for _ in range(count)]

    def stopwatch(self, timer: Timer, run: RunLayer) -> Stopwatch:
        """Returns a stopwatch that runs every draw, and gives the mean time of one."""

        def run_draws(count: int | None = None) -> None:
            for routing in self.routings[:count]:
                run(self.hidden, routing.weights, routing.ids)

        if not self._interpreted:
            run_draws(1)  # A capture cannot load a kernel, so one eager call comes first.
        whole = timer.prepare(run_draws)
        return lambda: whole() / len(self.routings)


@contextlib.contextmanager
def open_runner(group: LayerGroup, cache: Path) -> Iterator[Runner]:
    """With the crash journal, so that a config which kills one process does not kill the next."""
    journal = Journal(cache, group.environment, group.shape)
    with contextlib.closing(CompilerPool(compiler_count(1))) as pool, gpu_layers.as_served(group):
        barred = suspects_of(Deaths(cache).of(group.environment, group.shape), 0).candidates
        either = gpu_layers.with_our_kernels(group)[0]
        runner = Runner(either, pool, journal, lambda records: None, barred)
        # Here one runner takes the candidates of both groups, and no server limits its memory.
        family = SimpleNamespace(
            is_valid=lambda each: either.family.is_valid(each) or group.family.is_valid(each)
        )
        runner.rules = Rules(group.stock, cast(KernelFamily, family), set(barred))
        yield runner
        runner.close(serving=())


def time_side_by_side(
    runner: Runner, fields: Mapping[int, Sequence[Candidate]]
) -> dict[int, dict[Candidate, float]]:
    """Returns each candidate's milliseconds on fresh draws, by token count."""
    for tokens, candidates in fields.items():
        for candidate in candidates:
            runner.prepare(candidate, tokens, Priority.RACE)
    medians = {}
    for tokens, candidates in fields.items():
        draws = FreshDraws(runner.group, tokens)
        medians[tokens] = take_turns(
            runner.group, {c: stopwatch_of(runner, c, draws) for c in dict.fromkeys(candidates)}
        )
    return medians


def stopwatch_of(runner: Runner, candidate: Candidate, draws: FreshDraws) -> Stopwatch:
    runner.prepare(candidate, draws.tokens, Priority.RACE)
    wait_until_built(runner, candidate, draws.tokens, _NEVER)
    run = functools.partial(runner.group.run, candidate, 0)
    stopwatch = runner.attempt(candidate, draws.tokens, lambda: draws.stopwatch(runner.timer, run))
    if stopwatch is None:
        raise RuntimeError(f"{label(candidate)} failed at {draws.tokens} tokens")
    return stopwatch


def take_turns(group: LayerGroup, stopwatches: Mapping[K, Stopwatch]) -> dict[K, float]:
    """Returns each stopwatch's median. The order alternates, so that a steady drift cancels."""
    samples: dict[K, list[float]] = {key: [] for key in stopwatches}
    for turn in range(1 if group.environment.interpreted else _ROUNDS):
        for key in [*stopwatches][:: -1 if turn % 2 else 1]:
            samples[key].append(stopwatches[key]())
    return {key: max(statistics.median(each), _RESOLUTION_MS) for key, each in samples.items()}

"""Builds a model in this process and tunes its layers on one backend, ahead of a server."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.engine.description import EngineDescription, known_engines
from moe_autotune.errors import AutotuneError, UnsupportedError
from moe_autotune.formats.model_config import read_model
from moe_autotune.offline import installed
from moe_autotune.offline.plugin import Target
from moe_autotune.policy.buckets import TOKEN_GRID
from moe_autotune.records import ModelName
from moe_autotune.server import Progress, Server
from moe_autotune.settings import Settings
from moe_autotune.store.writer import CacheWriter

if TYPE_CHECKING:
    from moe_autotune.engine.group import LayerGroup
    from moe_autotune.offline.first_rank import Built

_SAVE_TIMEOUT_S = 60
_EMULATED_TOKENS = 32
"""The largest batch on the interpreter, unless another is given. The demo's server has it too."""

TuneTactics = Callable[["LayerGroup", Settings, CacheWriter, Sequence[int], Progress], int | None]
"""A function that has a backend tune itself, as `backends/tactic_tuning.py` describes."""


@dataclass(frozen=True)
class Job:
    """What `tune` was asked to do."""

    engine_name: str
    target: Target
    settings: Settings
    tokens: Sequence[int]
    max_tokens: int | None

    @property
    def engine(self) -> EngineDescription:
        return known_engines()[self.engine_name]


class Left(NamedTuple):
    """What tuning has left to do for one layer group."""

    unfinished: int
    """The number of buckets and latency rows."""
    is_tuned: bool
    """Whether the layers now run as fast as tuning makes them. Latency rows may still be left."""


@contextlib.contextmanager
def building(job: Job) -> Iterator["Built"]:
    found, device = read_model(job.target.model, job.target.hub), installed.find_device()
    if not installed.can_run(found.sharded(job.target.tp, job.target.ep), device):
        raise UnsupportedError("torch finds no GPU here; tune on the kind that will serve")
    if emulated := device.type == "cpu":
        log.warn_once("there is no GPU, so this runs on Triton's interpreter, and serves no GPU")
    installed.prepare(job.engine, device)
    largest = job.max_tokens or max([_EMULATED_TOKENS if emulated else TOKEN_GRID[-1], *job.tokens])
    if job.target.arguments and not job.max_tokens:
        largest = 0
    with installed.building(job.engine, found, job.target, device, largest) as built:
        yield built


def tune_groups(
    job: Job, built: "Built", progress: Progress, tune_tactics: TuneTactics
) -> dict["LayerGroup", Left]:
    """Returns how much is left to do, for each group that this process has led.

    A backend that we do not tune gets no latency rows. It may tune itself in a server, so those
    from here would be too high.
    """
    from moe_autotune.engine.device import without_gradients
    from moe_autotune.engine.own_group import with_own_groups
    from moe_autotune.warmup.ranks import torchrun_ranks
    from moe_autotune.warmup.start import warm_up

    settings, ranks, writer = job.settings, torchrun_ranks(), CacheWriter(job.settings.cache)
    server = Server(
        job.target.model,
        built.capture_sizes,
        job.engine.config_folders(),
        sorted(set(job.tokens)),
        built.inference_mode,
        ahead=True,
        progress=progress,
    )
    budget, left = Deadline.after(settings.budget_s), dict["LayerGroup", Left]()
    with without_gradients(inference_mode=built.inference_mode):
        for group in (group for group in built.groups if group.why_untuned):
            if (count := tune_tactics(group, settings, writer, job.tokens, progress)) is not None:
                writer.add([ModelName(group.shape, job.target.model, time.time())])
                left[group] = Left(count, is_tuned=not count)
        # Our kernels must not beat a backend whose own tuning is unfinished.
        ready = [group for group in built.groups if group not in left or left[group].is_tuned]
        groups = with_own_groups(ready) if settings.has_own_kernels else ready
    for declined in (group.declined for group in groups if group.why_untuned and group.declined):
        log.info(declined)
    summaries = []
    if tunable := [group for group in groups if not group.why_untuned]:
        rest = dataclasses.replace(settings, budget_s=max(budget.left_s, settings.budget_s / 10))
        summaries = warm_up(lambda: tunable, server, rest, ranks, writer)
    backends = {(group.environment, group.shape): group for group in built.groups}
    # If our kernels fail, the log has said why, and the backend's results still hold.
    summaries = [each for each in summaries if not (each.failure and each.environment.is_ours)]
    for summary in summaries:
        group = backends[summary.environment.beneath, summary.shape]
        unfinished, is_tuned = left.get(group, Left(0, is_tuned=True))
        left[group] = Left(unfinished + summary.unfinished, is_tuned and summary.is_tuned)
    if not writer.flush(_SAVE_TIMEOUT_S):
        raise AutotuneError(f"the results could not be saved to {settings.cache}; see above")
    if failure := next((summary.failure for summary in summaries if summary.failure), ""):
        raise UnsupportedError(f"not everything was tuned: {failure}")
    return left

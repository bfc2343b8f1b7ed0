"""The `tune` command: makes a server's start ahead of the server, on one backend or on each."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_autotune import log
from moe_autotune.backends.advice import flags_of
from moe_autotune.backends.forecast import choice_for
from moe_autotune.backends.rule import Choice, Standing
from moe_autotune.backends.trial import NoRace
from moe_autotune.backends.trials import Raced, race_backends
from moe_autotune.deadline import Deadline
from moe_autotune.errors import InputError, UnsupportedError
from moe_autotune.formats.model_config import read_model
from moe_autotune.offline import ahead, installed
from moe_autotune.offline.plugin import Target
from moe_autotune.offline.server_command import ServerCommand, layout_note, serving_variables
from moe_autotune.policy.buckets import MOST_TOKENS
from moe_autotune.records import DEFAULT_BACKEND, LayerShape
from moe_autotune.server import Progress
from moe_autotune.settings import MAX_BUDGET_S, Settings
from moe_autotune.store.file import read_cache, verify_usable
from moe_autotune.warmup.next_start import NextStart

_UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID"


@dataclass(frozen=True)
class Tuned:
    """The outcome of tuning one layer group of the model."""

    shape: LayerShape
    device: str
    unfinished: int
    """The number of buckets and latency rows that are left. Tuning again goes on with them."""
    backends: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    """After a backend race, a row for each backend, with the default first.

    Its keys are `backend`, `flag`, `kernel`, `latency_ms` (by token count), `memory_mib`, `gain`,
    `on_traffic`, `chosen` and `objection`.
    """
    variables: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The variables with which a server finds these results."""
    command: str = ""
    """If a server's command was given, the line to serve with: `variables`, it, and `flags`."""
    flags: Sequence[str] = field(default=(), hash=False)
    """The engine's own flags that a server needs, to run on the backend that was tuned."""
    basis: str = ""
    """After a backend race, the token counts by which the backend was chosen, in words."""


def tune(
    asked: str,
    target: Target,
    settings: Settings,
    tokens: Sequence[int],
    max_tokens: int | None,
    progress: Progress,
) -> list[Tuned]:
    """Returns the groups that this process led. Under torchrun on equal GPUs, rank 0 leads all."""
    # A bad model or layout is reported before anything slow begins.
    read_model(target.model, target.hub).sharded(target.tp, target.ep)
    job = ahead.Job(installed.choose_engine(asked).name, target, settings, tokens, max_tokens)
    _check_limits(settings.budget_s, tokens, max_tokens)
    verify_usable(settings.cache)
    if min(target.tp, target.ep) > 1 and not target.arguments:
        log.warn_once(layout_note(target.tp, target.ep))
    is_best = target.moe_backend.lower() == "best"
    if is_best and _UNDER_TORCHRUN in os.environ:
        raise InputError("backends are raced on one GPU; run --moe-backend best without torchrun")
    if target.arguments:
        tuned = _do_the_whole_job(job, progress)
    elif is_best and isinstance(raced := race_backends(job, progress), Raced):
        tuned = [_of_race(job, raced, sum(raced.unfinished.values()))]
    else:
        is_named = target.moe_backend.lower() != DEFAULT_BACKEND
        flags = [job.engine.backend_flag, target.moe_backend] if is_named else []
        tuned = [dataclasses.replace(t, flags=flags) for t in _tune_one_backend(job, progress)]
    variables = serving_variables(settings)
    return [dataclasses.replace(each, variables=variables) for each in tuned]


def tune_server(
    server: ServerCommand,
    settings: Settings,
    tokens: Sequence[int],
    max_tokens: int | None,
    progress: Progress,
) -> list[Tuned]:
    server.verify_runs_here()
    if server.flags.left_alone:
        raise UnsupportedError(f"the plugin leaves this server alone: {server.flags.left_alone}")
    for note in server.flags.notes:
        log.info(note)
    os.environ.update(server.variables)
    tuned = tune(server.engine.name, server.target, settings, tokens, max_tokens, progress)
    return [
        dataclasses.replace(each, command=server.line(each.variables, each.flags)) for each in tuned
    ]


def _do_the_whole_job(job: ahead.Job, progress: Progress) -> list[Tuned]:
    """Race the backends if the server could take another, and tune the one that it will run."""
    budget = Deadline.after(job.settings.budget_s)
    raced: Raced | NoRace
    if job.target.moe_backend != DEFAULT_BACKEND:
        raced = NoRace(f"the command names {job.target.moe_backend}")
    elif why := job.target.deployment.why_fixed:
        raced = NoRace(why)
    elif _UNDER_TORCHRUN in os.environ:
        raced = NoRace("a race runs without torchrun")
    else:
        raced = race_backends(job, progress)
    if isinstance(raced, NoRace):
        log.info(f"racing no backends, because {raced.why}")
        return _tune_one_backend(job, progress)

    chosen, left = _choice(job, raced).chosen.curve, dict(raced.unfinished)
    if left.get(chosen.backend) and not budget.passed:
        shared = bool(chosen.shape.fused_shared) or chosen.backend == DEFAULT_BACKEND
        target = job.target._replace(moe_backend=chosen.backend, fuse_shared=shared)
        settings = dataclasses.replace(job.settings, budget_s=budget.left_s)
        rest = _tune_one_backend(
            dataclasses.replace(job, target=target, settings=settings), progress
        )
        left[chosen.backend] = sum(each.unfinished for each in rest)
    # What is left of a loser's own tuning matters to no server.
    losers = {curve.backend for curve in raced.curves} - {chosen.backend}
    unfinished = sum(count for backend, count in left.items() if backend not in losers)
    return [_of_race(job, raced, unfinished)]


def _tune_one_backend(job: ahead.Job, progress: Progress) -> list[Tuned]:
    with ahead.building(job) as built:
        # This imports Triton, which must wait until emulation has begun where there is no GPU.
        from moe_autotune.backends.tactic_tuning import tune_tactics

        left = ahead.tune_groups(job, built, progress, tune_tactics)
    skipped = [group for group in built.groups if group.why_untuned and group not in left]
    if len(skipped) == len(built.groups):
        raise UnsupportedError(f"nothing was tuned: {_advice(job, skipped[0].why_untuned)}")
    for group in skipped:
        log.warn_once(f"not tuned [{group.shape}]: {_advice(job, group.why_untuned)}")
    return [Tuned(group.shape, group.environment.device, left[group].unfinished) for group in left]


def _choice(job: ahead.Job, raced: Raced) -> Choice:
    start = NextStart(read_cache(job.settings.cache), job.settings)
    return choice_for(start, raced.curves, deployment=job.target.deployment)


def _of_race(job: ahead.Job, raced: Raced, unfinished: int) -> Tuned:
    choice, default = _choice(job, raced), raced.curves[0]
    rows = [_row(job, choice, standing) for standing in choice.standings]
    left, flags = unfinished + len(raced.unjudged), flags_of(choice, job.target.deployment)
    device = default.environment.device
    return Tuned(default.shape, device, left, rows, flags=flags, basis=choice.basis)


def _row(job: ahead.Job, choice: Choice, standing: Standing) -> dict[str, Any]:
    curve = standing.curve
    return {
        "backend": curve.backend,
        "flag": "" if standing is choice.default else f"{job.engine.backend_flag} {curve.backend}",
        "kernel": curve.kernel,
        "latency_ms": {t: ns / 1e6 for t, ns in zip(curve.tokens, curve.nanoseconds, strict=True)},
        "memory_mib": curve.memory_mib or None,
        "gain": standing.gain,
        "on_traffic": choice.has_traffic,
        "chosen": standing is choice.chosen,
        "objection": standing.objection,
    }


def _advice(job: ahead.Job, why_untuned: str) -> str:
    """Returns the reason that a server would log, with our name for the engine's flag."""
    if job.target.arguments:
        return why_untuned
    flag = job.engine.backend_flag
    aside = "" if flag == "--moe-backend" else f" (its `{flag}`)"
    return re.sub(rf"`{flag} (\w+)`", rf"`--moe-backend \1`{aside}", why_untuned)


def _check_limits(budget_s: float, tokens: Sequence[int], max_tokens: int | None) -> None:
    if not 0 < budget_s <= MAX_BUDGET_S:
        raise InputError(f"--budget must be above 0 and up to {MAX_BUDGET_S} seconds")
    if not all(count is None or 0 < count <= MOST_TOKENS for count in (*tokens, max_tokens)):
        raise InputError(f"--tokens and --max-tokens must be from 1 to {MOST_TOKENS}")
    if max(tokens, default=0) > (max_tokens or math.inf):
        raise InputError(f"--tokens {max(tokens)} is above --max-tokens {max_tokens}; raise that")

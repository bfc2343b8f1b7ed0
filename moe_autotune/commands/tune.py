"""The `tune` command: makes a server's start ahead of the server, on one backend or on each."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_autotune import log
from moe_autotune.backends import ahead
from moe_autotune.backends.forecast import choice_for
from moe_autotune.backends.rule import Choice, Standing
from moe_autotune.backends.trials import race_backends
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import InputError, UnsupportedError
from moe_autotune.formats.model_config import read_model
from moe_autotune.offline import installed
from moe_autotune.offline.next_start import NextStart
from moe_autotune.offline.plugin import Target
from moe_autotune.policy.buckets import MOST_TOKENS
from moe_autotune.records import LayerShape
from moe_autotune.server import Progress
from moe_autotune.settings import MAX_BUDGET_S, BackendPolicy, Settings
from moe_autotune.store.file import read_cache, verify_usable


@dataclass(frozen=True)
class Tuned:
    """The outcome of tuning one layer group of the model."""

    shape: LayerShape
    device: str
    unfinished: int
    """The number of buckets and latency rows that are left. Tuning again goes on with them."""
    backends: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    """After a backend race, a row for each backend, with the default first (docs/backends.md)."""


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
    read_model(target.model).sharded(target.tp, target.ep)
    job = ahead.Job(installed.choose_engine(asked).name, target, settings, tokens, max_tokens)
    _check_limits(settings.budget_s, tokens, max_tokens)
    verify_usable(settings.cache)
    if target.moe_backend.lower() == BackendPolicy.BEST:
        return [_tune_each_backend(job, progress)]
    with ahead.building(job) as built:
        left = ahead.tune_groups(job, built, progress)
    skipped = [group for group in built.groups if group.why_untuned and group not in left]
    if len(skipped) == len(built.groups):
        raise UnsupportedError(f"nothing was tuned: {_advice(job.engine, skipped[0].why_untuned)}")
    for group in skipped:
        log.warn_once(f"not tuned [{group.shape}]: {_advice(job.engine, group.why_untuned)}")
    return [Tuned(group.shape, group.environment.device, left[group].unfinished) for group in left]


def _tune_each_backend(job: ahead.Job, progress: Progress) -> Tuned:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("backends are raced on one GPU; run --moe-backend best without torchrun")
    curves, unfinished = race_backends(job, progress)
    choice = choice_for(NextStart(read_cache(job.settings.cache), job.settings), curves)
    rows = [_row(job.engine, choice, standing) for standing in choice.standings]
    return Tuned(curves[0].shape, curves[0].environment.device, unfinished, rows)


def _row(engine: EngineDescription, choice: Choice, standing: Standing) -> dict[str, Any]:
    curve = standing.curve
    return {
        "backend": curve.backend,
        "flag": "" if standing is choice.default else f"{engine.backend_flag} {curve.backend}",
        "kernel": curve.kernel,
        "latency_ms": {t: ns / 1e6 for t, ns in zip(curve.tokens, curve.nanoseconds, strict=True)},
        "memory_mib": curve.memory_mib or None,
        "gain": standing.gain,
        "on_traffic": choice.has_traffic,
        "chosen": standing is choice.chosen,
        "objection": standing.objection,
    }


def _advice(engine: EngineDescription, why_untuned: str) -> str:
    """Returns the reason that a server would log, with our name for the engine's flag."""
    flag = engine.backend_flag
    aside = "" if flag == "--moe-backend" else f" (its `{flag}`)"
    return re.sub(rf"`{flag} (\w+)`", rf"`--moe-backend \1`{aside}", why_untuned)


def _check_limits(budget_s: float, tokens: Sequence[int], max_tokens: int | None) -> None:
    if not 0 < budget_s <= MAX_BUDGET_S:
        raise InputError(f"--budget must be above 0 and up to {MAX_BUDGET_S} seconds")
    if not all(count is None or 0 < count <= MOST_TOKENS for count in (*tokens, max_tokens)):
        raise InputError(f"--tokens and --max-tokens must be from 1 to {MOST_TOKENS}")
    if max(tokens, default=0) > (max_tokens or math.inf):
        raise InputError(f"--tokens {max(tokens)} is above --max-tokens {max_tokens}; raise that")

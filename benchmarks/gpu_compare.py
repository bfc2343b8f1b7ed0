"""The first stage of `gpu.py`: a first start's tuning, and then its picks against stock."""

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_layers
from gpu_layers import Device
from gpu_results import Report, Row
from gpu_timing import open_runner, time_side_by_side
from moe_autotune.engine.description import known_engines
from moe_autotune.engine.group import LayerGroup
from moe_autotune.families import label
from moe_autotune.monitor.summary import Summary
from moe_autotune.records import Candidate, Config, Rejection
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up

_TUNINGS = itertools.count()
_UNSAVED = "it differed from stock, raised, crashed or did not compile, as the log says"


def tune(group: LayerGroup, tokens: Sequence[int], budget_s: float, cache: Path) -> Report:
    """The production warmup, with the driver's free memory before and after it."""
    server = Server(
        config_folders=known_engines()[group.environment.engine].config_folders(),
        token_counts=tokens,
        inference_mode=gpu_layers.in_inference_mode(group),
    )
    before, budget = gpu_layers.free_mib(), Budget(budget_s)
    settings = Settings(cache, budget_s)
    groups = gpu_layers.with_our_kernels(group)
    summaries = warm_up(lambda: groups, server, settings, Ranks(), budget=budget)
    left = {t for each in summaries for t in each.planned if t not in each.decided}
    return {
        "budget_s": round(budget_s, 1),
        "seconds": round(budget.spent_s, 1),
        "decided": [count for count in tokens if count not in left],
        "won": [count for count in tokens if any(count in each.winners for each in summaries)],
        "timings": sum(each.timings for each in summaries),
        "rejected": {c: why for each in summaries for c, why in _rejected(each, cache).items()},
        "is_first": next(_TUNINGS) == 0,
        "free_mib_before": before,
        "free_mib_after": gpu_layers.free_mib(),
    }


def compare(group: LayerGroup, tokens: Sequence[int], budget_s: float, cache: Path) -> Report:
    cache.unlink(missing_ok=True)  # what an interrupted run left would be a head start
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty),
    ):
        for kernel in gpu_layers.with_our_kernels(group)[0].kernels:
            getattr(kernel, "device_caches", {}).clear()  # The interpreter has none.
        tuning = tune(group, tokens, budget_s, cache)
        picks = {t: gpu_layers.served_at(group, t) for t in tokens}
        with open_runner(group, cache) as runner:
            times = time_side_by_side(runner, {t: [group.stock(t), p] for t, p in picks.items()})
            rows = [_row(group, t, pick, times[t]) for t, pick in picks.items()]
    return {
        "ran_on": gpu_layers.find_device(),
        "environment": dataclasses.asdict(group.environment),
        "shape": dataclasses.asdict(group.shape),
        "tuning": tuning,
        "rows": rows,
    }


def pick_of(row: Mapping[str, Any]) -> Candidate:
    return Candidate(row["family"], Config(row["up"]), Config(row["down"]))


def _rejected(summary: Summary, cache: Path) -> dict[str, str]:
    """Returns why each barred candidate was rejected. Only a lasting reason is in the cache."""
    saved = read_cache(cache).read(Rejection, summary.environment, summary.shape)
    reasons = {rejection.candidate: rejection.reason for rejection in saved}
    return {label(each): reasons.get(each, _UNSAVED) for each in sorted(summary.barred, key=label)}


def _row(group: LayerGroup, tokens: int, pick: Candidate, ms: Mapping[Candidate, float]) -> Row:
    stock, computes = group.stock(tokens), gpu_layers.find_device() is not Device.DRY
    errors = {c: gpu_layers.error_against_float32(group, c, tokens) for c in {pick, stock}}
    return {
        "tokens": tokens,
        "stock_ms": ms[stock],
        "ours_ms": ms[pick],
        "stock_error": errors[stock] if computes else None,
        "ours_error": errors[pick] if computes else None,
        "family": pick.family,
        "up": pick.up.to_dict(),
        "down": pick.down.to_dict(),
    }

"""The first stage of `gpu.py`: a first start's tuning, and then its picks against stock."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_layers
from gpu_layers import Device
from moe_autotune.deadline import Deadline
from moe_autotune.engine.description import known_engines
from moe_autotune.engine.group import LayerGroup
from moe_autotune.kernels import triton_knobs
from moe_autotune.measure.live import LiveBench
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.resources import compiler_count
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Bucket, Candidate, Config
from moe_autotune.settings import Settings
from moe_autotune.store.journal import Journal
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.install import wait_until_built
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.start import warm_up

Report = dict[str, Any]
"""One shape's results, as its JSON file holds them. It has a row for each token count."""

_ROUNDS = 9
_BUILD_S = 120


def tune(group: LayerGroup, tokens: Sequence[int], budget_s: float, cache: Path) -> Report:
    """The production warmup, with the driver's free memory before and after it."""
    server = Server(
        config_folders=known_engines()[group.environment.engine].config_folders(),
        token_counts=tokens,
        inference_mode=gpu_layers.in_inference_mode(group),
    )
    before, budget = gpu_layers.free_mib(), Budget(budget_s)
    settings = Settings(cache, budget_s)
    (summary,) = warm_up(lambda: [group], server, settings, Ranks(), budget=budget)
    return {
        "budget_s": round(budget_s, 1),
        "seconds": round(budget.spent_s, 1),
        "planned": summary.planned,
        "decided": summary.decided,
        "timings": summary.timings,
        "free_mib_before": before,
        "free_mib_after": gpu_layers.free_mib(),
    }


def compare(group: LayerGroup, tokens: Sequence[int], budget_s: float, cache: Path) -> Report:
    cache.unlink(missing_ok=True)  # what an interrupted run left would be a head start
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty),
    ):
        if not group.environment.interpreted:
            group.kernel.device_caches.clear()
        tuning = tune(group, tokens, budget_s, cache)
        picks = {t: group.layers[0].slot.winners.get(t) or group.stock(t) for t in tokens}
        with live_bench(group, cache) as (runner, bench):
            fields = {t: [group.stock(t), pick] for t, pick in picks.items()}
            times = time_side_by_side(runner, bench, fields)
            rows = [_row(group, bench, t, pick, times[t]) for t, pick in picks.items()]
    return {
        "ran_on": gpu_layers.find_device(),
        "environment": dataclasses.asdict(group.environment),
        "shape": dataclasses.asdict(group.shape),
        "tuning": tuning,
        "rows": rows,
    }


def pick_of(row: Mapping[str, Any]) -> Candidate:
    return Candidate(triton_knobs.NAME, Config(row["up"]), Config(row["down"]))


def faults_of(report: Report) -> list[str]:
    """What the report shows to be wrong with the plugin. Being no faster than stock is not."""
    tuning, limit = report["tuning"], gpu_layers.MAX_ERROR[report["shape"]["quantization"]]
    faults = [
        f"{whose} is {error:.3g} off float32 at {row['tokens']} tokens"
        for row in report["rows"]
        for whose, error in (("stock", row["stock_error"]), ("our pick", row["ours_error"]))
        if error is not None and error > limit
    ]
    kept = (tuning["free_mib_before"] or 0) - (tuning["free_mib_after"] or 0)
    if kept > gpu_layers.MAX_KEPT_MIB:
        faults.append(f"tuning kept {kept} MiB of device memory")
    return faults if tuning["decided"] else [*faults, "nothing was decided"]


def time_side_by_side(
    runner: Runner, bench: LiveBench, fields: Mapping[int, Sequence[Candidate]]
) -> dict[int, dict[Candidate, float]]:
    """Each candidate's median, from fresh timings that take turns, by token count."""
    for tokens, candidates in fields.items():
        for candidate in candidates:
            bench.prepare(Bucket(tokens, tokens), candidate)
    medians, built = {}, Deadline.after(_BUILD_S)
    for tokens, candidates in fields.items():
        samples: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
        for candidate in [*samples] * (1 if runner.adapter.environment.interpreted else _ROUNDS):
            wait_until_built(runner, candidate, tokens, built)
            latency_ms = bench.sample(Bucket(tokens, tokens), candidate)
            if latency_ms is None:
                raise RuntimeError(f"{triton_knobs.label(candidate)} failed at {tokens} tokens")
            samples[candidate].append(latency_ms)
        medians[tokens] = {c: statistics.median(values) for c, values in samples.items()}
    return medians


@contextlib.contextmanager
def live_bench(group: LayerGroup, cache: Path) -> Iterator[tuple[Runner, LiveBench]]:
    """With the crash journal, so that a config which kills one process does not kill the next."""
    journal = Journal(cache, group.environment, group.shape)
    with contextlib.closing(CompilerPool(compiler_count(1))) as pool, gpu_layers.as_served(group):
        runner = Runner(group, pool, journal, lambda records: None, journal.suspects(0).barred)
        bench = LiveBench(runner, Deadline.after(_BUILD_S))
        yield runner, bench
        bench.release()
        runner.close(serving=())


def _row(
    group: LayerGroup, bench: LiveBench, tokens: int, pick: Candidate, ms: Mapping[Candidate, float]
) -> dict[str, Any]:
    stock, computes = group.stock(tokens), gpu_layers.find_device() is not Device.DRY
    errors = {c: gpu_layers.error_against_float32(group, c, tokens) for c in {pick, stock}}
    return {
        "tokens": tokens,
        "calls": bench.calls(Bucket(tokens, tokens)),
        "stock_ms": ms[stock],
        "ours_ms": ms[pick],
        "stock_error": errors[stock] if computes else None,
        "ours_error": errors[pick] if computes else None,
        "up": pick.up.to_dict(),
        "down": pick.down.to_dict(),
    }

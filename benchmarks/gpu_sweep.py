"""The last stage of `gpu.py`: brute force over the stock tuner's configs, saved as a sweep."""

import dataclasses
import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gpu_layers
from gpu_compare import Report, live_bench, pick_of, time_side_by_side
from moe_autotune.deadline import Deadline
from moe_autotune.engine.group import LayerGroup
from moe_autotune.kernels import triton, triton_knobs
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.live import LiveBench
from moe_autotune.measure.resources import compiler_count
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Bucket, Candidate, Config
from moe_autotune.warmup.install import wait_until_built
from sweep import read_sweep

STOCK_TUNER_SPACE: dict[str, tuple[int, ...]] = {
    triton_knobs.BLOCK_M: (16, 32, 64, 128, 256),
    triton_knobs.BLOCK_N: (32, 64, 128, 256),
    triton_knobs.BLOCK_K: (64, 128, 256),
    triton_knobs.GROUP_M: (1, 16, 32, 64),
    triton_knobs.WARPS: (4, 8),
    triton_knobs.STAGES: (2, 3, 4, 5),
}
_COUNTS, _FINALISTS, _REHEARSED_CONFIGS = 4, 8, 3

Job = tuple[int, Config]
"""A token count and a config to time there."""


def is_complete(report: Report) -> bool:
    return "sweep" in report and not report["sweep"]["left"]


def advance(group: LayerGroup, report: Report, cache: Path, path: Path, end: Deadline) -> None:
    """Appends timings to the sweep at `path` until `end`. Adds the best so far to the report."""
    rows = report["rows"]
    places = sorted({round(i * (len(rows) - 1) / (_COUNTS - 1)) for i in range(_COUNTS)})
    rows = [rows[place] for place in places]
    jobs, done = _all_jobs(group, [row["tokens"] for row in rows]), _recorded(path)
    todo = [job for job in jobs if job not in done]
    with live_bench(group, cache) as (runner, bench):
        timed = _time(runner, bench, todo, path, end)
        runner.pool.cancel(Priority.RACE)
        report["sweep"] = {"timed": len(jobs) - len(todo) + timed, "left": len(todo) - timed}
        if report["sweep"]["timed"] >= len(rows):  # stock comes first, and a sweep needs it
            _add_the_best(runner, bench, rows, path)


def _all_jobs(group: LayerGroup, counts: Sequence[int]) -> list[Job]:
    """In a fixed random order, so that a sweep which is cut short is a fair sample."""
    family = group.family
    assert isinstance(family, triton.TritonFamily)
    grid = itertools.product(*STOCK_TUNER_SPACE.values())
    adapted = (family.adapt(Config(dict(zip(STOCK_TUNER_SPACE, v, strict=True)))) for v in grid)
    space = [config for config in dict.fromkeys(adapted) if config]
    space = [c for c, over in zip(space, family.overflows(space), strict=True) if not over]
    random.Random(0).shuffle(space)
    if gpu_layers.find_device() is not gpu_layers.Device.GPU:
        del space[_REHEARSED_CONFIGS:]
    stocks = [(tokens, group.stock(tokens).up) for tokens in counts]
    return list(dict.fromkeys([*stocks, *((t, config) for config in space for t in counts)]))


def _recorded(path: Path) -> set[Job]:
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {(row["num_tokens"], Config(row["config"])) for row in rows}


def _time(runner: Runner, bench: LiveBench, jobs: Sequence[Job], path: Path, end: Deadline) -> int:
    """One timing each, or null if it cannot run. Returns how many there was time for."""
    size, timed = 2 * _COUNTS * compiler_count(1), 0
    with path.open("a", buffering=1) as file:
        for first in range(0, len(jobs), size):
            for tokens, config in jobs[first : first + 2 * size]:  # the next batch compiles too
                bench.prepare(Bucket(tokens, tokens), _for_both(config))
            # By token count, because the bench makes new inputs whenever that changes.
            for tokens, config in sorted(jobs[first : first + size], key=lambda job: job[0]):
                candidate = _for_both(config)
                ready = wait_until_built(runner, candidate, tokens, end)
                if end.passed:
                    return timed
                latency_ms = bench.sample(Bucket(tokens, tokens), candidate) if ready else None
                bench.forget(candidate)
                if runner.failure:
                    raise RuntimeError(runner.failure)
                print(json.dumps(_sweep_row(runner, tokens, config, latency_ms)), file=file)
                timed += 1
    return timed


def _add_the_best(runner: Runner, bench: LiveBench, rows: list[dict[str, Any]], path: Path) -> None:
    """The least of many single timings is partly luck, so the best few are timed again."""
    try:
        recorded = read_sweep(path).microseconds
    except ValueError:  # the time ended before stock had been timed at every count
        return
    rows = [row for row in rows if row["tokens"] in recorded]
    finalists = {
        tokens: [_for_both(c) for c in sorted(times, key=times.__getitem__)[:_FINALISTS]]
        for tokens, times in recorded.items()
    }
    fields = {row["tokens"]: [pick_of(row), *finalists[row["tokens"]]] for row in rows}
    times = time_side_by_side(runner, bench, fields)
    for row in rows:
        ms = times[row["tokens"]]
        best = min(finalists[row["tokens"]], key=ms.__getitem__)
        row["brute_force"] = triton_knobs.label(best)
        row["brute_force_ms"], row["ours_beside_brute_force_ms"] = ms[best], ms[pick_of(row)]


def _for_both(config: Config) -> Candidate:
    return Candidate(triton.NAME, config, config)


def _sweep_row(
    runner: Runner, tokens: int, config: Config, latency_ms: float | None
) -> dict[str, Any]:
    adapter, shape = runner.adapter, runner.adapter.shape
    return {
        "num_tokens": tokens,
        "num_experts": shape.num_experts,
        "shard_intermediate_size": shape.up_columns,
        "hidden_size": shape.hidden_size,
        "topk": shape.topk,
        "dtype": "fp8_w8a8" if shape.quantization else None,
        "quant_block": shape.quant_block,
        "kernel_time": latency_ms and round(latency_ms * 1000, 2),
        "config": config.to_dict(),
        "stock": config == adapter.stock(tokens).up,
        "device": adapter.environment.device,
        "limits": {
            "backend" if name == "platform" else name: value
            for name, value in dataclasses.asdict(adapter.limits).items()
        },
    }

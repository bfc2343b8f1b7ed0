"""The last stage of `gpu.py`: brute force over the stock tuner's configs, saved as a sweep."""

import contextlib
import dataclasses
import itertools
import json
import random
from collections.abc import Sequence
from pathlib import Path

import gpu_layers
from gpu_compare import pick_of
from gpu_results import Report, Row
from gpu_timing import open_runner, time_side_by_side
from moe_autotune.deadline import Deadline
from moe_autotune.engine.group import LayerGroup
from moe_autotune.families import triton, triton_knobs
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
    stocks = [(row["tokens"], group.stock(row["tokens"]).up) for row in rows]
    grid = ((row["tokens"], config) for config in _space(group) for row in rows)
    jobs, done = [job for job in grid if job not in stocks], recorded(path)
    with open_runner(group, cache) as runner:
        # Stock comes first, because a sweep cannot be read without it.
        _time(runner, [job for job in (*stocks, *jobs) if job not in done], path, end)
        runner.pool.cancel(Priority.RACE)
        done = recorded(path)
        ran = [done[job] for job in jobs if job in done]
        report["sweep"] = {
            "timed": len(ran),
            "failed": ran.count(False),
            "left": len(jobs) - len(ran),
        }
        if any(ran) and all(map(done.get, stocks)):
            _add_the_best(runner, rows, path)


def recorded(path: Path) -> dict[Job, bool]:
    """Returns the jobs that the sweep at `path` has done, and whether each config could run."""
    rows = map(json.loads, _whole_lines(path).splitlines())
    return {(row["num_tokens"], Config(row["config"])): bool(row["kernel_time"]) for row in rows}


def _whole_lines(path: Path) -> bytes:
    """A process that was killed may have left half a line at the end."""
    data = path.read_bytes() if path.exists() else b""
    return data[: data.rfind(b"\n") + 1]


def _space(group: LayerGroup) -> list[Config]:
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
    return space


def _time(runner: Runner, jobs: Sequence[Job], path: Path, end: Deadline) -> None:
    """Records one timing of each job, as a race would take it, or null if it cannot run."""
    size, bench = 2 * _COUNTS * compiler_count(1), LiveBench(runner, end)
    with path.open("a", buffering=1) as file, contextlib.ExitStack() as cleanup:
        cleanup.callback(bench.release)
        file.truncate(len(_whole_lines(path)))
        for first in range(0, len(jobs), size):
            for tokens, config in jobs[first : first + 2 * size]:  # the next batch compiles too
                bench.prepare(Bucket(tokens, tokens), _candidate(runner.group, tokens, config))
            # By token count, because the bench makes new inputs whenever that changes.
            for tokens, config in sorted(jobs[first : first + size], key=lambda job: job[0]):
                candidate = _candidate(runner.group, tokens, config)
                ready = wait_until_built(runner, candidate, tokens, end)
                if end.passed:
                    return
                latency_ms = bench.sample(Bucket(tokens, tokens), candidate) if ready else None
                bench._stopwatches.pop(candidate, None)  # Its graph holds memory.
                if runner.failure:
                    raise RuntimeError(runner.failure)
                file.write(json.dumps(_sweep_row(runner, tokens, config, latency_ms)) + "\n")


def _add_the_best(runner: Runner, rows: list[Row], path: Path) -> None:
    """The least of many single timings is partly luck, so the best few are timed again."""
    finalists = {}
    for tokens, times in read_sweep(path).microseconds.items():
        fastest = (
            _candidate(runner.group, tokens, c) for c in sorted(times, key=times.__getitem__)
        )
        # A config that ran at one count may since have crashed at another.
        finalists[tokens] = [c for c in fastest if runner.rules.may_run(c, tokens)][:_FINALISTS]
    fields = {row["tokens"]: [pick_of(row), *finalists[row["tokens"]]] for row in rows}
    latencies = time_side_by_side(runner, fields)
    for row in rows:
        ms = latencies[row["tokens"]]
        best = min(finalists[row["tokens"]], key=ms.__getitem__)
        row["brute_force"] = triton_knobs.label(best)
        row["brute_force_ms"], row["ours_beside_brute_force_ms"] = ms[best], ms[pick_of(row)]


def _candidate(group: LayerGroup, tokens: int, config: Config) -> Candidate:
    """A config serves both GEMMs, except that stock keeps any down config of its own."""
    stock = group.stock(tokens)
    return stock if config == stock.up else Candidate(triton.NAME, config, config)


def _sweep_row(runner: Runner, tokens: int, config: Config, latency_ms: float | None) -> Row:
    group, shape = runner.group, runner.group.shape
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
        "stock": config == group.stock(tokens).up,
        "device": group.environment.device,
        "limits": {
            "backend" if name == "platform" else name: value
            for name, value in dataclasses.asdict(group.limits).items()
        },
    }

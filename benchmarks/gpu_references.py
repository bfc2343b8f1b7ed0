"""What `gpu.py` holds the Triton kernel against, and the table that it prints."""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from moe_autotune.errors import describe
from moe_autotune.hosting.group import LayerGroup
from moe_autotune.measure.inputs import Inputs, Routing
from moe_autotune.measure.timers import Timer, make_timer
from moe_autotune.records import INTERPRETER_DEVICE
from moe_autotune.workload.routing import RACE_ROUTING
from moe_autotune_vllm.standalone import default_backend

_COLUMNS = ("stock_ms", "ours_ms", "brute_force_ms", "roofline_ms", "default_backend_ms")


@torch.inference_mode()
def add_references(adapter: LayerGroup, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Adds the roofline and the default backend, on the rows' own routing draws."""
    shape = adapter.shape
    timer = make_timer(adapter.device, interpreted=adapter.environment.interpreted)
    bytes_per_ms, flops_per_ms = _peaks(adapter, timer)
    draws = {}
    for row in rows:
        inputs = Inputs(adapter, seed=row["tokens"])
        hidden = inputs.hidden(row["tokens"])
        routings = [inputs.routing(hidden, RACE_ROUTING, len(hidden)) for _ in range(row["calls"])]
        draws[row["tokens"]] = hidden, routings
        active = statistics.fmean(len(set(r.ids.flatten().tolist())) for r in routings)
        flops = 2 * row["tokens"] * shape.topk * shape.expert_bytes / shape.weight_bytes
        row["roofline_ms"] = max(active * shape.expert_bytes / bytes_per_ms, flops / flops_per_ms)
    try:
        backend, run = default_backend(adapter)
        for row in reversed(rows):  # the largest first, which sizes the workspace once
            if run:
                work = functools.partial(_run_all, run, *draws[row["tokens"]])
                row["default_backend_ms"] = _median_ms(timer, work) / row["calls"]
    except Exception as error:  # noqa: BLE001 - another library's kernel, which may be missing
        backend = f"cannot run here ({describe(error)})"
    timer.close()
    return {
        "environment": dataclasses.asdict(adapter.environment),
        "shape": dataclasses.asdict(shape),
        "default_backend": backend,
        "rows": rows,
    }


def print_report(name: str, report: dict[str, Any]) -> None:
    rows, device = report["rows"], report["environment"]["device"]
    print(f"\n{name} on {device}; the default backend is {report['default_backend']}")
    print("tokens", *(f"{column:>18}" for column in _COLUMNS))
    for row in rows:
        cells = (f"{row[column]:.4f}" if column in row else "-" for column in _COLUMNS)
        print(f"{row['tokens']:>6}", *(f"{cell:>18}" for cell in cells))
    if device == INTERPRETER_DEVICE:
        print("A rehearsal: these timings say nothing about a GPU, so no ratio is given.")
        return
    gain = statistics.geometric_mean(row["stock_ms"] / row["ours_ms"] for row in rows)
    gap = statistics.geometric_mean(row["ours_ms"] / row["brute_force_ms"] for row in rows)
    print(f"geometric means: {gain:.3f}x as fast as stock, {gap:.4f} of brute force's time")


def _peaks(adapter: LayerGroup, timer: Timer) -> tuple[float, float]:
    """Measured, not from a data sheet: a large copy, and a large 16-bit matrix product."""
    side = 256 if adapter.environment.interpreted else 8192
    left = torch.randn((side, side), dtype=torch.bfloat16, device=adapter.device)
    source, product = left.repeat(8, 1), torch.empty_like(left)
    target = torch.empty_like(source)
    copy_ms = _median_ms(timer, lambda: target.copy_(source))
    product_ms = _median_ms(timer, lambda: torch.matmul(left, left.T, out=product))
    fp8_factor = 2 / adapter.shape.weight_bytes
    return 2 * source.nbytes / copy_ms, fp8_factor * 2 * side**3 / product_ms


def _run_all(run: Callable[..., object], hidden: torch.Tensor, routings: list[Routing]) -> None:
    for routing in routings:
        run(hidden, routing.weights, routing.ids)


def _median_ms(timer: Timer, work: Callable[[], object]) -> float:
    work()
    stopwatch = timer.prepare(work)
    return statistics.median(stopwatch() for _ in range(9))

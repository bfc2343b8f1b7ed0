"""What `gpu.py` holds the Triton kernel against: the roofline, and vLLM's default backend."""

import functools
import statistics
from collections.abc import Callable

import torch

import gpu_layers
from gpu_compare import Report
from moe_autotune.engine.group import LayerGroup
from moe_autotune.errors import describe
from moe_autotune.measure.inputs import Inputs, RoutingDraw
from moe_autotune.measure.routing import RACE_ROUTING
from moe_autotune.measure.timers import Timer, make_timer

_RESOLUTION_MS = 0.0005
"""The resolution of CUDA's events."""


def add_references(adapter: LayerGroup, report: Report) -> None:
    """Both are worked out on the routing draws that the report's rows were timed on."""
    with gpu_layers.as_served(adapter):
        report["default_backend"] = _measure(adapter, report)


def _measure(adapter: LayerGroup, report: Report) -> str:
    """Returns the default backend's name."""
    rows = report["rows"]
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
        backend, run = _default_backend(adapter)
        for row in reversed(rows):  # the largest first, which sizes the workspace once
            if run:
                work = functools.partial(_run_all, run, *draws[row["tokens"]])
                row["default_backend_ms"] = _median_ms(timer, work) / row["calls"]
    except Exception as error:  # noqa: BLE001 - another library's kernel, which may be missing
        backend = f"cannot run here ({describe(error)})"
    timer.close()
    return backend


def _default_backend(adapter: LayerGroup) -> tuple[str, Callable[..., object] | None]:
    """Returns the backend that vLLM would choose here, and a function to run it if it compares.

    The function takes hidden states, top-k weights and ids.
    """
    if adapter.environment.engine != "vllm":
        return "not compared in SGLang", None
    from moe_autotune_vllm import symbols
    from moe_autotune_vllm.layer import ExpertsLayer

    if adapter.shape.quantization:
        return "not compared for quantized layers", None
    layer, oracle = adapter.layers[0], symbols.unquantized_oracle
    assert isinstance(layer, ExpertsLayer)
    config = layer.experts.moe_config
    with symbols.set_current_config(symbols.VllmConfig()):
        backend, experts_class = oracle.select_unquantized_moe_backend(config)
        if experts_class is symbols.TritonExperts:
            return "Triton", None
        if experts_class.is_monolithic():
            return f"{backend.value}, which does its own routing and is not compared", None
        w1, w2 = oracle.convert_to_unquantized_kernel_format(
            backend, config, layer.w1.clone(), layer.w2.clone()
        )
        quantization = symbols.FusedMoEQuantConfig.make()
        kernel = oracle.make_unquantized_moe_kernel(quantization, config, backend, experts_class)

    def run(hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> object:
        experts = config.num_experts
        return kernel.apply(hidden, w1, w2, weights, ids, config.activation, experts, None, False)

    return backend.value, run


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


def _run_all(run: Callable[..., object], hidden: torch.Tensor, routings: list[RoutingDraw]) -> None:
    for routing in routings:
        run(hidden, routing.weights, routing.ids)


def _median_ms(timer: Timer, work: Callable[[], object]) -> float:
    work()
    stopwatch = timer.prepare(work)
    # In a rehearsal, a copy or a library's kernel takes no time at all.
    return max(statistics.median(stopwatch() for _ in range(9)), _RESOLUTION_MS)

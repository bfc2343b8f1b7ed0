"""What `gpu.py` holds our picks against: the roofline, and the engine's default backend."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gpu_compare import pick_of
from gpu_results import Report, Row
from gpu_timing import FreshDraws, RunLayer, open_runner, stopwatch_of, take_turns
from moe_autotune.backends import flashinfer
from moe_autotune.deadline import Deadline
from moe_autotune.devices import GPUS
from moe_autotune.engine.description import known_engines
from moe_autotune.engine.group import LayerGroup
from moe_autotune.errors import UnsupportedError, describe
from moe_autotune.formats.model_weights import Weights
from moe_autotune.measure.runner import Runner
from moe_autotune.offline.defaults import Case
from moe_autotune.offline.plugin import plugin_of

_GPUS = {80: "A100", 86: "A100", 89: "L40S", 90: "H100", 100: "B200", 103: "B200"}
"""By compute capability, a GPU with the same default backends."""


class Default(NamedTuple):
    """The engine's default backend for a layer."""

    name: str
    """What the report says of it."""
    run: RunLayer | None = None
    """It is None if the backend is not timed."""


def is_complete(report: Report) -> bool:
    return bool(report.get("has_references"))


def timings_in(report: Report) -> int:
    return sum("default_backend_ms" in row for row in report.get("rows", ()))


def add_references(group: LayerGroup, report: Report, cache: Path, end: Deadline) -> Iterator[None]:
    """Adds to the report until `end`, and yields after each step, so that the caller can save it.

    FlashInfer can take minutes to compile and tune, so each token count is a step.
    """
    with open_runner(group, cache) as runner:
        _add_rooflines(runner, report["rows"])
        yield
        default = Default(_with_every_library(group) or "unknown")
        try:
            default = default_backend(group)
            report["default_backend"] = default.name
            yield
            # The largest count comes first, which sizes the workspace once.
            for row in reversed(report["rows"]):
                if default.run and "default_backend_ms" not in row:
                    if end.passed:
                        return
                    _time_beside_ours(runner, default.run, row)
                    yield
        except Exception as error:  # noqa: BLE001 - another library's kernel can fail in any way
            report["default_backend"] = f"{default.name}, which failed here ({describe(error)})"
        report["has_references"] = True
        yield


def default_backend(group: LayerGroup) -> Default:
    """The engine falls back on Triton if a library is missing, so `plan`'s table is asked too."""
    is_asked = group.environment.engine == "vllm" and not group.shape.quantization
    # In a partial install, vLLM cannot even import the backends that it would ask.
    with contextlib.suppress(ImportError):
        if is_asked and (chosen := _other_choice_of_vllm(group)):
            return chosen
    usual = _with_every_library(group)
    if usual is None:
        return Default("not known for this GPU")
    if usual == "triton":
        return Default("Triton")
    if is_asked:
        return Default(f"{usual}, which is not compared, as this host lacks what it needs to run")
    return Default(f"{usual}, which is not compared for this engine and these weights")


def _with_every_library(group: LayerGroup) -> str | None:
    shape, gpu = group.shape, GPUS.get(_GPUS.get(group.limits.capability, ""))
    if gpu is None:
        return None
    weights = Weights(shape.quantization, shape.quant_block)
    defaults = plugin_of(known_engines()[group.environment.engine]).DEFAULTS
    default = defaults.backend(Case(shape, weights, "", gpu))
    return default.backend if default else None


def _other_choice_of_vllm(group: LayerGroup) -> Default | None:
    """Returns vLLM's backend for 16-bit weights on this host, unless that is Triton."""
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
    from vllm.model_executor.layers.fused_moe.oracle import unquantized as oracle

    from moe_autotune_vllm import symbols
    from moe_autotune_vllm.layer import ExpertsLayer

    layer = group.layers[0]
    assert isinstance(layer, ExpertsLayer)
    config = layer.experts.moe_config
    with symbols.set_current_config(VllmConfig()):
        backend, experts_class = oracle.select_unquantized_moe_backend(config)
        if experts_class is symbols.TritonExperts:
            return None
        if experts_class.is_monolithic():
            return Default(f"{backend.value}, which does its own routing and is not compared")
        w1, w2 = oracle.convert_to_unquantized_kernel_format(
            backend, config, layer.w1.clone(), layer.w2.clone()
        )
        quantization = FusedMoEQuantConfig.make()
        kernel = oracle.make_unquantized_moe_kernel(quantization, config, backend, experts_class)

    def run(hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> object:
        experts = config.num_experts
        return kernel.apply(hidden, w1, w2, weights, ids, config.activation, experts, None, False)

    return Default(backend.value, _tuned(run) if "FlashInfer" in backend.value else run)


def _tuned(run: RunLayer) -> RunLayer:
    """Have FlashInfer tune each token count at its first call, as a server has it do at warmup."""
    tuned: set[int] = set()

    def run_tuned(hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> object:
        call = functools.partial(run, hidden, weights, ids)
        if len(hidden) not in tuned:
            flashinfer.tune_bucket(len(hidden), call)
            if not flashinfer.has_tactics():
                raise UnsupportedError("its tuner chose no tactic")
            tuned.add(len(hidden))
        return call()

    return run_tuned


def _time_beside_ours(runner: Runner, run: RunLayer, row: Row) -> None:
    """Ours is timed again, as the row may come from another host."""
    draws = FreshDraws(runner.group, row["tokens"])
    # The default goes first, because it may move the workspace, to which a graph would point.
    stopwatches = {
        "default_backend_ms": draws.stopwatch(runner.timer, run),
        "ours_beside_default_backend_ms": stopwatch_of(runner, pick_of(row), draws),
    }
    row.update(take_turns(runner.group, stopwatches))


def _add_rooflines(runner: Runner, rows: list[Row]) -> None:
    """They are worked out for the routing draws that the rows were timed on."""
    shape, (bytes_per_ms, flops_per_ms) = runner.group.shape, _peaks(runner)
    for row in rows:
        routings = FreshDraws(runner.group, row["tokens"]).routings
        active = statistics.fmean(len(set(r.ids.flatten().tolist())) for r in routings)
        flops = 2 * row["tokens"] * shape.topk * shape.expert_bytes / shape.weight_bytes
        roofline_ms = max(active * shape.expert_bytes / bytes_per_ms, flops / flops_per_ms)
        row.setdefault("roofline_ms", roofline_ms)


@triton.jit  # type: ignore[untyped-decorator]
def _read(words: tl.tensor, maxima: tl.tensor, TILE: tl.constexpr) -> None:
    """A copy would not do: in a graph, an H100 moves 2.4 TB/s that way, and reads 3.15."""
    first = tl.program_id(0).to(tl.int64) * TILE
    tl.store(maxima + tl.program_id(0), tl.max(tl.load(words + first + tl.arange(0, TILE))))


def _peaks(runner: Runner) -> tuple[float, float]:
    """Measured, not from a data sheet: a kernel that only reads, and a 16-bit matrix product."""
    group = runner.group
    side = 256 if group.environment.interpreted else 8192
    left = torch.randn((side, side), dtype=torch.bfloat16, device=group.device)
    source, product = left.repeat(8, 1), torch.empty_like(left)
    words, tile = source.view(torch.int32), 8192
    maxima = words.new_empty(words.numel() // tile)

    def median_ms(work: Callable[[], object]) -> float:
        work()
        return take_turns(group, {work: runner.timer.prepare(work)})[work]

    read_ms = median_ms(lambda: _read[(len(maxima),)](words, maxima, tile, num_warps=8))
    product_ms = median_ms(lambda: torch.matmul(left, left.T, out=product))
    fp8_factor = 2 / group.shape.weight_bytes
    return source.nbytes / read_ms, fp8_factor * 2 * side**3 / product_ms

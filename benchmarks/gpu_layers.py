"""The layers that `gpu.py` and the GPU tests run, and the float32 reference for their outputs."""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
from collections.abc import Iterator
from enum import StrEnum
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from moe_autotune.records import INTERPRETER_DEVICE, Candidate, LayerShape

if TYPE_CHECKING:  # Triton must not be imported before it is known whether it is to interpret
    from moe_autotune.engine.group import LayerGroup

SHAPES = {
    "mixtral-tp1": LayerShape(8, 2, 4096, 14336, "bfloat16"),
    "mixtral-tp2": LayerShape(8, 2, 4096, 14336, "bfloat16", tp_size=2),
    "deepseek-v3-tp8": LayerShape(
        256, 8, 7168, 2048, "bfloat16", quantization="fp8_block", quant_block=128, tp_size=8
    ),
    "qwen3-30b-a3b": LayerShape(128, 8, 2048, 768, "bfloat16"),
}
MAX_ERROR = {"": 0.02, "int4_wo": 0.02, "fp8_block": 0.1}
"""Of a row's norm, by quantization. fp8 rounds the activations before each GEMM, by about 3%."""
MAX_KEPT_MIB = 64
"""The device memory that may stay in use after tuning, for the code of loaded kernels."""
FIRST_USE_MIB = 80
"""What the first tuning of a bare process kept on an H100, and neither a later one nor a server."""


class Device(StrEnum):
    GPU = "a GPU"
    DRY = "a CUDA device that computes nothing"
    INTERPRETER = "Triton's interpreter"


@functools.cache
def find_device() -> Device:
    if not torch.cuda.is_available():
        return Device.INTERPRETER
    total = torch.tensor([20.0, 22.0], device="cuda").sum().item()
    return Device.GPU if total == 42 else Device.DRY


def device_name() -> str:
    is_interpreted = find_device() is Device.INTERPRETER
    return INTERPRETER_DEVICE if is_interpreted else torch.cuda.get_device_name()


def enter(engine: str) -> None:
    """Call before the engine or Triton is imported."""
    emulation = importlib.import_module(f"moe_autotune_{engine}.emulation")
    os.environ.update(emulation.LOOPBACK if engine == "vllm" else emulation.loopback())
    if find_device() is Device.INTERPRETER:
        emulation.enter()
    elif find_device() is Device.DRY:
        from tests.dry.stand_ins import pass_the_output_check

        pass_the_output_check()
        # The dry device turns DeepGEMM off to spare its builds, and vLLM's fp8 would then take
        # other kernels than on a GPU. No layer here launches DeepGEMM.
        os.environ.pop("VLLM_USE_DEEP_GEMM", None)


def build(engine: str, shape: LayerShape, max_tokens: int) -> "LayerGroup":
    """One layer with random weights, which has run once, as in an engine's memory profile."""
    device = torch.device("cuda", 0)
    if find_device() is Device.INTERPRETER:
        tiny = {"num_experts": 8, "topk": 2, "hidden_size": 128, "inter_size": 128 * shape.tp_size}
        device, shape = torch.device("cpu"), dataclasses.replace(shape, **tiny)  # type: ignore[arg-type]
    elif engine == "vllm" and shape.quantization == "fp8_block":
        _standalone(engine).scale_as_with_deep_gemm()
    group: LayerGroup = _standalone(engine).standalone_adapter(shape, device, max_tokens)
    with as_served(group):
        group.run(group.stock(max_tokens), 0, *_inputs(group, max_tokens))
    return group


def with_our_kernels(group: "LayerGroup") -> "list[LayerGroup]":
    """Returns the group of our kernels, if they can serve the layer, and then the given one."""
    from moe_autotune.engine.own_group import with_own_groups

    with as_served(group):
        return with_own_groups([group])


def served_at(group: "LayerGroup", tokens: int) -> Candidate:
    layer = group.layers[0]
    return layer.front.winners.get(tokens) or layer.slot.winners.get(tokens) or group.stock(tokens)


def in_inference_mode(group: "LayerGroup") -> bool:
    return group.environment.engine == "vllm"


@contextlib.contextmanager
def as_served(group: "LayerGroup") -> Iterator[None]:
    with torch.inference_mode() if in_inference_mode(group) else torch.no_grad():
        yield


def free_mib() -> int | None:
    """As the driver reports it. None under the interpreter."""
    if find_device() is Device.INTERPRETER:
        return None
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] >> 20


def error_against_float32(
    group: "LayerGroup", candidate: Candidate, tokens: int, padding: int = 0
) -> float:
    """The worst row's distance from the reference, as a share of its norm. NaN counts as inf.

    The last `padding` rows go to no expert, and hold NaN, which must not reach any other row.
    """
    real, either = tokens - padding, with_our_kernels(group)[0]
    with as_served(group):
        hidden, weights, ids = _inputs(group, tokens)
        hidden[real:], ids[real:] = torch.nan, -1
        output = either.run(candidate, 0, hidden, weights, ids)[:real].float()
        expected = _in_float32(group, hidden[:real].float(), weights[:real].float(), ids[:real])
        norms = expected.norm(dim=1)
        # Under EP, a row whose experts are all on other ranks must be zero, and has no norm.
        errors = (output - expected).norm(dim=1) / torch.where(norms > 0, norms, norms.mean())
        return float(errors.nan_to_num(torch.inf, torch.inf).max())


def _inputs(group: "LayerGroup", tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """New at every call, so that no output can be left over in scratch memory."""
    from moe_autotune.measure.inputs import Inputs
    from moe_autotune.measure.routing import RACE_ROUTING

    inputs = Inputs(group, seed=int(torch.randint(1 << 30, ())))
    hidden = inputs.hidden(tokens)
    routing = inputs.routing(hidden, RACE_ROUTING, tokens)
    return hidden, routing.weights, routing.ids


def _in_float32(
    group: "LayerGroup", hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """Every expert takes every token, and the router's weight for most of them is zero."""
    output, block = torch.zeros_like(hidden), group.shape.quant_block

    def matrix(expert: int, values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
        if scales is None:
            return values[expert].float()
        rows, columns = scales[expert].shape
        tiles = values[expert].float().view(rows, block, columns, block)
        return (tiles * scales[expert].view(rows, 1, columns, 1)).view(values[expert].shape)

    first, second = _standalone(group.environment.engine).plain_weights(group.layers[0])
    # The layer is the first rank's, so an expert's id is the same among its experts and among all.
    for expert in range(group.shape.local_experts):
        gate, up = (hidden @ matrix(expert, *first).T).chunk(2, dim=1)
        result = (torch.nn.functional.silu(gate) * up) @ matrix(expert, *second).T
        output += result * (weights * (ids == expert)).sum(dim=1, keepdim=True)
    return output


def _standalone(engine: str) -> ModuleType:
    return importlib.import_module(f"lone_layers.in_{engine}")

"""Describes a model that SGLang has built outside a server to a backend race."""

import functools
import inspect
import sys
from typing import Any

import torch

from moe_autotune.engine.group import LayerGroup
from moe_autotune.errors import UnsupportedError
from moe_autotune.offline.first_rank import Contestant
from moe_autotune.offline.random_weights import Layout
from moe_autotune_sglang import symbols
from moe_autotune_sglang.backends import source_of
from moe_autotune_sglang.discovery import shape_of
from moe_autotune_sglang.layer import locally

_HOPPER, _BLACKWELL = 90, 100
_FP8, _MXFP4 = ("fp8", "fp8_block"), ("w4a16_mxfp4", "w4a8_mxfp4_mxfp8")
_NVFP4 = ("nvfp4", "w4a16_nvfp4")
_BACKENDS = {
    "triton": (0, ("", *_FP8, "int4_wo", "w4a16_mxfp4")),
    "marlin": (0, ("int4_wo", *_MXFP4, *_NVFP4)),
    "deep_gemm": (_HOPPER, ("", "fp8_block", *_MXFP4)),
    "cutlass": (_HOPPER, ("fp8_block",)),
    "hpc_ops": (_HOPPER, _FP8),
    "humming": (_HOPPER, ("w4a8_mxfp4_mxfp8",)),
    "flashinfer_cutlass": (_HOPPER, ("", "fp8", "nvfp4")),
    "flashinfer_mxfp4": (_HOPPER, _MXFP4),
    "flashinfer_trtllm": (_BLACKWELL, ("", *_FP8, "int4_wo", "nvfp4")),
    "flashinfer_trtllm_routed": (_BLACKWELL, ("", "fp8_block", "nvfp4")),
    "flashinfer_cutedsl": (_BLACKWELL, ("nvfp4",)),
}
"""For each backend, the least compute capability and the kinds of weights on which it is tried.

SGLang cannot be asked whether it accepts one. It refuses only while it builds or runs the layer.
"""
_SWAPPED_ON_TRTLLM = ("Fp8MoEMethod", "UnquantizedFusedMoEMethod", "CompressedTensorsMxInt4MoE")


def layout_of(model_config: Any, module: Any) -> Layout:
    shape = shape_of(module, model_config, redundant=0)
    method = getattr(module, "scheme", None) or module.quant_method
    # SGLang's loader has two ways to put the up projection first, and each undoes the other.
    by_method = bool(getattr(module.quant_method, "load_up_proj_weight_first", False))
    by_backend = module.use_flashinfer_trtllm_moe and type(method).__name__ in _SWAPPED_ON_TRTLLM
    # gpt-oss, the model with biases, interleaves the gate's rows with the up projection's.
    halves = 2 if shape.gated and not shape.bias else 1
    return Layout(shape.hidden_size, shape.up_columns, halves, by_method != by_backend)


def contestant(model: Any, blocks: Any, group: LayerGroup) -> Contestant:
    pairs = [
        (module, router)
        for block in blocks
        for module in block.children()
        if isinstance(module, symbols.FusedMoE)
        for router in block.children()
        if isinstance(router, symbols.TopK)
    ]
    if not pairs:
        raise UnsupportedError("this model routes in a way of its own, which a race cannot imitate")
    for _, router in pairs:
        if router.topk_config.correction_bias is not None:
            router.topk_config.correction_bias.data.zero_()
    _limit_deep_gemm(group)
    return Contestant(
        implementation=symbols.option(None, "moe_runner_backend"),
        layer_count=sum(isinstance(m, symbols.FusedMoE) for m in model.modules()),
        modules=[module for module, _ in pairs],
        layers=[functools.partial(_run, *pair) for pair in pairs],
        rivals=functools.partial(_rivals, group),
    )


def _limit_deep_gemm(group: LayerGroup) -> None:
    """DeepGEMM's layout depends on the free memory, so it is told what a server would have."""
    runner = sys.modules.get(symbols.DEEP_GEMM_RUNNER)
    if runner and group.device.type == "cuda":
        total = torch.cuda.get_device_properties(group.device).total_memory
        free = total * (1 - symbols.option(None, "mem_fraction_static"))
        limit = runner.set_masked_standard_layout_memory_budget
        takes_ranks = "all_rank" in inspect.signature(limit).parameters
        limit(int(free), **{"all_rank": True} if takes_ranks else {})


def _run(module: Any, router: Any, hidden: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    config, width = module.moe_runner_config, hidden.size(1)
    # Only the routers that have a bias are given 32-bit logits.
    if router.topk_config.correction_bias is None:
        logits = logits.to(hidden.dtype)
    # DeepGEMM empties the tensor object that it is given, so it gets a view.
    hidden, padding = hidden.view_as(hidden), config.hidden_size - width
    with locally(config):
        routing = router(hidden, logits)
        if padding:
            hidden = torch.nn.functional.pad(hidden, (0, padding))
        combine_input = module.run_moe_core(module.dispatcher.dispatch(hidden, routing))
    output: torch.Tensor = combine_input.hidden_states
    return output.flatten(1)[:, :width]


def _rivals(group: LayerGroup) -> list[str]:
    capability = 0 if group.environment.interpreted else group.limits.capability
    default = group.layers[0].backend.kernel_source
    return [
        name
        for name, (least, weights) in _BACKENDS.items()
        if capability >= least and group.shape.quantization in weights
        if source_of(name) != default
    ]

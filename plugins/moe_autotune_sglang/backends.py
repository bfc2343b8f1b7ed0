"""Describes a layer's backend and weights, from the kernel call that a probe of it reached."""

import dataclasses
from typing import Any

import torch

from moe_autotune.engine.device import current_platform
from moe_autotune.engine.layer import Backend, switched_on
from moe_autotune.families import Features, as_held, marlin, triton
from moe_autotune.quantization import w8a8
from moe_autotune.records import Candidate, LayerShape
from moe_autotune_sglang import symbols
from moe_autotune_sglang.description import DESCRIPTION
from moe_autotune_sglang.launch import Reached

TRITON_SOURCE, MARLIN_SOURCE = "sglang_fused_moe_triton", "sglang_marlin_moe"
_KINDS = {
    "w4a16nvfp4": "w4a16_nvfp4",
    "nvfp4": "nvfp4",
    "mxfp4": "w4a16_mxfp4",
    "w4afp8": "w4afp8",
    "int4": "int4_wo",
    "int8": "int8",
}
"""The kinds of weights, by a part of the quantization scheme's name. The first match holds."""


def on_triton(module: Any, shape: LayerShape, reached: Reached) -> tuple[LayerShape, Backend]:
    given = reached.arguments
    block = min((size for size in given["block_shape"] or () if size > 0), default=0)
    kinds = {
        "use_fp8_w8a8": w8a8("fp8", block),
        "use_int8_w8a8": w8a8("int8", block),
        "use_int8_w8a16": "int8_wo",
        "use_int4_w4a16": "int4_wo",
    }
    shape = dataclasses.replace(
        shape,
        quantization=next((kind for flag, kind in kinds.items() if given[flag]), ""),
        quant_block=block,
        quant_detail="per channel per token" if given["per_channel_quant"] else shape.quant_detail,
    )
    grouped = bool(block) and shape.quantization.endswith("_wo")
    held = as_held(shape, given["w2"].size(1), given["w1"].size(1) // (1 + shape.gated))
    if given.get("w2_block_shape"):
        # The blocks are narrower than they are deep, and only their depth limits the K tile.
        held = dataclasses.replace(held, quant_block=given["block_shape"][1])
    platform = current_platform()

    def stock(tokens: int) -> Candidate:
        up, (down, _) = reached.stock(tokens)
        return Candidate(triton.NAME, *(triton.as_launched(c, platform) for c in (up, down or up)))

    def config_file() -> str:
        symbols.verify(symbols.FILES)
        experts, _, width = given["w2_shape"]
        blocks = given["block_shape"] and list(given["block_shape"])
        kind = given["dtype"], blocks, given["per_channel_quant"]
        return str(symbols.config_file_name(experts, width, *kind))

    kernel = symbols.grouped_kernel if grouped else symbols.kernel
    features = DESCRIPTION.features if symbols.has_tma() else Features()
    backend = Backend(TRITON_SOURCE, stock, held, features, kernel, config_file=config_file)
    return shape, dataclasses.replace(backend, switches=_triton_switches(module, shape))


def _triton_switches(module: Any, shape: LayerShape) -> frozenset[str]:
    can_sum = shape.topk + shape.fused_shared > 2 and not shape.quantization.endswith("_wo")
    sums = can_sum and symbols.option(None, "enable_fused_moe_sum_all_reduce")
    interleaved = getattr(module.quant_method, "w13_swiglu_interleaved", False)
    has_padding = getattr(symbols.fused_moe, "padding_size", False)
    return switched_on(
        {
            "--enable-fused-moe-sum-all-reduce": sums,
            "SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED": interleaved,
            "SGLANG_MOE_PADDING": has_padding and shape.quantization in ("fp8", "int8"),
        }
    )


def on_marlin(shape: LayerShape, reached: Reached) -> tuple[LayerShape, Backend]:
    given = reached.arguments
    if given["w1_global_scale"] is not None:
        kind = "w4a16_nvfp4"
    elif given["w1_scale"].dtype == torch.float8_e8m0fnu:
        kind = "w4a16_mxfp4" if given["num_bits"] == 4 else "fp8_wo"
    else:
        kind = "fp8_wo" if shape.quantization.startswith("fp8") else f"int{given['num_bits']}_wo"
    hidden_size, groups = given["w1"].size(1) * marlin.WEIGHT_TILE, given["w1_scale"].size(1)
    shape = dataclasses.replace(
        shape,
        quantization=kind,
        quant_block=hidden_size // groups if groups > 1 else 0,
        quant_detail="" if given["w1_zeros"] is None else "with zero points",
    )
    held = as_held(shape, hidden_size, given["w2"].size(1) * marlin.WEIGHT_TILE)
    return shape, Backend(MARLIN_SOURCE, lambda t: marlin.of_size(reached.stock(t)), held)


def guess_quantization(module: Any) -> tuple[str, int]:
    """Returns the kind of weights and their block size, as far as they show without a probe."""
    config, weights = module.quant_config, getattr(module, "w13_weight", None)
    dtype = str(getattr(weights, "dtype", ""))
    if config is None or dtype in ("torch.float16", "torch.bfloat16", "torch.float32"):
        return "", 0
    # Such experts are fp4, although the rest of the checkpoint is fp8.
    if getattr(module.quant_method, "is_fp4_expert", False):
        return "w4a8_mxfp4_mxfp8", 0
    if "float8" in dtype:
        block = min(getattr(config, "weight_block_size", None) or [0])
        return w8a8("fp8", block), block
    scheme = getattr(module, "scheme", None) or module.quant_method
    name = type(scheme).__name__.lower()
    bits = getattr(scheme, "num_bits", None) or getattr(config, "weight_bits", None)
    otherwise = f"int{bits}_wo" if bits else config.get_name()
    return next((kind for part, kind in _KINDS.items() if part in name), otherwise), 0


def source_of(backend: str) -> str:
    """Returns the `kernel_source` of latency rows for a value of SGLang's backend flag."""
    return {"triton": TRITON_SOURCE, "marlin": MARLIN_SOURCE}.get(backend, f"sglang_{backend}")

"""The kind of a model's expert weights, from its quantization config."""

import re
from collections.abc import Mapping
from typing import Any

from moe_autotune.quantization import w8a8

Json = Mapping[str, Any]

_EXPERTS = re.compile(r"(?<!shared_)experts")
_MODELOPT = {
    "FP8": ("fp8", 0),
    "FP8_PB_WO": ("fp8_block", 128),
    "NVFP4": ("nvfp4", 16),
    "W4A16_NVFP4": ("w4a16_nvfp4", 16),
    "W4A8_AWQ": ("w4afp8", 128),
}


def weights_of(config: Json | None, expert_dtype: str | None) -> tuple[str, int]:
    """Returns the schema's `moe_dtype`, empty for 16 bits, and how many weights share a scale."""
    if not config:
        return "", 0
    method = str(config.get("quant_method", "")).lower()
    if algorithm := _modelopt_algorithm(config):
        return _MODELOPT.get(algorithm, (algorithm.lower(), 0))
    # Such a checkpoint has fp4 experts, although its other weights are fp8.
    if expert_dtype == "fp4":
        return "w4a8_mxfp4_mxfp8", 32
    if method == "mxfp4":
        return "w4a16_mxfp4", 32
    if method in ("fp8", "blockwise_int8", "w8a8_int8", "w8a8_fp8"):
        block = min(config.get("weight_block_size") or [0])
        return w8a8("int8" if "int8" in method else "fp8", block), int(block)
    if "config_groups" in config:
        return _compressed_tensors(list(config["config_groups"].values()))
    # AWQ, GPTQ and similar methods give a number of bits.
    if bits := config.get("bits") or config.get("w_bit"):
        return f"int{int(bits)}_wo", max(0, config.get("group_size") or 0)
    return method or "unknown", 0


def _modelopt_algorithm(config: Json) -> str:
    layers = config.get("quantized_layers") or {}
    of_experts = (how["quant_algo"] for name, how in layers.items() if _EXPERTS.search(name))
    return str(config.get("moe_quant_algo") or next(of_experts, config.get("quant_algo") or ""))


def _compressed_tensors(groups: list[Json]) -> tuple[str, int]:
    group = next((g for g in groups if any(map(_EXPERTS.search, g.get("targets", ())))), groups[0])
    weights, activations = group["weights"], group.get("input_activations")
    block = int(weights.get("group_size") or min(weights.get("block_structure") or [0]))
    bits, block = int(weights["num_bits"]), max(0, block)
    number = f"fp{bits}" if weights.get("type") == "float" else f"int{bits}"
    if number == "fp4":
        fp4 = "nvfp4" if block == 16 else "mxfp4"
        return (fp4 if activations else f"w4a16_{fp4}"), block
    if not activations:
        return f"{number}_wo", block
    return ("w4afp8" if bits == 4 else w8a8(number, block)), block

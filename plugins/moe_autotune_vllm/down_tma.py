"""vLLM's path on which the down GEMM reads its input, sorted by expert, through Hopper's TMA unit.

The path has a config file of its own, whose name ends in `_down.json`. It is taken where that
file's entry spells out `USE_TMA` as true, and otherwise the entry is ignored.
"""

from typing import Any

import torch

from moe_autotune.families.triton_knobs import BLOCK_M, BLOCK_N, USE_TMA
from moe_autotune.records import Config, Knob, LayerShape
from moe_autotune_vllm import symbols

_BLOCK, _LEAST_HIDDEN, _HOPPER, _ROW_TILE = 128, 4096, (9, 0), 16


def is_possible(experts: Any, w2: torch.Tensor, shape: LayerShape) -> bool:
    """Whether the layer meets those of vLLM's conditions for the path that no config changes."""
    return bool(
        symbols.down_file
        and (shape.quantization, shape.dtype, shape.activation) == ("fp8_block", "bfloat16", "silu")
        and (experts.block_shape, shape.ep_size) == ([_BLOCK, _BLOCK], 1)
        and w2.size(1) >= _LEAST_HIDDEN
        and w2.size(2) % _BLOCK == 0
        and w2.is_cuda
        and torch.cuda.get_device_capability(w2.device) == _HOPPER
        and experts.activation_config.clamp_limit is None
        and symbols.scales_are_powers_of_two()
    )


def stock_config(experts: Any, w2: torch.Tensor, up: Config, tokens: int) -> dict[str, Knob] | None:
    """Returns the down GEMM's config if stock takes the path at this token count."""
    dtype = experts.quant_config.config_name(experts.moe_config.in_dtype)
    file = symbols.down_file(w2.size(0), w2.size(2), dtype, _BLOCK, _BLOCK, down_moe=True)
    entry = file[min(file, key=lambda key: abs(key - tokens))] if file else {}
    if not entry.get(USE_TMA) or int(up[BLOCK_M]) % _ROW_TILE or w2.size(1) % entry[BLOCK_N]:
        return None
    return {**entry, BLOCK_M: up[BLOCK_M]}

"""The grouped kernel: a whole MoE layer for many tokens, on Hopper's tensor cores.

The pairs are sorted by expert into blocks. The up GEMM has the activation in it, and writes its
rows in that order, so the down GEMM reads both operands through the tensor memory accelerator
(TMA). A last launch sums each token's experts. fp8 weights meet fp8 activations.

In a config, a program takes BM pairs, BN outputs and BK of depth at a step, and STAGES steps are
in flight. GROUP blocks take the same weights in a row, and a program of the down GEMM takes TILES
tiles of outputs. SWAP makes the weights the tall operand, for blocks of few pairs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from moe_autotune.kernels.descriptors import descriptor_of
from moe_autotune.kernels.experts import Experts
from moe_autotune.kernels.grouped_device import (
    BLOCK,
    grouped_down,
    grouped_quantize,
    grouped_sum,
    grouped_up,
)

KERNELS = grouped_quantize, grouped_up, grouped_down, grouped_sum

Align = Callable[[torch.Tensor, int, Experts], Sequence[torch.Tensor]]
"""A function that sorts the pairs of some ids into blocks of a size, each of one local expert.

It returns the sorted pairs, each block's expert, and the number of rows in use. A block whose
expert is negative is skipped, and so is a row whose pair does not exist.
"""
Buffer = tuple[tuple[int, ...], torch.dtype]
Allocate = Callable[[Sequence[Buffer], torch.Tensor], Sequence[torch.Tensor]]
"""A function that returns scratch buffers on a tensor's device."""

_BLOCK: int = BLOCK.value
_LEAST_TILE = 64
_QUANTIZED_GROUPS, _SUMMED_OUTPUTS = 16, 1024
_BUFFER_ALIGNMENT = 512


def why_unfit(experts: Experts) -> str:
    """Returns why this kernel cannot run experts that `Experts.verify` accepts, or ""."""
    is_scaled = experts.up.scales is not None or experts.down.scales is not None
    tile = _BLOCK if is_scaled else _LEAST_TILE
    for values, scales, block, _ in (experts.up, experts.down) if is_scaled else ():
        if scales is None or (values.dtype, block) != (torch.float8_e4m3fn, (_BLOCK, _BLOCK)):
            return f"of 8-bit weights it takes only fp8 in blocks of {_BLOCK}"
        if scales.dtype != torch.float32 or not scales.is_contiguous() or experts.run % _BLOCK:
            return "it does not know the order of these scales"
    if experts.hidden_size % tile or experts.intermediate_size % tile:
        return f"it needs a hidden and an intermediate size that are multiples of {tile}"
    if experts.layout.run and _LEAST_TILE % experts.layout.run:
        return f"it cannot read rows in runs of {experts.layout.run}"
    return ""


def scratch_of(experts: Experts, tokens: int, topk: int, block: int, dtype: Any) -> list[Buffer]:
    """Returns the buffers of a call: each pair's output and activation, and then those for fp8."""
    pairs, hidden, inner = tokens * topk, experts.hidden_size, experts.intermediate_size
    # Each expert has at most one block that is not full, and so may the pairs that go to none.
    rows = block * min(pairs, pairs // block + experts.up.values.size(0) + 1)
    number_type = experts.up.values.dtype
    buffers: list[Buffer] = [((pairs, hidden), dtype), ((rows, inner), number_type)]
    if experts.up.scales is not None:
        scales = (rows * inner // _BLOCK,), (tokens * hidden // _BLOCK,)
        buffers += [*((size, torch.float32) for size in scales), ((tokens, hidden), number_type)]
    return buffers


def bytes_of(buffers: Sequence[Buffer]) -> int:
    """Returns their size, with each rounded up as an allocator would."""
    sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in buffers)
    return sum(size + -size % _BUFFER_ALIGNMENT for size in sizes)


def allocate(buffers: Sequence[Buffer], like: torch.Tensor) -> list[torch.Tensor]:
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in buffers]


def run(
    experts: Experts,
    up_config: Mapping[str, Any],
    down_config: Mapping[str, Any],
    hidden: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    output: torch.Tensor,
    align: Align,
    allocate: Allocate = allocate,
    *,
    overlap: bool,
) -> None:
    """Write the weighted sum of each token's local experts into `output`, which may be `hidden`.

    With `overlap`, each launch after the up GEMM starts while the one before it ends.
    """
    (tokens, topk), block, up, down = ids.shape, up_config["BM"], experts.up, experts.down
    (local, width, inner), pairs, run = down.values.shape, tokens * topk, experts.run
    alignment = align(ids, block, experts)
    parts, act, *for_fp8 = allocate(scratch_of(experts, tokens, topk, block, hidden.dtype), hidden)
    act_scales, hidden_scales, rounded = for_fp8 or (None, None, hidden)
    if for_fp8:
        groups = tokens * width // _BLOCK
        grid = (-(-groups // _QUANTIZED_GROUPS),)
        grouped_quantize[grid](hidden, rounded, hidden_scales, groups, _QUANTIZED_GROUPS)

    blocks, halves, columns = act.size(0) // block, 1 + experts.is_gated, up_config["BN"]
    up_tile = max(1, columns // run), 1, min(columns, run), up_config["BK"]
    grouped_up[_grid(blocks, up_config["GROUP"], inner // columns)](
        rounded,
        hidden_scales,
        *alignment,
        weights if experts.weighs_input else None,
        descriptor_of(up.values, (local * inner // run, halves, run, width), up_tile),
        up.scales,
        up.bias,
        act,
        act_scales,
        pairs,
        width,
        inner,
        topk,
        run,
        experts.layout.up_first,
        experts.is_gated,
        *experts.activation,
        **up_config,
        OVERLAP=overlap,
        num_stages=up_config["STAGES"],
        enable_fp_fusion=True,
    )

    # An expert's output may be too large for float16 until the router's weight has scaled it.
    weighs_early = hidden.dtype == torch.float16 and not experts.weighs_input
    overlapping = {"OVERLAP": True, "launch_pdl": True} if overlap else {"OVERLAP": False}
    columns, depth = down_config["BN"], down_config["BK"]
    grouped_down[_grid(blocks, down_config["GROUP"], width // (columns * down_config["TILES"]))](
        descriptor_of(act, (blocks * block, inner), (block, depth)),
        act_scales,
        *alignment,
        weights if weighs_early else None,
        descriptor_of(down.values, (local * width, inner), (columns, depth)),
        down.scales,
        parts,
        pairs,
        width,
        inner,
        **down_config,
        **overlapping,
        num_stages=down_config["STAGES"],
        enable_fp_fusion=True,
    )
    grouped_sum[tokens, -(-width // _SUMMED_OUTPUTS)](
        parts,
        ids,
        experts.expert_map,
        weights,
        down.bias,
        output,
        width,
        topk,
        experts.known_ids,
        not (weighs_early or experts.weighs_input),
        experts.output_factor,
        _SUMMED_OUTPUTS,
        **overlapping,
    )


def _grid(blocks: int, group: int, columns: int) -> tuple[int]:
    return ((blocks + -blocks % group) * columns,)

"""Importing this gives the compiled ops around vLLM's own MoE kernel stand-ins in torch."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from moe_autotune.emulation.ops import align_to_blocks, quantize_groups, quantize_with

_Op = TypeVar("_Op", bound=Callable[..., None])


def _op(name: str, *written: str) -> Callable[[_Op], _Op]:
    """Register a function as the op of this name. `written` are the arguments that it writes to."""

    def register(function: _Op) -> _Op:
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=written))
        torch.library.impl(name, "CPU", function)
        # It only writes to its arguments, so with meta tensors there is nothing to do.
        torch.library.impl(name, "Meta", lambda *args, **kwargs: None)
        return function

    return register


@_op("_moe_C::moe_align_block_size", "sorted_ids", "block_experts", "padded_total", "scatter_idx")
def align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_total: Tensor,
    expert_map: Tensor | None,
    scatter_idx: Tensor | None = None,
) -> None:
    if scatter_idx is not None:
        raise NotImplementedError("scatter_idx is not emulated")
    experts = _local_experts(topk_ids.flatten(), expert_map)
    align_to_blocks(experts, num_experts, block_size, sorted_ids, block_experts, padded_total)


@_op("_moe_C::moe_sum", "output")
def sum_experts(
    rows: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    if topk_ids is not None:
        rows = rows.masked_fill((_local_experts(topk_ids, expert_map) < 0).unsqueeze(-1), 0)
    output.copy_(rows.sum(dim=1, dtype=torch.float32))


@_op("_moe_C::topk_softmax", "weights", "ids", "token_expert_indices")
def topk_softmax(
    weights: Tensor,
    ids: Tensor,
    token_expert_indices: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    is_padding: Tensor | None = None,
) -> None:
    scores = torch.softmax(logits, dim=1, dtype=torch.float32)
    chosen = torch.topk(scores + (0 if bias is None else bias), ids.size(1)).indices
    weights.copy_(scores.take_along_dim(chosen, dim=1))
    if renormalize:
        weights /= weights.sum(dim=1, keepdim=True)
    ids.copy_(chosen)
    if is_padding is not None:
        ids.masked_fill_(is_padding[: len(ids), None].bool(), -1)


@_op("_C::static_scaled_fp8_quant", "output")
def quantize_static(
    output: Tensor, values: Tensor, scale: Tensor, group: list[int] | None = None
) -> None:
    quantize_with(values, output, scale)


@_op("_C::dynamic_scaled_fp8_quant", "output", "scales")
@_op("_C::dynamic_per_token_scaled_fp8_quant", "output", "scales")
def quantize(output: Tensor, values: Tensor, scales: Tensor, bound: Tensor | None = None) -> None:
    quantize_groups(values, output, scales)


@_op("_C::silu_and_mul", "output")
def silu_and_mul(output: Tensor, gate_and_up: Tensor) -> None:
    gate, up = gate_and_up.float().tensor_split(2, dim=-1)
    output.copy_(gate * torch.sigmoid(gate) * up)


@_op("_C::silu_and_mul_per_block_quant", "output", "scales")
def silu_and_mul_to_fp8_blocks(
    output: Tensor,
    gate_and_up: Tensor,
    scales: Tensor,
    group_size: int,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> None:
    values = torch.empty(output.shape)
    silu_and_mul(values, gate_and_up)
    quantize_groups(values, output, scales)


def _local_experts(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Returns the local expert ids, with -1 for padding and for the experts of another rank."""
    ids = ids.long()
    return ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids].long())

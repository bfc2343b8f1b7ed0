"""torch stand-ins for the compiled ops around vLLM's MoE kernel. The kernel itself is vLLM's."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from moe_autotune.emulation.ops import align_to_blocks, quantize_groups, quantize_with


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


def sum_experts(
    rows: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    if topk_ids is not None:
        rows = rows.masked_fill((_local_experts(topk_ids, expert_map) < 0).unsqueeze(-1), 0)
    output.copy_(rows.sum(dim=1, dtype=torch.float32))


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


def silu_and_mul(output: Tensor, gate_and_up: Tensor) -> None:
    gate, up = gate_and_up.float().tensor_split(2, dim=-1)
    output.copy_(gate * torch.sigmoid(gate) * up)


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


_OPS: dict[str, tuple[Callable[..., None], str]] = {
    "_moe_C::moe_align_block_size": (
        align_block_size,
        "Tensor ids, int experts, int block, Tensor(a!) sorted, Tensor(b!) blocks, "
        "Tensor(c!) total, Tensor? expert_map, Tensor(d!)? scatter_idx=None",
    ),
    "_moe_C::moe_sum": (
        sum_experts,
        "Tensor rows, Tensor(a!) output, Tensor? topk_ids=None, Tensor? expert_map=None",
    ),
    "_moe_C::topk_softmax": (
        topk_softmax,
        "Tensor(a!) weights, Tensor(b!) ids, Tensor(c!) indices, Tensor logits, bool renormalize, "
        "Tensor? bias, Tensor? is_padding=None",
    ),
    "_C::static_scaled_fp8_quant": (
        lambda output, values, scale, group=None: quantize_with(values, output, scale),
        "Tensor(a!) output, Tensor values, Tensor scale, int[]? group=None",
    ),
    "_C::dynamic_scaled_fp8_quant": (
        lambda output, values, scale: quantize_groups(values, output, scale),
        "Tensor(a!) output, Tensor values, Tensor(b!) scale",
    ),
    "_C::dynamic_per_token_scaled_fp8_quant": (
        lambda output, values, scales, bound: quantize_groups(values, output, scales),
        "Tensor(a!) output, Tensor values, Tensor(b!) scales, Tensor? bound",
    ),
    "_C::silu_and_mul": (silu_and_mul, "Tensor(a!) output, Tensor gate_and_up"),
    "_C::silu_and_mul_per_block_quant": (
        silu_and_mul_to_fp8_blocks,
        "Tensor(a!) output, Tensor gate_and_up, Tensor(b!) scales, int group_size, "
        "Tensor? scale_ub=None, bool is_scale_transposed=False",
    ),
}


@functools.cache
def register_ops() -> None:
    for name, (function, arguments) in _OPS.items():
        torch.library.define(name, f"({arguments}) -> ()")
        torch.library.impl(name, "CPU", function)
        # They only write to their arguments, so with meta tensors there is nothing to do.
        torch.library.impl(name, "Meta", lambda *args, **kwargs: None)

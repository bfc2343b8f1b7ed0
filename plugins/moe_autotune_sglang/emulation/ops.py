"""torch stand-ins for the compiled ops around SGLang's MoE kernel. The kernel is SGLang's own."""

from typing import Any

from torch import Tensor

from moe_autotune.emulation.ops import align_to_blocks, quantize_groups, quantize_with


def quantize_tensor(values: Tensor, output: Tensor, scale: Tensor, is_static: bool) -> None:
    (quantize_with if is_static else quantize_groups)(values, output, scale)


def reduce_scatterv(
    group: Any, whole: Tensor, output: Tensor | None = None, sizes: list[int] | None = None
) -> Tensor:
    total: Tensor = group.all_reduce(whole.clone())
    own = total.split(sizes or len(total) // group.world_size)[group.rank_in_group]  # type: ignore[no-untyped-call]
    return own if output is None else output.copy_(own)


def align_block_size(
    topk_ids: Tensor,
    buckets: int,
    block_size: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_total: Tensor,
    scratch: Tensor,
    pad: bool,
    ignore_invalid: bool = False,
) -> None:
    """Sort tokens into blocks. Expert -1 comes first, so that the kernel writes zeros for it."""
    experts = topk_ids.flatten().long() + 1
    if ignore_invalid:
        experts[experts == 0] = -1
    align_to_blocks(experts, buckets, block_size, sorted_ids, block_experts, padded_total)
    block_experts.sub_(1).clamp_(min=-1)

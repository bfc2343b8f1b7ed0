"""Plain torch versions of compiled ops that both engines have, for the CPU emulations."""

import torch
from torch import Tensor

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def align_to_blocks(
    experts: Tensor,
    num_experts: int,
    block_size: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_total: Tensor,
) -> None:
    """Group the (token, slot) pairs by expert, without expert -1, and pad each to whole blocks."""
    pairs = torch.argsort(experts, stable=True)[int((experts < 0).sum()) :]
    sizes = torch.bincount(experts[pairs], minlength=num_experts)
    blocks = (sizes + block_size - 1) // block_size
    padding = blocks * block_size - sizes
    places = torch.arange(len(pairs)) + (padding.cumsum(0) - padding)[experts[pairs]]
    sorted_ids.fill_(experts.numel())[places] = pairs.int()
    block_experts.fill_(-1)[: int(blocks.sum())] = torch.repeat_interleave(blocks)
    padded_total.fill_(int(blocks.sum()) * block_size)


def quantize_groups(values: Tensor, output: Tensor, scales: Tensor) -> None:
    """Quantize to fp8 or int8, with a scale for each run of values: a group, a row or all."""
    largest = FP8_MAX if output.is_floating_point() else torch.iinfo(output.dtype).max
    groups = values.float().reshape(scales.numel(), -1)
    scales.copy_((groups.abs().amax(dim=1).clamp(min=1e-10) / largest).view(scales.shape))
    quantize_with(values, output, scales)


def quantize_with(values: Tensor, output: Tensor, scales: Tensor) -> None:
    scaled = values.float().reshape(scales.numel(), -1) / scales.reshape(-1, 1)
    fits = scaled.clamp(-FP8_MAX, FP8_MAX) if output.is_floating_point() else scaled.round()
    output.copy_(fits.view(output.shape))

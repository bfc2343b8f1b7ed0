"""torch stand-ins for Marlin's compiled ops, for symmetric int4 weights in groups.

They compute the same values as SGLang's Triton kernel does from the same checkpoint, so a backend
race has two backends under emulation. They follow the alignment, so a wrong block size shows.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

_MOE = "sglang.srt.layers.moe.fused_moe_triton"
_UTILITIES = "sglang.srt.layers.quantization.marlin_utils"
_SCHEME = "sglang.srt.layers.quantization.compressed_tensors.schemes.compressed_tensors_wNa16_moe"
_REPACKING = "sglang.srt.hardware_backend.gpu.quantization.gptq_kernels"
OP_MODULE = f"{_MOE}.fused_marlin_moe"
_TILE, _PER_WORD, _ZERO = 16, 8, 8


def patch_loading() -> None:
    changes = {"gptq_marlin_moe_repack": _repack, "marlin_make_workspace": _workspace}
    for name in (_UTILITIES, _REPACKING, _SCHEME):
        held = vars(importlib.import_module(name))
        held.update({name: change for name, change in changes.items() if name in held})


def patch_op() -> None:
    package: Any = importlib.import_module(_MOE)
    align = package.moe_align_block_size
    package.moe_align_block_size = lambda *args, **on_cuda_only: align(*args)
    vars(importlib.import_module(OP_MODULE)).update(
        get_scalar_type=lambda *args: None,
        moe_wna16_marlin_gemm=_gemm,
        silu_and_mul=_silu_and_mul,
        moe_sum_reduce=lambda rows, output, scale: output.copy_(rows.sum(1) * scale),
    )
    single: Any = importlib.import_module("sglang.kernels.ops.moe.moe_align_single_token")
    single.moe_align_single_token = lambda ids, size, **on_cuda_only: align(
        ids, size, int(ids.max()) + 1
    )


def _workspace(*args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros(1)


def _repack(b_q_weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Returns the op's shape. The words keep the checkpoint's order, which `_gemm` expects."""
    experts, words, _ = b_q_weight.shape
    return b_q_weight.reshape(experts, words * _PER_WORD // _TILE, -1).clone()


def _silu_and_mul(rows: Tensor, output: Tensor) -> None:
    gate, up = rows.chunk(2, dim=1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def _gemm(rows: Tensor, output: Tensor, weights: Tensor, *rest: Any, **named: Any) -> Tensor:
    _, scales, *_, sorted_ids, block_experts, total, router_weights = rest
    for block, pairs in enumerate(sorted_ids[: int(total[0])].split(named["moe_block_size"])):
        pairs, expert = pairs[pairs < len(output)].long(), int(block_experts[block])
        output[pairs] = 0
        if expert >= 0:
            matrix = _unpacked(weights[expert], scales[expert], named["size_k"])
            product = rows[pairs // named["top_k"]].float() @ matrix
            if named["mul_topk_weights"]:
                product *= router_weights.flatten()[pairs, None]
            output[pairs] = product.to(output.dtype)
    return output


def _unpacked(words: Tensor, scales: Tensor, depth: int) -> Tensor:
    groups, width = scales.shape
    shifts = 4 * torch.arange(_PER_WORD)[:, None]
    values = (words.reshape(-1, 1, width) >> shifts & 15).reshape(groups, -1, width) - _ZERO
    # SGLang has permuted the scales for the real kernel, so its own permutation is undone here.
    places = torch.arange(scales.numel()).view_as(scales)
    permute = importlib.import_module(_UTILITIES).marlin_permute_scales
    order = permute(places, depth, width, depth // groups).flatten().argsort()
    return (values * scales.flatten()[order].view(groups, 1, width).float()).reshape(depth, width)

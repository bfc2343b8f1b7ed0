"""The decode kernel: a whole MoE layer for a few tokens, in two launches.

Each pair is a matrix-vector product on the CUDA cores. There is no launch for alignment, the
activation, quantization or the sum, and no atomic, so every run gives the same output. 8-bit
weights meet 16-bit activations.

In a config, a program takes BN rows of the weights, and BK of their depth at a step. The up GEMM
unrolls UNROLL steps, and the down GEMM takes SLOTS of a token's experts at once. ORDER is the
grid's axis of pairs or tokens: with 0, those that share an expert read its weights at the same
time, and so mostly from L2.
"""

from collections.abc import Mapping
from typing import Any

import torch

from moe_autotune.kernels.decode_device import decode_down, decode_up
from moe_autotune.kernels.experts import Experts, Matrices

KERNELS = decode_up, decode_down


def run(
    experts: Experts,
    up_config: Mapping[str, Any],
    down_config: Mapping[str, Any],
    hidden: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    output: torch.Tensor,
    *,
    overlap: bool,
) -> None:
    """Write the weighted sum of each token's local experts into `output`, which may be `hidden`.

    With `overlap`, which needs Hopper or later, the second launch starts while the first ends.
    """
    (tokens, topk), inner, activation = ids.shape, experts.intermediate_size, experts.activation
    between = hidden.new_empty((tokens * topk, inner))
    shared = {
        "HIDDEN": experts.hidden_size,
        "INNER": inner,
        "TOPK": topk,
        "FIRST_ID": experts.first_id,
        "IDS": experts.known_ids,
        "OVERLAP": overlap,
        "enable_fp_fusion": True,  # From 3.10 on, Triton fuses no multiply and add by default.
    }
    decode_up[_grid(up_config, tokens * topk, inner)](
        hidden,
        ids,
        experts.expert_map,
        weights if experts.weighs_input else None,
        act=between,
        RUN=experts.run,
        UP_FIRST=experts.layout.up_first,
        GATED=experts.is_gated,
        FUNCTION=activation.function,
        LIMIT=activation.limit,
        CLAMP=activation.clamp,
        ALPHA=activation.alpha,
        BETA=activation.beta,
        **_arguments_of(experts.up),
        **shared,
        **up_config,
    )
    decode_down[_grid(down_config, tokens, experts.hidden_size)](
        between,
        ids,
        experts.expert_map,
        None if experts.weighs_input else weights,
        out=output,
        FACTOR=experts.output_factor,
        **_arguments_of(experts.down),
        **shared,
        **down_config,
        **({"launch_pdl": True} if overlap else {}),
    )


def _grid(config: Mapping[str, Any], inputs: int, outputs: int) -> tuple[int, int]:
    tiles = outputs // config["BN"]
    return (tiles, inputs) if config["ORDER"] else (inputs, tiles)


def _arguments_of(matrices: Matrices) -> dict[str, Any]:
    """One scale covers SN rows by SK of depth."""
    values, scales, (rows, depth), bias = matrices
    strides = (0, 0, 0) if scales is None else scales.stride()
    by_name = dict(zip(("STRIDE_E", "STRIDE_N", "STRIDE_K"), strides, strict=True))
    return {"w": values, "scales": scales, "bias": bias, "SN": rows, "SK": depth, **by_name}

"""Device code that does not depend on how a kernel multiplies: rows, ids and the activation."""

import triton
import triton.language as tl


@triton.jit
def gate_and_up_rows(
    channel: tl.tensor, RUN: tl.constexpr, UP_FIRST: tl.constexpr, GATED: tl.constexpr
) -> tl.tuple:
    """Returns the rows of the up GEMM that give a channel's gate and its up value."""
    first = channel // RUN * (2 * RUN) + channel % RUN
    if not GATED:
        gate, up = channel, channel
    elif UP_FIRST:
        gate, up = first + RUN, first
    else:
        gate, up = first, first + RUN
    return gate, up


@triton.jit
def local_expert(
    ids: tl.tensor,
    expert_map: tl.tensor,
    pair: tl.tensor,
    exists: tl.tensor,
    FIRST_ID: tl.constexpr,
    IDS: tl.constexpr,
) -> tl.tensor:
    """It is negative for a padding row and for another rank's expert. `IDS` counts the ids."""
    expert = tl.load(ids + pair, exists, -1).to(tl.int32) - FIRST_ID
    expert = tl.where(expert < IDS, expert, -1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, expert >= 0, -1)
    return expert.to(tl.int64)


@triton.jit
def activate(
    gate: tl.tensor,
    up: tl.tensor,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMP: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
) -> tl.tensor:
    """Computes what `experts.Activation` describes. A tanh is written as a sigmoid."""
    if LIMIT is not None:
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
        if CLAMP == "before":
            gate = tl.minimum(gate, LIMIT)
        elif CLAMP == "soft":
            gate = LIMIT * (2 * tl.sigmoid(gate * (2 / LIMIT)) - 1)
    if FUNCTION == "silu":
        result = gate * tl.sigmoid(ALPHA * gate)
    elif FUNCTION == "gelu":
        result = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        result = tl.maximum(gate, 0.0) * gate
    if LIMIT is not None and CLAMP == "after":
        result = tl.minimum(result, LIMIT)
    if GATED:
        result *= up + BETA
    return result

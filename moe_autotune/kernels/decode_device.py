"""The decode kernel's two launches. `decode.py` says what their constants mean.

The inner loops are as they were timed on an H100. Change them only where you can time them again.
"""

import triton
import triton.language as tl

from moe_autotune.kernels.common_device import activate, gate_and_up_rows, local_expert
from moe_autotune.kernels.experts import LANE

V = tl.constexpr(LANE)
"""With 16 fp8 values in a lane, Triton would move the activations through shared memory."""


@triton.jit
def _scale_at(
    expert: tl.tensor,
    row: tl.tensor,
    depth: tl.tensor,
    SN: tl.constexpr,
    SK: tl.constexpr,
    STRIDE_E: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_K: tl.constexpr,
) -> tl.tensor:
    return expert * STRIDE_E + row // SN * STRIDE_N + depth // SK * STRIDE_K


@triton.jit
def _tile_of(lanes: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Returns offsets as `[lanes, rows, V]`, such that each thread holds one lane of every row.

    Triton spreads threads over the axes in the order of their contiguity, and releases break ties
    in different ways. The 2 breaks that tie, and nothing is vectorized along its axis. Without it,
    Triton 3.8 spreads threads over the rows, and moves every tile through shared memory.
    """
    offsets = lanes[:, None, None] + rows[None, :, None] + tl.arange(0, V)[None, None, :]
    return tl.max_contiguous(offsets, [2, 1, V])


# The small tensors may be slices at any address, which must not call for another compiled kernel.
@triton.jit(do_not_specialize_on_alignment=["ids", "expert_map", "weights", "scales", "bias"])
def decode_up(
    x: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    weights: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    act: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOPK: tl.constexpr,
    FIRST_ID: tl.constexpr,
    IDS: tl.constexpr,
    SN: tl.constexpr,
    SK: tl.constexpr,
    STRIDE_E: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    RUN: tl.constexpr,
    UP_FIRST: tl.constexpr,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMP: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    UNROLL: tl.constexpr,
    ORDER: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program gives BN activations of one pair."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    pair, first = tl.program_id(ORDER), tl.program_id(1 - ORDER) * BN
    expert = local_expert(ids, expert_map, pair, pair >= 0, FIRST_ID, IDS)
    if expert < 0:
        return
    ROWS: tl.constexpr = 2 * INNER if GATED else INNER
    n, lane = tl.arange(0, BN), tl.arange(0, BK // V) * V
    gate_rows, up_rows = gate_and_up_rows(first + n, RUN, UP_FIRST, GATED)
    w += expert * (ROWS * HIDDEN)
    gate_tile = w + _tile_of(lane, gate_rows * HIDDEN)
    up_tile = w + _tile_of(lane, up_rows * HIDDEN)
    x += pair // TOPK * HIDDEN + lane[:, None, None] + tl.arange(0, V)[None, None, :]
    # Rows that share a scale load it once.
    scaled = first if SN % BN == 0 and RUN % BN == 0 else first + n[None, :]
    gate_row, up_row = gate_and_up_rows(scaled, RUN, UP_FIRST, GATED)
    gate, up = tl.zeros((BK // V, BN), tl.float32), tl.zeros((BK // V, BN), tl.float32)
    for at in tl.range(0, HIDDEN, BK, loop_unroll_factor=UNROLL):
        inside = lane < (BK if HIDDEN % BK == 0 else HIDDEN - at)
        mask = inside[:, None, None]
        v = tl.load(x + at, mask, 0.0).to(tl.float32)
        g = tl.load(gate_tile + at, mask, 0.0)
        g = tl.sum(g.to(tl.float32) * v, 2)
        # Without a gate nothing reads `up`, and the compiler drops its loads.
        u = tl.load(up_tile + at, mask, 0.0)
        u = tl.sum(u.to(tl.float32) * v, 2)
        if scales is not None and SK < HIDDEN:
            depth = at + lane[:, None]
            of_gate = _scale_at(expert, gate_row, depth, SN, SK, STRIDE_E, STRIDE_N, STRIDE_K)
            of_up = _scale_at(expert, up_row, depth, SN, SK, STRIDE_E, STRIDE_N, STRIDE_K)
            g *= tl.load(scales + of_gate, inside[:, None], 0.0).to(tl.float32)
            u *= tl.load(scales + of_up, inside[:, None], 0.0).to(tl.float32)
        gate += g
        up += u
    gate_sum, up_sum = tl.sum(gate, 0), tl.sum(up, 0)
    # Inside the loop, Triton would move the scales of whole rows through shared memory.
    if scales is not None and SK >= HIDDEN:
        of_gate = _scale_at(expert, gate_rows, 0, SN, SK, STRIDE_E, STRIDE_N, STRIDE_K)
        of_up = _scale_at(expert, up_rows, 0, SN, SK, STRIDE_E, STRIDE_N, STRIDE_K)
        gate_sum *= tl.load(scales + of_gate).to(tl.float32)
        up_sum *= tl.load(scales + of_up).to(tl.float32)
    if bias is not None:
        gate_sum += tl.load(bias + expert * ROWS + gate_rows).to(tl.float32)
        up_sum += tl.load(bias + expert * ROWS + up_rows).to(tl.float32)
    if weights is not None:
        weight = tl.load(weights + pair).to(tl.float32)
        gate_sum, up_sum = gate_sum * weight, up_sum * weight
    result = activate(gate_sum, up_sum, GATED, FUNCTION, LIMIT, CLAMP, ALPHA, BETA)
    tl.store(act + pair * INNER + first + n, result)


@triton.jit(do_not_specialize_on_alignment=["ids", "expert_map", "weights", "scales", "bias"])
def decode_down(
    act: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    weights: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOPK: tl.constexpr,
    FIRST_ID: tl.constexpr,
    IDS: tl.constexpr,
    SN: tl.constexpr,
    SK: tl.constexpr,
    STRIDE_E: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    FACTOR: tl.constexpr,
    SLOTS: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    ORDER: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program sums all of a token's experts for BN outputs, SLOTS experts at a time.

    It writes only after the first launch has ended, so `out` may be that launch's input.
    """
    token, first = tl.program_id(ORDER), tl.program_id(1 - ORDER) * BN
    lane, n = tl.arange(0, SLOTS * (BK // V)), tl.arange(0, BN)
    k, within = lane % (BK // V) * V, tl.arange(0, V)[None, None, :]
    total = tl.zeros((SLOTS * (BK // V), BN), tl.float32)
    row = first if SN % BN == 0 else first + n[None, :]
    STEPS: tl.constexpr = (INNER + BK - 1) // BK
    if OVERLAP and SLOTS == 1:
        tl.extra.cuda.gdc_wait()
    for done in tl.static_range(0, TOPK, SLOTS):
        slot = done if SLOTS == 1 else done + lane // (BK // V)
        pair = token * TOPK + slot
        expert = local_expert(ids, expert_map, pair, slot < TOPK, FIRST_ID, IDS)
        is_worth_it = True
        if SLOTS == 1:  # Under expert parallelism, most of a token's experts are elsewhere.
            is_worth_it = expert >= 0
        if is_worth_it:
            weight = tl.full(k.shape, FACTOR, tl.float32)
            if weights is not None:
                weight *= tl.load(weights + pair, expert >= 0, 0.0).to(tl.float32)
            left = tl.where(expert >= 0, INNER, 0) - k  # This is what is left of a lane's row.
            start = tl.multiple_of(expert * (HIDDEN * INNER) + first * INNER + k, V)
            tile = w + _tile_of(start, n * INNER)
            inputs = act + tl.multiple_of(pair * INNER + k, V)[:, None, None] + within
            of_lane = (expert + tl.zeros(k.shape, tl.int64))[:, None]
            of_rows = weight[:, None]
            if scales is not None and SK >= INNER:
                place = _scale_at(of_lane, row, 0, SN, SK, STRIDE_E, STRIDE_N, STRIDE_K)
                of_rows *= tl.load(scales + place, (left > 0)[:, None], 0.0).to(tl.float32)
            values = tl.load(tile, (left > 0)[:, None, None], 0.0)
            if OVERLAP and SLOTS > 1 and done == 0:  # The weights load while the first launch ends.
                tl.extra.cuda.gdc_wait()
            for at in tl.range(0, INNER, BK, loop_unroll_factor=2 if STEPS > 8 else STEPS):
                now, live = values, left > at
                goes_on = (left > at + BK) & (at + BK < INNER)
                values = tl.load(tile + at + BK, goes_on[:, None, None], 0.0)
                scale = of_rows
                if scales is not None and SK < INNER:
                    depth = at + k[:, None]
                    place = _scale_at(of_lane, row, depth, SN, SK, STRIDE_E, STRIDE_N, STRIDE_K)
                    scale *= tl.load(scales + place, live[:, None], 0.0).to(tl.float32)
                a = tl.load(inputs + at, live[:, None, None], 0.0).to(tl.float32)
                total += tl.sum(now.to(tl.float32) * a, 2) * scale
    result = tl.sum(total, 0)
    if bias is not None:
        for each in tl.static_range(TOPK):
            biased = local_expert(ids, expert_map, token * TOPK + each, True, FIRST_ID, IDS)
            if biased >= 0:
                added = tl.load(bias + biased * HIDDEN + first + n).to(tl.float32)
                result += added * FACTOR * tl.load(weights + token * TOPK + each).to(tl.float32)
    tl.store(out + token * HIDDEN + first + n, result)

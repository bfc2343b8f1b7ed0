"""The grouped kernel's launches. `grouped.py` says what their constants mean.

The inner loops are as they were timed on an H100. Change them only where you can time them again.
"""

import triton
import triton.language as tl

from moe_autotune.kernels.common_device import activate, gate_and_up_rows, local_expert

BLOCK = tl.constexpr(128)
"""The side of a block of fp8 weights, and the number of activations that share a scale."""


@triton.jit
def _scale_of(values: tl.tensor) -> tl.tensor:
    """Returns, for each row, the scale that takes its largest value to fp8's largest."""
    return tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448


@triton.jit
def _place(COLUMNS: tl.constexpr, GROUP: tl.constexpr) -> tl.tuple:
    """Returns this program's block of pairs and its tile of outputs."""
    program = tl.program_id(0)
    return program // (GROUP * COLUMNS) * GROUP + program % GROUP, program // GROUP % COLUMNS


@triton.jit
def _by_pair(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return values[None, :] if SWAP else values[:, None]


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.dot(b, a.T, total) if SWAP else tl.dot(a, b.T, total)


@triton.jit
def _store_part(
    to: tl.tensor, total: tl.tensor, weight: tl.tensor, live: tl.tensor, SWAP: tl.constexpr
) -> None:
    if weight is not None:
        total *= _by_pair(weight, SWAP)
    tl.store(to, total.T if SWAP else total, live[:, None])


@triton.jit(do_not_specialize=["groups"])
def grouped_quantize(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, groups: tl.tensor, ROWS: tl.constexpr
) -> None:
    """One program rounds ROWS groups of the input to fp8."""
    group = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at, live = group[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], group < groups
    v = tl.load(x + at, live[:, None], 0.0).to(tl.float32)
    scale = _scale_of(v)
    tl.store(values + at, (v * (1 / scale)[:, None]).to(values.dtype.element_ty), live[:, None])
    tl.store(scales + group, scale, live)


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["weights", "scales"])
def grouped_up(
    x: tl.tensor,
    x_scales: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    padded: tl.tensor,
    weights: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    act: tl.tensor,
    act_scales: tl.tensor,
    pairs: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOPK: tl.constexpr,
    RUN: tl.constexpr,
    UP_FIRST: tl.constexpr,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    CLAMP: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program gives BN activations of a block of pairs, and writes them in sorted order."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    block, column = _place(INNER // BN, GROUP)
    if block * BM >= tl.load(padded):
        return
    expert, m, k = tl.load(experts + block), block * BM + tl.arange(0, BM), tl.arange(0, BK)
    if expert < 0:
        return
    pair = tl.load(order + m)
    live, token = pair < pairs, pair // TOPK
    rows, channel = x + token[:, None] * HIDDEN + k[None, :], expert * INNER + column * BN
    gate_row, up_row = gate_and_up_rows(channel, RUN, UP_FIRST, GATED)
    run, within = channel // RUN, channel % RUN
    GATE: tl.constexpr = 1 if UP_FIRST and GATED else 0
    BLOCKS: tl.constexpr = HIDDEN // BLOCK
    gate = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
    up = tl.zeros_like(gate)
    for at in tl.range(0, HIDDEN, BK, num_stages=STAGES):
        a = tl.load(rows + at, live[:, None], 0.0)
        g = w.load([run, GATE, within, at]).reshape(BN, BK)
        if GATED:
            u = w.load([run, 1 - GATE, within, at]).reshape(BN, BK)
        if scales is not None:
            s = scales + at // BLOCK
            a_scale = tl.load(x_scales + token * BLOCKS + at // BLOCK, live, 0.0)
            gate += _product(a, g, None, SWAP) * _by_pair(
                a_scale * tl.load(s + gate_row // BLOCK * BLOCKS), SWAP
            )
            if GATED:
                up += _product(a, u, None, SWAP) * _by_pair(
                    a_scale * tl.load(s + up_row // BLOCK * BLOCKS), SWAP
                )
        else:
            gate = _product(a, g, gate, SWAP)
            if GATED:
                up = _product(a, u, up, SWAP)
    if bias is not None:
        gate_rows, up_rows = gate_and_up_rows(channel + tl.arange(0, BN), RUN, UP_FIRST, GATED)
        gate += _by_pair(tl.load(bias + gate_rows).to(tl.float32), not SWAP)
        up += _by_pair(tl.load(bias + up_rows).to(tl.float32), not SWAP)
    if weights is not None:
        weight = _by_pair(tl.load(weights + pair, live, 0.0).to(tl.float32), SWAP)
        gate, up = gate * weight, up * weight
    result = activate(gate, up, GATED, FUNCTION, LIMIT, CLAMP, ALPHA, BETA)
    if SWAP:
        result = result.T
    if scales is not None:
        scale = _scale_of(result)
        tl.store(act_scales + (block * (INNER // BN) + column) * BM + tl.arange(0, BM), scale)
        result *= (1 / scale)[:, None]
    to = act + m[:, None].to(tl.int64) * INNER + column * BN + tl.arange(0, BN)[None, :]
    tl.store(to, result.to(act.dtype.element_ty))


@triton.jit(do_not_specialize=["pairs"], do_not_specialize_on_alignment=["weights", "scales"])
def grouped_down(
    act: tl.tensor,
    act_scales: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    padded: tl.tensor,
    weights: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    pairs: tl.tensor,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TILES: tl.constexpr,
    GROUP: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program gives TILES times BN outputs of a block of pairs, in the order of the pairs."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    block, column = _place(HIDDEN // (BN * TILES), GROUP)
    if block * BM >= tl.load(padded):
        return
    expert, m, n = tl.load(experts + block), tl.arange(0, BM), tl.arange(0, BN)
    if expert < 0:
        return
    pair = tl.load(order + block * BM + m)
    live, first = pair < pairs, column * (BN * TILES)
    to = parts + pair[:, None].to(tl.int64) * HIDDEN + first + n[None, :]
    weight = None if weights is None else tl.load(weights + pair, live, 0.0).to(tl.float32)
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    STEPS: tl.constexpr = INNER // BK
    total = tl.zeros((BN, BM) if SWAP else (BM, BN), tl.float32)
    for step in tl.range(TILES * STEPS, num_stages=STAGES):
        done, at = step // STEPS * BN, step % STEPS * BK
        row = expert * HIDDEN + first + done
        a, b = act.load([block * BM, at]), w.load([row, at])
        if scales is not None:
            scale = tl.load(act_scales + (block * STEPS + step % STEPS) * BM + m)
            total += _product(a, b, None, SWAP) * _by_pair(
                scale * tl.load(scales + row // BLOCK * STEPS + step % STEPS), SWAP
            )
        else:
            total = _product(a, b, total, SWAP)
        if TILES > 1:  # noqa: SIM102 - this condition is a constant, and the inner one is not
            if step % STEPS == STEPS - 1:
                _store_part(to + done, total, weight, live, SWAP)
                total = tl.zeros_like(total)
    if TILES == 1:
        _store_part(to, total, weight, live, SWAP)


@triton.jit(do_not_specialize_on_alignment=["ids", "expert_map", "weights"])
def grouped_sum(
    parts: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOPK: tl.constexpr,
    IDS: tl.constexpr,
    WEIGHS_PARTS: tl.constexpr,
    FACTOR: tl.constexpr,
    BN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program sums a token's local experts for BN outputs. `out` may be the layer's input."""
    token, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BN,), tl.float32)
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    for slot in tl.static_range(TOPK):
        pair = token * TOPK + slot
        expert = local_expert(ids, expert_map, pair, True, 0, IDS)
        # The interpreter of Triton 3.9 cannot broadcast the result of comparing two scalars.
        live = (tl.full((BN,), expert, tl.int64) >= 0) & (n < HIDDEN)
        part = tl.load(parts + pair * HIDDEN + n, live, 0.0).to(tl.float32)
        weight = tl.load(weights + pair, expert >= 0, 0.0).to(tl.float32)
        total += part * weight if WEIGHS_PARTS else part
        if bias is not None:
            total += tl.load(bias + expert * HIDDEN + n, live, 0.0).to(tl.float32) * weight
    tl.store(out + token * HIDDEN + n, total * FACTOR, n < HIDDEN)

"""An MoE layer with fp8 weights and activations, in torch, that rounds as a GPU's kernels do.

Triton's interpreter adds in float32, so every config gives nearly the same output there. Hopper's
`wgmma` instruction keeps fewer bits in its fp8 accumulator. That is modelled here as cutting the
sum to 13 bits of mantissa after every 32 products.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from moe_autotune.measure.routing import RACE_ROUTING, draw_routing
from moe_autotune.records import LayerShape

BLOCK = 128
_LARGEST_FP8 = 448
_PRODUCTS_PER_INSTRUCTION = 32
_DROPPED_BITS = 23 - 13


class Arithmetic(NamedTuple):
    """How one correct kernel rounds."""

    short_sums: int = 0
    """How many products the short accumulator adds up in a row, or 0 if it is not used."""
    power_of_two_scales: bool = True
    """Whether the activations' scales are rounded up to powers of two. Only blocks' ever are."""


class Batch(NamedTuple):
    """A layer's inputs: hidden states, and each token's experts with their weights."""

    hidden: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


class Matrix(NamedTuple):
    """Quantized weights or activations, with a scale for each row and each run of its columns."""

    values: torch.Tensor
    scales: torch.Tensor


class Expert(NamedTuple):
    """One expert's quantized weights. `up` holds the gate's rows and then the others."""

    up: Matrix
    down: Matrix


class Fp8Layer:
    """Its scales are per block of 128 by 128 weights, or else per channel and per token."""

    def __init__(self, up: torch.Tensor, down: torch.Tensor, topk: int, *, blocks: bool) -> None:
        experts, hidden, width = down.shape
        kind = "fp8_block" if blocks else "fp8"
        self.shape = LayerShape(experts, topk, hidden, width, "bfloat16", quantization=kind)
        self._blocks = blocks
        self.experts = [Expert(*map(self._weights, pair)) for pair in zip(up, down, strict=True)]

    def batch(self, tokens: int, seed: int) -> Batch:
        """Returns inputs like those of the output check."""
        generator = torch.Generator().manual_seed(seed)
        hidden = torch.randn((tokens, self.shape.hidden_size), generator=generator).bfloat16()
        ids = draw_routing(self.shape, tokens, RACE_ROUTING, np.random.default_rng(seed))
        weights = torch.rand(ids.shape, generator=generator).softmax(1)
        return Batch(hidden, torch.from_numpy(ids), weights)

    def parts(
        self, batch: Batch, arithmetic: Arithmetic, experts: Sequence[Expert] = ()
    ) -> torch.Tensor:
        """Returns what each of a token's experts adds to its row. The output is their sum."""
        parts = torch.empty((*batch.ids.shape, self.shape.hidden_size), dtype=torch.bfloat16)
        hidden = self._activations(batch.hidden, arithmetic)
        for number, expert in enumerate(experts or self.experts):
            rows, slots = (batch.ids == number).nonzero(as_tuple=True)
            if len(rows):
                own = Matrix(hidden.values[rows], hidden.scales[rows])
                inner = _gated(_gemm(own, expert.up, arithmetic))
                output = _gemm(self._activations(inner, arithmetic), expert.down, arithmetic)
                parts[rows, slots] = (output * batch.weights[rows, slots, None]).bfloat16()
        return parts

    def _weights(self, matrix: torch.Tensor) -> Matrix:
        largest = self._largest(matrix)
        if self._blocks:
            largest = largest.view(-1, BLOCK, largest.size(1)).amax(1).repeat_interleave(BLOCK, 0)
        return _quantized(matrix, largest / _LARGEST_FP8)

    def _activations(self, matrix: torch.Tensor, arithmetic: Arithmetic) -> Matrix:
        scales = self._largest(matrix) / _LARGEST_FP8
        if self._blocks and arithmetic.power_of_two_scales:
            scales = scales.log2().ceil().exp2()
        return _quantized(matrix, scales)

    def _largest(self, matrix: torch.Tensor) -> torch.Tensor:
        runs = matrix.float().view(len(matrix), -1, BLOCK if self._blocks else matrix.size(1))
        return runs.abs().amax(2).clamp_min(1e-10)


def _quantized(matrix: torch.Tensor, scales: torch.Tensor) -> Matrix:
    scaled = matrix.float().view(*scales.shape, -1) / scales[..., None]
    rounded = scaled.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn)
    return Matrix(rounded.float().flatten(1), scales)


def _gated(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.bfloat16().chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * up


def _gemm(left: Matrix, right: Matrix, arithmetic: Arithmetic) -> torch.Tensor:
    """Partial sums are scaled and added in float32."""
    depth = left.values.size(1)
    per_scale = depth // left.scales.size(1)
    step = min(arithmetic.short_sums or depth, per_scale)
    total = torch.zeros((len(left.values), len(right.values)))
    for first in range(0, depth, step):
        a, b = left.values[:, first : first + step], right.values[:, first : first + step]
        partial = _short_sum(a, b) if arithmetic.short_sums else a @ b.T
        run = first // per_scale
        total.addcmul_(partial.mul_(left.scales[:, run, None]), right.scales[:, run].contiguous())
    return total


def _short_sum(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    total = torch.zeros((len(left), len(right)))
    pieces = (torch.split(each, _PRODUCTS_PER_INSTRUCTION, dim=1) for each in (left, right))
    for a, b in zip(*pieces, strict=True):
        total.addmm_(a, b.T).view(torch.int32).bitwise_and_(-1 << _DROPPED_BITS)
    return total

"""Whether a candidate's output is stock's, up to the rounding of another order of summation."""

from enum import Enum, auto

import torch

from moe_autotune.quantization import scheme_of

_CHUNK_ROWS = 512


class Match(Enum):
    """The outcome of comparing a candidate's output with stock's."""

    SAME = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()
    """Stock's own output overflowed or vanished, as with dummy weights, and proves nothing."""


def compare_outputs(
    ours: torch.Tensor, stock: torch.Tensor, quantization: str = "", slack: float = 1
) -> Match:
    """Compare row by row, so that one skipped tile shows in a batch of any size.

    `slack` multiplies the tolerance.
    """
    if ours.shape != stock.shape or ours.dtype != stock.dtype:
        return Match.DIFFERENT
    limits, scheme = torch.finfo(stock.dtype), scheme_of(quantization)
    allowed = slack * max(scheme.epsilons * limits.eps, scheme.relative)
    largest = float(torch.linalg.vector_norm(stock, torch.inf))
    if not limits.tiny / limits.eps**0.5 < largest < torch.inf:
        return Match.UNKNOWN
    # We work in chunks, because beside a full KV cache there may be no room for float32 copies.
    for row in range(0, len(stock), _CHUNK_ROWS):
        expected = stock[row : row + _CHUNK_ROWS].float()
        error = ours[row : row + _CHUNK_ROWS].float() - expected
        # The error is bounded relative to a row's norm, and twice as loosely for its largest
        # element.
        for order, tolerance in ((2, allowed), (torch.inf, 2 * allowed)):
            # Below the smallest normal number, rounding errors stop shrinking.
            scale = torch.linalg.vector_norm(expected.abs() + limits.tiny, order, dim=1)
            within = torch.linalg.vector_norm(error, order, dim=1) <= tolerance * scale
            # A NaN compares as false, so it fails here too.
            if not within.all():
                return Match.DIFFERENT
    return Match.SAME

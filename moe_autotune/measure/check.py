"""Whether a candidate's output is stock's, up to the rounding of another order of summation."""

from enum import Enum, auto

import torch

_ROW_ERROR, _ELEMENT_ERROR = 2, 4
"""In units of the type's epsilon: of a row's norm, and of its largest element."""
_CHUNK_ROWS = 512


class Match(Enum):
    SAME = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()
    """Stock's own output overflowed or vanished, as with dummy weights, and proves nothing."""


def compare_outputs(ours: torch.Tensor, stock: torch.Tensor) -> Match:
    """Row by row, so that one skipped tile shows in a batch of any size."""
    if ours.shape != stock.shape or ours.dtype != stock.dtype:
        return Match.DIFFERENT
    limits = torch.finfo(stock.dtype)
    largest = float(torch.linalg.vector_norm(stock, torch.inf))
    if not limits.tiny / limits.eps**0.5 < largest < torch.inf:
        return Match.UNKNOWN
    # In chunks: beside a full KV cache there may be no room for float32 copies.
    for row in range(0, len(stock), _CHUNK_ROWS):
        expected = stock[row : row + _CHUNK_ROWS].float()
        error = ours[row : row + _CHUNK_ROWS].float() - expected
        for order, tolerance in ((2, _ROW_ERROR), (torch.inf, _ELEMENT_ERROR)):
            # Below the smallest normal number, rounding errors stop shrinking.
            scale = torch.linalg.vector_norm(expected.abs() + limits.tiny, order, dim=1)
            within = torch.linalg.vector_norm(error, order, dim=1) <= tolerance * limits.eps * scale
            if not within.all():  # NaN is not within
                return Match.DIFFERENT
    return Match.SAME

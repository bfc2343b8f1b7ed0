"""Whether a candidate's output is stock's, up to the rounding of another order of summation."""

from enum import Enum, auto

import torch

from moe_autotune.quantization import scheme_of

_CHUNK_ROWS = 512
_MOST_ERROR_RATIO = 1.25


class Match(Enum):
    """The outcome of comparing a candidate's output with stock's."""

    SAME = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()
    """Stock's own output overflowed or vanished, as with dummy weights, and proves nothing."""


def compare_outputs(
    ours: torch.Tensor, stock: torch.Tensor, quantization: str = "", *, two_backends: bool = False
) -> Match:
    """Compare row by row, so that one skipped tile shows in a batch of any size.

    `two_backends` says that the outputs are from two backends, and not from two configs of one.
    """
    if ours.shape != stock.shape or ours.dtype != stock.dtype:
        return Match.DIFFERENT
    limits, scheme = torch.finfo(stock.dtype), scheme_of(quantization)
    largest = float(torch.linalg.vector_norm(stock, torch.inf))
    if not limits.tiny / limits.eps**0.5 < largest < torch.inf:
        return Match.UNKNOWN
    allowed = scheme.tolerance(limits.eps, two_backends=two_backends)
    # We work in chunks, because beside a full KV cache there may be no room for float32 copies.
    for row in range(0, len(stock), _CHUNK_ROWS):
        chunk = slice(row, row + _CHUNK_ROWS)
        norm, element = row_errors(ours[chunk], stock[chunk])
        # A NaN compares as false, so it fails here too.
        if not ((norm <= allowed.norm) & (element <= allowed.element)).all():
            return Match.DIFFERENT
    return Match.SAME


def match_of_errors(ours: torch.Tensor, stock: torch.Tensor, exact: torch.Tensor) -> Match:
    """Whether a kernel that rounds its activations is nearly as close to `exact` as stock."""
    if not stock.isfinite().all():
        return Match.UNKNOWN
    our_error, stock_error = (torch.linalg.vector_norm(each - exact) for each in (ours, stock))
    return Match.SAME if our_error <= _MOST_ERROR_RATIO * stock_error else Match.DIFFERENT


def row_errors(ours: torch.Tensor, stock: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's error over that row of `stock`: by norm, and by largest element."""
    expected = stock.float()
    error = ours.float() - expected
    # Below the smallest normal number, rounding errors stop shrinking.
    scale = expected.abs() + torch.finfo(stock.dtype).tiny
    norm, element = (
        torch.linalg.vector_norm(error, order, dim=1) / torch.linalg.vector_norm(scale, order, 1)
        for order in (2, torch.inf)
    )
    return norm, element

"""Descriptors by which the tensor memory accelerator (TMA) reads tiles of a contiguous tensor.

Making one takes longer than the rest of a launch's arguments, so they are kept. A kept descriptor
holds an address and not a tensor: it cannot go stale, and keeps no reloaded weights in memory.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor


@dataclass(frozen=True)
class _Address:
    """All that a compiled kernel's launch asks of a descriptor's tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def descriptor_of(tensor: torch.Tensor, shape: tuple[int, ...], tile: tuple[int, ...]) -> Any:
    """`shape` is the one in which the tensor's values are to be seen."""
    if tensor.is_cuda:
        return _kept(tensor.data_ptr(), tensor.dtype, shape, tile)
    return _describe(tensor, shape, tile)  # The interpreter reads the tensor itself.


@functools.lru_cache(maxsize=8192)
def _kept(address: int, dtype: torch.dtype, shape: tuple[int, ...], tile: tuple[int, ...]) -> Any:
    return _describe(_Address(address, dtype), shape, tile)


def _describe(base: object, shape: tuple[int, ...], tile: tuple[int, ...]) -> Any:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return TensorDescriptor(base, list(shape), strides, list(tile))

"""Finds a layer's `Slot` from its weights, which are all that SGLang's custom ops know of it."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from moe_autotune.engine.front import Front, Slot


@dataclass
class LayerSlot(Slot):
    """A `Slot` that also has the layer's front, which is found by the same weights."""

    front: Front = field(default_factory=Front)


_owners: weakref.WeakKeyDictionary[Any, tuple[str, LayerSlot]] = weakref.WeakKeyDictionary()
"""For each layer, the name of its up GEMM's weights, and its slot."""
_by_weights: dict[Hashable, LayerSlot | None] = {}
"""The slots that have been looked up. None marks weights that belong to no layer of ours."""


def slot_of(module: Any, w1: torch.Tensor) -> LayerSlot:
    """Returns the slot of a layer whose up GEMM has been seen to use the weights `w1`."""
    weights = module.named_parameters(recurse=False)
    names = (name for name, held in weights if _key(held) == _key(w1))
    _, slot = _owners.setdefault(module, (next(names, ""), LayerSlot()))
    _by_weights[_key(w1)] = slot
    return slot


def slot_for(w1: torch.Tensor) -> LayerSlot | None:
    """Returns the slot of the layer that holds these weights, even if it has reloaded them."""
    key = _key(w1)
    if key not in _by_weights:
        for module, (name, slot) in _owners.items():
            if isinstance(held := getattr(module, name, None), torch.Tensor):
                _by_weights[_key(held)] = slot
    return _by_weights.setdefault(key, None)


def _key(w1: torch.Tensor) -> Hashable:
    return w1.data_ptr(), w1.shape, w1.dtype

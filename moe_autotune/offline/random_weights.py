"""Random weights for an engine's MoE layers, in the form of a checkpoint of any quantization."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

_MOST_LAYERS = 4
"""How many layers of one kind get weights. A race takes them in turn, to keep L2 cold."""
_MEMORY_SHARE = 0.4
_E8M0_ONE = 127
_FP8_ACTIVATION_SCALE = 0.02


def load_some(modules: Iterable[Any], hidden_size: int, device: torch.device) -> list[Any]:
    """Give weights to a few layers of each kind, and return those layers."""
    kinds = defaultdict(list)
    for module in modules:
        weights = tuple((name, w.shape, w.dtype) for name, w in module.named_parameters())
        kinds[type(module.quant_method), weights].append(module)
    free = math.inf if device.type == "cpu" else torch.get_device_module(device).mem_get_info()[0]
    loaded = []
    for layers in kinds.values():
        size = sum(weight.nbytes for weight in layers[0].parameters())
        loaded += layers[: int(min(_MOST_LAYERS, max(1, _MEMORY_SHARE * free / len(kinds) / size)))]
    for seed, module in enumerate(loaded):
        fill(module, hidden_size, device, seed)
        module.quant_method.process_weights_after_loading(module)
    return loaded


def fill(module: Any, depth: int, device: torch.device, seed: int = 0) -> None:
    """Fill a layer with random weights, such that sums of `depth` products stay near 1.

    The scales are unequal, so that a kernel which takes the wrong one fails the output check.
    """
    generator = torch.Generator(device).manual_seed(seed)
    weights = dict(module.named_parameters(recurse=False))
    stored = next(w for name, w in weights.items() if "w13" in name and "weight" in name)
    spread = 1 if stored.is_floating_point() else 70 if stored.dtype == torch.int8 else 10
    for name, weight in weights.items():
        if name.startswith(("w13", "w2")) and "shape" not in name:
            values = torch.empty(weight.shape, dtype=weight.dtype, device=device)
            # Drawing one expert at a time keeps the temporary tensors small.
            for part in values if values.dim() > 2 else [values]:
                part.copy_(_draw(name, part, depth**-0.5, spread, generator))
            # A weight is on the meta device if the engine quantizes it at load time.
            if weight.is_meta:
                setattr(module, name, torch.nn.Parameter(values, requires_grad=False))
            else:
                weight.data = values


def _draw(
    name: str, like: torch.Tensor, size: float, spread: int, generator: torch.Generator
) -> torch.Tensor:
    options: dict[str, Any] = {"size": like.shape, "device": like.device, "generator": generator}
    if "g_idx" in name:
        return torch.zeros_like(like)
    if "input" in name or "global" in name or name.endswith("scale_2"):
        scale = _FP8_ACTIVATION_SCALE if "input" in name else size / spread
        # A global scale is stored as a divisor.
        return torch.full_like(like, 1 / scale if "global" in name else scale)
    if "scale" in name:
        # NVFP4's block scales would underflow, so its tensor's scale has the small factor.
        factor = 1 if like.dtype == torch.float8_e4m3fn else size / spread
        scales = (0.5 + torch.rand(**options)) * factor
        return scales if like.is_floating_point() else _E8M0_ONE + scales.log2().round()
    if like.is_floating_point():
        return torch.randn(**options) * (size if like.element_size() > 1 else 1)
    limits = torch.iinfo(like.dtype)
    return torch.randint(limits.min + 1, limits.max, **options)

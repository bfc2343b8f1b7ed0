"""Random weights for an engine's MoE layers, in the form of a checkpoint of any quantization.

The values depend on the seed and not on the backend, so that backends' outputs can be compared.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

_MOST_LAYERS = 4
"""How many layers of one kind get weights. A race takes them in turn, to keep L2 cold."""
_MEMORY_SHARE = 0.4
_FP8_BLOCK = 128
_E8M0_ONE = 127
_FP8_ACTIVATION_SCALE = 0.02


class Layout(NamedTuple):
    """Where an engine's loader would put a checkpoint's values in a layer's weights."""

    hidden_size: int
    up_rows: int
    """The outputs of the first GEMM on one rank. A backend may pad this and `hidden_size`."""
    halves: int = 2
    """It is 2 if the gate's rows and the up projection's are apart, and 1 otherwise."""
    up_first: bool = False


def load_some(
    modules: Iterable[Any], layout_of: Callable[[Any], Layout], device: torch.device
) -> list[Any]:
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
        layout = layout_of(module)
        fill(module, layout.hidden_size, device, seed, layout)
        module.quant_method.process_weights_after_loading(module)
    return loaded


def fill(
    module: Any, depth: int, device: torch.device, seed: int = 0, layout: Layout | None = None
) -> None:
    """Fill a layer with random weights, such that sums of `depth` products stay near 1.

    The scales are unequal, so that a kernel which takes the wrong one fails the output check.
    """
    weights = dict(module.named_parameters(recurse=False))
    up, down = (
        max((w for name, w in weights.items() if name.startswith(gemm)), key=torch.numel)
        for gemm in ("w13", "w2")
    )
    spread = 1 if up.is_floating_point() else 70 if up.dtype == torch.int8 else 10
    up_rows, down_rows = (_rows_first(weight, weight).size(1) for weight in (up, down))
    real = layout or Layout(down_rows, up_rows, halves=1)
    shares = min(1, real.hidden_size / down_rows), min(1, real.up_rows / up_rows)
    # Where a rank's share splits an fp8 block, some backends pad it and others take finer blocks.
    # They hold the same values only if each matrix has a single scale.
    is_fp8 = up.dtype == torch.float8_e4m3fn
    splits_blocks = is_fp8 and layout and layout.up_rows // layout.halves % _FP8_BLOCK
    for name, weight in weights.items():
        if name.startswith(("w13", "w2")) and "shape" not in name:
            # Each tensor has its own seed, since a backend may have tensors that others lack.
            generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode(), seed))
            values = torch.zeros(weight.shape, dtype=weight.dtype, device=device)
            for part in _parts(name, _rows_first(weight, values), real, shares):
                like = part.new_empty(()) if splits_blocks and "scale" in name else part
                part.copy_(_draw(name, like, depth**-0.5, spread, generator))
            # A weight is on the meta device if the engine quantizes it at load time.
            if weight.is_meta:
                setattr(module, name, torch.nn.Parameter(values, requires_grad=False))
            else:
                weight.data = values


def _parts(
    name: str, values: torch.Tensor, layout: Layout, shares: Sequence[float]
) -> Iterator[torch.Tensor]:
    """Yields views of the values that a checkpoint has, in the checkpoint's order.

    `shares` are those of the hidden and of the intermediate size that are not padding.
    """
    if not values.numel():
        return
    # These are scales of whole tensors. Backends differ in whether they swap the gate's with the up
    # projection's, so the two are equal.
    if values.dim() < 3 and "bias" not in name:
        by_expert = values.view(len(values), -1) if values.dim() else values.view(1, 1)
        yield by_expert[:, :1]
        by_expert.copy_(by_expert[:, :1].clone())
        return
    is_up = name.startswith("w13")
    # Drawing one expert at a time keeps the temporary tensors small.
    for expert in values:
        halves = expert.chunk(layout.halves if is_up else 1)
        for half in reversed(halves) if layout.up_first else halves:
            ends = zip(half.shape, reversed(shares) if is_up else shares, strict=False)
            yield half[tuple(slice(math.ceil(round(n * share, 6))) for n, share in ends)]


def _rows_first(weight: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns a view of `values` in which each expert has a row for each of its outputs."""
    return values.mT if values.dim() == 3 and getattr(weight, "is_transposed", False) else values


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

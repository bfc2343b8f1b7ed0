"""Kernel families. A family is a set of kernels that share a config space.

The families need numpy, so they are imported on first use, which keeps most commands quick.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from moe_autotune.families import own_names, triton_knobs
from moe_autotune.records import Candidate, LayerShape

if TYPE_CHECKING:
    from moe_autotune.families.base import DeviceLimits, KernelFamily
    from moe_autotune.families.split import OwnFamilies


@dataclass(frozen=True)
class Features:
    """The optional knobs that one engine's builds of the kernels have."""

    tma_weights: tuple[str, ...] = ()
    """The quantizations for which the Triton kernel can load through Hopper's TMA unit."""
    tma_by_default: bool = False
    down_tma: bool = False
    """Whether `USE_TMA`, spelled out as true, also sends the down GEMM's input through TMA."""
    marlin_tiles: bool = False
    """Whether the Marlin op takes a thread tile."""


def as_held(shape: LayerShape, hidden_size: int, sharded_intermediate: int) -> LayerShape:
    """Returns the shape with the padded sizes in which an engine holds one rank's weights."""
    return replace(shape, hidden_size=hidden_size, inter_size=sharded_intermediate * shape.tp_size)


def family_of(
    name: str, shape: LayerShape, limits: "DeviceLimits", features: Features
) -> "KernelFamily":
    """Returns the named family. `shape` must have the weights' sizes with the engine's padding."""
    from moe_autotune.families import marlin, triton, untuned

    if name == triton.NAME:
        has_tma = shape.quantization in features.tma_weights and limits.capability // 10 in (9, 10)
        tma = features.tma_by_default if has_tma else None
        return triton.TritonFamily(shape, limits, tma=tma, down_tma=features.down_tma)
    if name == marlin.NAME:
        return marlin.MarlinFamily(shape, limits, has_tiles=features.marlin_tiles)
    return untuned.UntunedFamily()  # type: ignore[abstract]


def own_families(
    shape: LayerShape, limits: "DeviceLimits", names: Collection[str] = own_names.NAMES
) -> "OwnFamilies":
    """Returns the named families of our own kernels. `shape` is as in `family_of`."""
    from moe_autotune.families import decode, grouped, split

    kinds = decode.DecodeFamily, grouped.GroupedFamily
    members = (kind(shape, limits) for kind in kinds if kind.name in names)
    return split.OwnFamilies(members)  # type: ignore[abstract]


def label(candidate: Candidate) -> str:
    """Returns a short description of a candidate of any family, for logs and tables."""
    if candidate.family == triton_knobs.NAME:
        return triton_knobs.label(candidate)
    if candidate.family in own_names.NAMES:
        return own_names.label(candidate)
    from moe_autotune.families import marlin, untuned

    return marlin.label(candidate) if candidate.family == marlin.NAME else untuned.LABEL

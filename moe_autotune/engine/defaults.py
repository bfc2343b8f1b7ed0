"""What an engine would choose for a layer on a GPU, told with neither of them at hand.

Each plugin has a `defaults.py` with a `DEFAULTS`, which does not import the engine.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from moe_autotune.engine.description import EngineDescription
from moe_autotune.formats.model_config import Model
from moe_autotune.formats.model_weights import Weights
from moe_autotune.records import LayerShape


class Generation(IntEnum):
    """The columns of an engine's table of default backends."""

    AMPERE = 0
    ADA = 1
    HOPPER = 2
    BLACKWELL = 3


class Gpu(NamedTuple):
    """A GPU for which the engines' defaults are known."""

    name: str
    """The name that torch gives it."""
    generation: Generation
    memory_gib: int


GPUS = {
    "A100": Gpu("NVIDIA A100-SXM4-80GB", Generation.AMPERE, 80),
    "A100 PCIe": Gpu("NVIDIA A100 80GB PCIe", Generation.AMPERE, 80),
    "L40S": Gpu("NVIDIA L40S", Generation.ADA, 45),
    "H100": Gpu("NVIDIA H100 80GB HBM3", Generation.HOPPER, 80),
    "H100 PCIe": Gpu("NVIDIA H100 PCIe", Generation.HOPPER, 80),
    "H100 NVL": Gpu("NVIDIA H100 NVL", Generation.HOPPER, 94),
    "H200": Gpu("NVIDIA H200", Generation.HOPPER, 140),
    "H200 NVL": Gpu("NVIDIA H200 NVL", Generation.HOPPER, 140),
    "B200": Gpu("NVIDIA B200", Generation.BLACKWELL, 179),
}
"""The GPUs by their short names."""


def find_gpu(name: str) -> Gpu | None:
    """`name` is a short name or torch's, in any letter case. `h100_sxm` is the usual H100."""

    def words(text: str) -> list[str]:
        return [w for w in re.findall(r"[a-z0-9]+", text.lower()) if w not in ("nvidia", "sxm")]

    return next(
        (g for short, g in GPUS.items() if words(name) in map(words, (short, g.name))), None
    )


class Case(NamedTuple):
    """A layer on a GPU."""

    shape: LayerShape
    weights: Weights
    model_type: str
    gpu: Gpu


class DefaultBackend(NamedTuple):
    """The backend that an engine takes if its flag names none."""

    backend: str
    """The value of the engine's flag that would name it, where there is one."""
    is_tuned: bool
    note: str = ""
    is_fixed: bool = False
    """Whether the model has no other backend."""


def default_backend(backend: str, note: str = "") -> DefaultBackend:
    return DefaultBackend(backend, backend in ("triton", "marlin"), note)


OWN_CODE = DefaultBackend("the model's own code", is_tuned=False, is_fixed=True)


class Limits(NamedTuple):
    """The token counts of a server that is given no options for them."""

    max_tokens: int
    graph_sizes: Sequence[int]


@dataclass(frozen=True)
class Defaults:
    """What an engine does if it is given no options."""

    versions: Sequence[str]
    """The releases on which all of this was checked, with the newest last."""
    backend: Callable[[Case], DefaultBackend | None]
    """A function that returns the default backend, or None where that is not known."""
    limits: Callable[[Gpu, int], Limits]
    """A function of the GPU and the number of ranks."""
    triton_config: Callable[[LayerShape, int], Hashable]
    """A function whose values are equal at two token counts if the default Triton config is."""
    on_loading: Mapping[str, Weights]
    """By a value of `--quantization`, what the engine makes of 16-bit experts as it loads them."""
    device_in_name: Callable[[str], str]
    """A function that turns a device's name into that in the names of config files."""
    has_own_code: Callable[[Model], bool]
    """A function that says whether a model runs its experts without the engine's MoE layer."""
    start_timeout: tuple[str, int] | None = None
    """The variable that limits a server's start, and its default in seconds."""
    splits_unevenly: bool = False
    """Whether the EP ranks may hold unequal numbers of experts."""
    mixes_tp_and_ep: bool = False


def defaults_of(engine: EngineDescription) -> Defaults:
    defaults: Defaults = engine.module("defaults").DEFAULTS
    return defaults

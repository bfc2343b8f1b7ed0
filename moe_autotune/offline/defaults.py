"""What an engine would choose for a layer on a GPU, told with neither of them at hand.

Each plugin has a `defaults.py` with a `DEFAULTS`, which does not import the engine.
"""

import csv
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from moe_autotune.devices import GPUS, Generation, Gpu
from moe_autotune.formats.model_config import Model
from moe_autotune.formats.model_weights import Weights
from moe_autotune.records import LayerShape

_NARROWEST_BLOCK = 32
UNPACKED = ("", "fp8", "fp8_block", "fp8_wo", "int8", "int8_block", "int8_wo")
"""The kinds of weights that Triton holds as plain matrices."""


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


def narrowed_block(shape: LayerShape) -> int | None:
    """Returns the largest part of a block that a rank's share does not split, if a kernel takes it.

    An engine can repeat each scale for the parts of its block, which changes no weight.
    """
    block = math.gcd(shape.quant_block, shape.sharded_intermediate, shape.hidden_size)
    return block if block >= _NARROWEST_BLOCK else None


def read_default_backends(package: str) -> dict[tuple[str, Generation | None], str]:
    """Returns a plugin's table by its row and the GPU's generation. "" stands for unknown."""
    lines = (resources.files(package) / "default_backends.csv").read_text().splitlines()
    return {
        (row["weights"], GPUS[gpu].generation): backend
        for row in csv.DictReader(lines)
        for gpu, backend in row.items()
        if gpu in GPUS
    }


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
    block_on_rank: Callable[[LayerShape, Model, Gpu | None, str], int | None]
    """A function that returns the size of a rank's quantization blocks, or None for a refusal.

    It is asked only about a rank's share that splits the checkpoint's blocks. Its last argument is
    the backend that the server names, or "".
    """
    config_names: Callable[[LayerShape, Model, str], list[str]]
    """A function that returns the name of a layer's config file on a device, or several guesses."""
    has_own_code: Callable[[Model], bool]
    """A function that says whether a model runs its experts without the engine's MoE layer."""
    readable: Mapping[str, Collection[str]]
    """By backend, the kinds of weights that our kernels read in its layout."""
    start_timeout: tuple[str, int] | None = None
    """The variable that limits a server's start, and its default in seconds."""
    splits_unevenly: bool = False
    """Whether the EP ranks may hold unequal numbers of experts."""
    mixes_tp_and_ep: bool = False

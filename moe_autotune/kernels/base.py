"""What the search and the install step need from a kernel family."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moe_autotune.records import Candidate, Config

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class DeviceLimits:
    """Read from the device, never looked up by its name."""

    platform: str
    """Triton's name for it: cuda, hip or xpu."""
    capability: int
    """CUDA's compute capability, such as 90; 0 on other platforms."""
    processors: int
    shared_bytes: int
    l2_bytes: int
    warp_size: int = 32
    stack_bytes: int = 1024


H100 = DeviceLimits("cuda", 90, processors=132, shared_bytes=232_448, l2_bytes=50 << 20)
"""Stands in where there is no device to ask: under the interpreter and in replays."""


class KernelFamily(Protocol):
    name: str

    def is_valid(self, candidate: Candidate) -> bool:
        """Whether it may be handed to the kernel. The cache is not trusted on this."""

    def adapt(self, config: Config) -> Config | None:
        """Another device's or layer's config as a valid one here, if it can be one."""

    def space(self, known: Iterable[Config]) -> list[Config]:
        """The configs to choose from: a grid, and the adapted `known` ones."""

    def worth_compiling(self, configs: Sequence[Config], tokens: int) -> NDArray[np.bool_]:
        """False for those that cannot fit the device or cannot win at this size."""

    def coordinates(self, configs: Sequence[Config]) -> Floats:
        """A point per config. One step of a knob that matters is a city-block distance near 1."""

    def estimate(self, configs: Sequence[Config], tokens: int) -> tuple[Floats, Floats]:
        """Relative times of the up and the down GEMM, from first principles."""

    def neighbours(self, config: Config) -> list[Config]:
        """Valid configs one small move away."""

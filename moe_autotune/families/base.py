"""What the search and the install step need from a kernel family."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moe_autotune.records import Candidate, Config

Floats = NDArray[np.float64]
UP, DOWN = GEMMS = "up", "down"


@dataclass(frozen=True)
class DeviceLimits:
    """A device's resources. They are read from the device, and never looked up by its name."""

    platform: str
    """Triton's name for the platform: cuda, hip or xpu."""
    capability: int
    """CUDA's compute capability, such as 90. It is 0 on other platforms."""
    processors: int
    shared_bytes: int
    l2_bytes: int
    warp_size: int = 32
    stack_bytes: int = 1024


H100 = DeviceLimits("cuda", 90, processors=132, shared_bytes=232_448, l2_bytes=50 << 20)
"""The limits that are assumed where there is no device to ask, as under the interpreter."""


class KernelFamily(Protocol):
    """The config space of one kind of kernel, for one shape on one device."""

    name: str

    def is_valid(self, candidate: Candidate) -> bool:
        """Whether the candidate may be handed to the kernel. The cache is not trusted on this."""

    def adapt(self, config: Config) -> Config | None:
        """Returns another device's or shape's config as a valid one here, or else None."""

    def space(self, known: Iterable[Config]) -> list[Config]:
        """Returns the configs to choose from: a grid, and the adapted `known` ones."""

    def worth_compiling(self, configs: Sequence[Config], tokens: int) -> NDArray[np.bool_]:
        """Returns False for each config that cannot fit the device or cannot win at this size."""

    def coordinates(self, configs: Sequence[Config]) -> Floats:
        """Returns a point per config. A step of a knob that matters is about 1 in L1 distance."""

    def estimate(self, configs: Sequence[Config], tokens: int) -> tuple[Floats, Floats]:
        """Returns the relative times of the up and the down GEMM, from first principles."""

    def neighbours(self, config: Config) -> list[Config]:
        """Returns the valid configs that are one small move away."""


class Space(Protocol):
    """The candidates of one kernel family that a search chooses from."""

    name: str
    counts: range
    """The token counts at which the family is raced."""
    most_configs: int
    """How many configs a start's search compiles, over both GEMMs and all buckets."""

    def is_valid(self, candidate: Candidate) -> bool: ...

    def candidates(
        self, standings: Mapping[int, Sequence[Candidate]], *, may_pair: bool
    ) -> Sequence[Candidate]:
        """Returns those on offer now. `standings` are each bucket's timed ones, the fastest first.

        Unless it `may_pair` two configs, a family offers those with one for both GEMMs, if any.
        """

    def coordinates(self, configs: Sequence[Config]) -> Floats:
        """Returns a point per config, as in `KernelFamily`."""

    def estimate(self, gemm: str, configs: Sequence[Config], tokens: int) -> Floats:
        """Returns each config's log time, up to a constant. It is infinite if it cannot win."""

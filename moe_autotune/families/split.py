"""What the families of our own kernels share. Each of their two GEMMs has a config space."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from moe_autotune.families.base import DeviceLimits, Floats, KernelFamily
from moe_autotune.families.fitted import COEFFICIENTS
from moe_autotune.records import Candidate, Config, Knob, LayerShape

UP, DOWN = GEMMS = "up", "down"
WARPS = "num_warps"


class SplitFamily(ABC):
    """The configs of one of our kernels, for one shape on one device."""

    name: ClassVar[str]
    counts: ClassVar[range]
    """The token counts at which the kernel is raced."""
    most_configs: ClassVar[int]
    """How many configs a start's search compiles, over both GEMMs and all buckets."""
    values: ClassVar[Mapping[str, Mapping[str, Sequence[Knob]]]]
    """For each GEMM, its knobs with the values that the kernel can take."""

    def __init__(self, shape: LayerShape, limits: DeviceLimits) -> None:
        """`shape` must have the weights' sizes with the engine's padding."""
        self.shape, self.limits = shape, limits

    @functools.cached_property
    def spaces(self) -> dict[str, list[Config]]:
        """For each GEMM, the configs that a search chooses from."""
        grids = {gemm: dict.fromkeys(map(Config, self._grid(gemm))) for gemm in GEMMS}
        return {gemm: [c for c in grids[gemm] if self._is_valid(gemm, c)] for gemm in GEMMS}

    def is_valid(self, candidate: Candidate) -> bool:
        return (
            candidate.family == self.name
            and self._is_valid(UP, candidate.up)
            and self._is_valid(DOWN, candidate.down)
            and self.shared_knobs(candidate.up) == self.shared_knobs(candidate.down)
        )

    def estimate(self, gemm: str, tokens: int) -> Floats:
        """Returns each config's log time, up to a constant. It is infinite if it cannot win."""
        space = self.spaces[gemm]
        features = np.array([self.features(gemm, config, tokens) for config in space])
        times = features @ COEFFICIENTS[self.name][gemm]
        return np.where([self.may_win(config, tokens) for config in space], times, np.inf)

    def shared_knobs(self, config: Config) -> Hashable:
        """Returns what the two configs of a candidate must agree on."""
        return None

    def may_win(self, config: Config, tokens: int) -> bool:
        return True

    @abstractmethod
    def features(self, gemm: str, config: Config, tokens: int) -> list[float]:
        """Returns the terms of the cost model, whose coefficients are fitted to a GPU's timings."""

    @abstractmethod
    def coordinates(self, config: Config) -> list[float]:
        """Returns a point. A step of a knob that matters is about 1 in L1 distance."""

    @abstractmethod
    def widest(self) -> list[Candidate]:
        """Returns candidates with few programs, which alone are quick under the interpreter."""

    @abstractmethod
    def _grid(self, gemm: str) -> Iterable[Mapping[str, Knob]]: ...

    @abstractmethod
    def _fits(self, gemm: str, knobs: Mapping[str, int]) -> bool:
        """Whether the kernel computes this shape rightly with these knobs."""

    def _is_valid(self, gemm: str, config: Config) -> bool:
        values = self.values[gemm]
        return (
            config.keys() == values.keys()
            and all(v in values[k] and type(v) is type(values[k][0]) for k, v in config.items())
            and self._fits(gemm, numbers(config))
        )


class OwnFamilies(KernelFamily):
    """Our kernels that can run one layer. `search/split.py` searches the members."""

    name = "own"

    def __init__(self, members: Iterable[SplitFamily]) -> None:
        self.members = list(members)
        self.most_tokens = max(member.counts[-1] for member in self.members)

    def is_valid(self, candidate: Candidate) -> bool:
        return any(member.is_valid(candidate) for member in self.members)

    def adapt(self, config: Config) -> Config:
        return config


def numbers(config: Config) -> dict[str, int]:
    return {knob: int(value) for knob, value in config.items()}

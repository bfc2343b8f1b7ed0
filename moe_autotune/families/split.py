"""What the families of our own kernels share. Each of their two GEMMs has a config space."""

import functools
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from moe_autotune.families.base import DOWN, GEMMS, UP, DeviceLimits, Floats, KernelFamily, Space
from moe_autotune.families.fitted import COEFFICIENTS
from moe_autotune.records import Candidate, Config, Knob, LayerShape

WARPS = "num_warps"


class SplitFamily(Space):
    """The `Space` of one of our kernels, for one shape on one device."""

    values: ClassVar[Mapping[str, Mapping[str, Sequence[Knob]]]]
    """For each GEMM, its knobs with the values that the kernel can take."""

    def __init__(self, shape: LayerShape, limits: DeviceLimits) -> None:
        """`shape` must have the weights' sizes with the engine's padding."""
        self.shape, self.limits = shape, limits
        self._is_fp8 = shape.weight_bytes == 1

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

    def candidates(self, standings: object = None, *, may_pair: bool = True) -> list[Candidate]:
        return self._pairs

    @functools.cached_property
    def _pairs(self) -> list[Candidate]:
        ups, downs = ([(c, self.shared_knobs(c)) for c in self.spaces[gemm]] for gemm in GEMMS)
        return [Candidate(self.name, up, down) for up, a in ups for down, b in downs if a == b]

    def coordinates(self, configs: Sequence[Config]) -> Floats:
        points = [self._point(numbers(config)) for config in configs]
        return np.array(points) if points else np.empty((0, 0))

    def estimate(self, gemm: str, configs: Sequence[Config], tokens: int) -> Floats:
        weights = np.array(COEFFICIENTS[self.name][gemm])
        times = [weights @ self.features(gemm, config, tokens) for config in configs]
        return np.where([self.may_win(config, tokens) for config in configs], times, np.inf)

    def shared_knobs(self, config: Config) -> Hashable:
        """Returns what the two configs of a candidate must agree on."""
        return None

    def may_win(self, config: Config, tokens: int) -> bool:
        return True

    @abstractmethod
    def features(self, gemm: str, config: Config, tokens: int) -> list[float]:
        """Returns the terms of the cost model, whose coefficients are fitted to a GPU's timings."""

    @abstractmethod
    def _point(self, knobs: dict[str, int]) -> list[float]:
        """Returns a config's coordinates."""

    @abstractmethod
    def widest(self) -> list[Candidate]:
        """Returns candidates with few programs, which alone are quick under the interpreter."""

    @abstractmethod
    def _grid(self, gemm: str) -> Iterable[Mapping[str, Knob]]: ...

    @abstractmethod
    def _fits(self, gemm: str, knobs: Mapping[str, int]) -> bool:
        """Whether the kernel computes this shape rightly with these knobs."""

    def _sizes(self, gemm: str) -> tuple[int, int]:
        """Returns the GEMM's outputs for one pair, and its depth."""
        hidden, inner = self.shape.hidden_size, self.shape.sharded_intermediate
        return (inner, hidden) if gemm == UP else (hidden, inner)

    def _is_valid(self, gemm: str, config: Config) -> bool:
        values = self.values[gemm]
        return (
            config.keys() == values.keys()
            and all(v in values[k] and type(v) is type(values[k][0]) for k, v in config.items())
            and self._fits(gemm, numbers(config))
        )


class OwnFamilies(KernelFamily):
    """Our kernels that can run one layer. A search takes each member as a space."""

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

"""The config space of the engines' Triton fused MoE kernel."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from moe_autotune.families import triton_model
from moe_autotune.families.base import DeviceLimits, Floats
from moe_autotune.families.triton_knobs import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    GROUP_M,
    NAME,
    REQUIRED,
    STAGES,
    USE_TMA,
    WARPS,
    as_launched,
)
from moe_autotune.families.triton_model import Tiles
from moe_autotune.quantization import scheme_of
from moe_autotune.records import Candidate, Config, Knob, LayerShape

__all__ = ["NAME", "TritonFamily", "as_launched"]

_PLATFORM_KNOBS: dict[str, dict[str, tuple[Knob, ...]]] = {
    "hip": {"waves_per_eu": (0, 1, 2, 4), "matrix_instr_nonkdim": (16, 32), "kpack": (1, 2)},
    "xpu": {"grf_mode": ("128", "256")},
}
_GRID: dict[str, tuple[Knob, ...]] = {
    BLOCK_M: (16, 32, 64, 128, 256),
    BLOCK_N: (32, 64, 128, 256),
    BLOCK_K: (32, 64, 128, 256),
    GROUP_M: (1, 16, 32, 64),
    WARPS: (4, 8),
    STAGES: (2, 3, 4, 5),
}


class TritonFamily:
    """The Triton kernel's tiles and launch settings that are valid for one shape and device."""

    name = NAME

    def __init__(
        self,
        shape: LayerShape,
        limits: DeviceLimits,
        *,
        tma: bool | None = None,
        down_tma: bool = False,
    ) -> None:
        """`tma` is the default of `USE_TMA`, or None if the engine ignores that knob here.

        With `down_tma`, spelling the default out selects another path, so it is kept.
        """
        self._shape, self._limits = shape, limits
        self._implied_tma = None if down_tma else tma
        self._allowed = REQUIRED | _PLATFORM_KNOBS.get(limits.platform, {})
        if tma is not None:
            self._allowed[USE_TMA] = (False, True)
        if shape.quant_block:
            # The kernel for grouped weights reads past their end, unless its K tile divides K. In
            # the ordinary kernel, a K tile that spans two blocks would use one block's scale for
            # both.
            grouped = scheme_of(shape.quantization).weights_only
            depths = math.gcd(shape.hidden_size, shape.sharded_intermediate)
            whole = depths if grouped else shape.quant_block
            self._allowed[BLOCK_K] = tuple(k for k in REQUIRED[BLOCK_K] if whole % int(k) == 0)
        self._tiles: tuple[Sequence[Config], Tiles] | None = None

    def is_valid(self, candidate: Candidate) -> bool:
        return (
            candidate.family == NAME
            and self._is_valid(candidate.up)
            and self._is_valid(candidate.down)
            # Both GEMMs read one alignment of tokens to blocks.
            and candidate.up[BLOCK_M] == candidate.down[BLOCK_M]
        )

    def adapt(self, config: Config) -> Config | None:
        knobs = {knob: value for knob, value in config.items() if knob in self._allowed}
        if USE_TMA in knobs and knobs[USE_TMA] is self._implied_tma:
            del knobs[USE_TMA]
        block_k = knobs.get(BLOCK_K)
        if self._shape.quant_block and isinstance(block_k, int):
            knobs[BLOCK_K] = min(block_k, max(map(int, self._allowed[BLOCK_K]), default=0))
        adapted = Config(knobs)
        return adapted if self._is_valid(adapted) else None

    def space(self, known: Iterable[Config]) -> list[Config]:
        known = list(known)
        extras = _PLATFORM_KNOBS.get(self._limits.platform, {})
        usual = Counter(tuple((k, c[k]) for k in extras if k in c) for c in known)
        carried = dict(max((items for items in usual if items), key=usual.__getitem__, default=()))
        grid = (
            Config(dict(zip(_GRID, values, strict=True)) | carried)
            for values in itertools.product(*_GRID.values())
        )
        return list(dict.fromkeys([*known, *filter(self._is_valid, grid)]))

    def overflows(self, configs: Sequence[Config]) -> NDArray[np.bool_]:
        """Returns True where the kernel surely needs more shared memory than the device has."""
        needed = triton_model.shared_bytes(self._as_tiles(configs), self._shape, self._limits)
        return needed > self._limits.shared_bytes

    def worth_compiling(self, configs: Sequence[Config], tokens: int) -> NDArray[np.bool_]:
        tiles, shape, limits = self._as_tiles(configs), self._shape, self._limits
        return (
            ~self.overflows(configs)
            & triton_model.fits_registers(tiles, limits)
            & triton_model.fits_problem(tiles, shape, tokens)
        )

    def coordinates(self, configs: Sequence[Config]) -> Floats:
        t = self._as_tiles(configs)
        # Whether blocks are grouped matters more than by how many.
        grouping = 0.4 * (t.group > 1) + 0.05 * np.log2(t.group)
        sizes = [np.log2(size) for size in (t.m, t.n, t.k)]
        return np.stack([*sizes, grouping, 0.8 * np.log2(t.warps), 0.6 * t.stages], axis=1)

    def estimate(self, configs: Sequence[Config], tokens: int) -> tuple[Floats, Floats]:
        return triton_model.gemm_cycles(self._as_tiles(configs), self._shape, self._limits, tokens)

    def neighbours(self, config: Config) -> list[Config]:
        moves = [step for knob in self._allowed for step in self._steps(config, knob)]
        # Shared memory and registers bind these pairs, so one knob alone often cannot move.
        for first, second in ((BLOCK_N, BLOCK_K), (BLOCK_K, STAGES), (BLOCK_N, WARPS)):
            steps = itertools.product(self._steps(config, first), self._steps(config, second))
            moves += [one | other for one, other in steps]
        moved = (self.adapt(config.replace(move)) for move in moves)
        return [other for other in dict.fromkeys(moved) if other and other != config]

    def _steps(self, config: Config, knob: str) -> list[dict[str, Knob]]:
        values = self._allowed[knob]
        if knob == GROUP_M:
            return [{knob: value} for value in _GRID[GROUP_M]]
        if config.get(knob) not in values:
            return [{knob: value} for value in values]
        at = values.index(config[knob])
        return [{knob: values[i]} for i in (at - 1, at + 1) if 0 <= i < len(values)]

    def _is_valid(self, config: Config) -> bool:
        knobs = config.to_dict()
        for knob, value in knobs.items():
            allowed = self._allowed.get(knob, ())
            if value not in allowed or type(value) is not type(allowed[0]):
                return False
        return knobs.keys() >= REQUIRED.keys()

    def _as_tiles(self, configs: Sequence[Config]) -> Tiles:
        # The search asks about the whole space for every bucket, so the longest list is kept.
        if self._tiles and self._tiles[0] == configs:
            return self._tiles[1]
        tiles = Tiles.of(configs)
        if self._tiles is None or len(configs) >= len(self._tiles[0]):
            self._tiles = (list(configs), tiles)
        return tiles

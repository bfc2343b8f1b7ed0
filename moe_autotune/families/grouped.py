"""The config space of our grouped kernel. `kernels/grouped.py` says what the knobs mean."""

import itertools
import math
import sys
from collections.abc import Hashable, Iterator, Mapping
from types import MappingProxyType

from moe_autotune.families.base import DOWN, UP
from moe_autotune.families.own_names import GROUPED, LEAST_GROUPED_TOKENS
from moe_autotune.families.split import WARPS, SplitFamily, numbers
from moe_autotune.records import Candidate, Config

_FP8_BLOCK = 128
_TALL_ROWS = 64
"""Hopper's tensor cores take tiles of this many rows. A lower M tile swaps the operands."""
_MOST_SUMS_PER_THREAD = 128
_WARP_SIZE = 32
_KNOBS = {
    "BM": (16, 32, 64, 128),
    "BN": (64, 128, 256),
    "BK": (64, 128),
    "GROUP": (1, 8),
    "SWAP": (False, True),
    "STAGES": (2, 3, 4, 5),
    WARPS: (4, 8),
}


class GroupedFamily(SplitFamily):
    """Both GEMMs read one alignment of pairs to blocks, so they share their M tile."""

    name, counts, most_configs = GROUPED, range(LEAST_GROUPED_TOKENS, sys.maxsize), 40
    values = MappingProxyType({UP: _KNOBS, DOWN: {**_KNOBS, "TILES": (1, 2, 4, 8)}})

    def shared_knobs(self, config: Config) -> Hashable:
        return config["BM"]

    def may_win(self, config: Config, tokens: int) -> bool:
        rows = self.shape.rows_per_expert(tokens)
        return min(rows, _TALL_ROWS) <= int(config["BM"]) <= max(16, 8 * rows)

    def features(self, gemm: str, config: Config, tokens: int) -> list[float]:
        shape, knobs = self.shape, numbers(config)
        m, n, stages, tiles = knobs["BM"], knobs["BN"], knobs["STAGES"], knobs.get("TILES", 1)
        (outputs, depth), rows = self._sizes(gemm), shape.rows_per_expert(tokens)
        # Routing is skewed, so some experts overflow a block well before the mean one does.
        blocks = (1 + (2.5 * rows / m) ** 2) ** 0.5 if rows < m / 2 else rows / m + 1.1
        busy = rows / (rows + _TALL_ROWS)
        steps, sums = tiles * depth / knobs["BK"], self._sums_per_thread(gemm, knobs)
        waves = shape.active_experts(tokens) * blocks * outputs / n / tiles / self.limits.processors
        resident = min(4, self.limits.shared_bytes // self._shared_bytes(gemm, knobs))
        terms = [
            *(math.log(blocks), math.log(blocks * m), math.log2(n), float(knobs["BK"] == 64)),
            *(float(stages == 2), float(stages == 3), float(knobs[WARPS] == 8), float(m == 128)),
            *(float(sums > 64), float(sums < 32), 1 / steps, math.log2(tiles), 1 / (1 + waves)),
            *(float(resident == 1), float(resident == 1) / steps, float(resident * stages < 4)),
            (knobs["GROUP"] > 1) * math.log2(shape.expert_bytes / 1e7),
        ]
        return [*terms, *(t * busy for t in terms), *(t * busy * self._is_fp8 for t in terms)]

    def _point(self, knobs: dict[str, int]) -> list[float]:
        knobs = {"TILES": 1} | knobs
        steps = {"BM": 1.5, "BN": 1, "BK": 1, "GROUP": 0.1, "STAGES": 1.5, "TILES": 0.6, WARPS: 1}
        return [step * math.log2(knobs[knob]) for knob, step in steps.items()]

    def widest(self) -> list[Candidate]:
        def config(gemm: str, m: int) -> Config:
            fitting = (c for c in self.spaces[gemm] if c["BM"] == m)
            return max(fitting, key=lambda c: (c["BN"], c["BK"], c.get("TILES", 1)))

        return [Candidate(GROUPED, config(UP, m), config(DOWN, m)) for m in (16, 32)]

    def _matrices(self, gemm: str) -> int:
        return 2 if gemm == UP and self.shape.gated else 1

    def _sums_per_thread(self, gemm: str, knobs: Mapping[str, int]) -> float:
        return self._matrices(gemm) * knobs["BM"] * knobs["BN"] / (knobs[WARPS] * _WARP_SIZE)

    def _shared_bytes(self, gemm: str, knobs: Mapping[str, int]) -> int:
        rows = knobs["BM"] + self._matrices(gemm) * knobs["BN"]
        return int(knobs["STAGES"] * rows * knobs["BK"] * self.shape.weight_bytes)

    def _grid(self, gemm: str) -> Iterator[dict[str, int]]:
        knobs, (outputs, depth) = self.values[gemm], self._sizes(gemm)
        for values in itertools.product(*knobs.values()):
            config: dict[str, int] = dict(zip(knobs, values, strict=True))  # type: ignore[arg-type]
            is_tall = config["BM"] >= _TALL_ROWS
            is_usual = (
                config["SWAP"] is not is_tall
                and (is_tall or (config["GROUP"] == 1 and config["BN"] <= 128))
                and (gemm == UP or config["STAGES"] < 5)
                and (config["BK"] == 64 or not is_tall or self._is_fp8)
                and (gemm == UP or is_tall or config[WARPS] == 4)
                and (gemm == UP or is_tall or config["BK"] == math.gcd(depth, 128))
                and (
                    gemm == UP or self._is_fp8 or not is_tall or config["BN"] > 64 or outputs % 128
                )
            )
            if (
                is_usual
                and self._sums_per_thread(gemm, config) <= _MOST_SUMS_PER_THREAD
                and self._shared_bytes(gemm, config) <= self.limits.shared_bytes
            ):
                yield config

    def _fits(self, gemm: str, knobs: Mapping[str, int]) -> bool:
        outputs, depth = self._sizes(gemm)
        # A step takes one block's scales, and the up GEMM gives each block of its output one.
        widths = (_FP8_BLOCK,) if gemm == UP else (64, _FP8_BLOCK)
        if self._is_fp8 and (knobs["BK"] != _FP8_BLOCK or knobs["BN"] not in widths):
            return False
        return outputs % (knobs["BN"] * knobs.get("TILES", 1)) == depth % knobs["BK"] == 0

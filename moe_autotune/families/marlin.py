"""The config space of Marlin MoE, which ships compiled. Its limits are those of the op's source."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from moe_autotune.families.base import DeviceLimits, Floats
from moe_autotune.records import Candidate, Config, LayerShape

NAME = "marlin"
BLOCK_M = "block_size_m"
TILE_KNOBS = ("thread_k", "thread_n", "blocks_per_sm")
"""A config has all three of these knobs or none. With none, the op chooses its own tile."""
WEIGHT_TILE = 16
"""The number of weight rows that Marlin packs into one."""
BLOCK_SIZES = (8, 16, 32, 48, 64)

# A block waits for its neighbours' sums, so all blocks must be resident at once. The op reads a
# kernel's register count to know how many can be. We cannot, so we allow only what fits at 255
# registers a thread.
_NARROW_TILES = ((64, 128, 1), (64, 128, 2), (128, 64, 1), (128, 64, 2))
_STAGES = 4
_RESERVED_BYTES = 1024
_ROWS_PER_WEIGHT_READ = 48


def usual(rows_per_expert: float) -> Candidate:
    """Returns the engines' choice: the smallest block that an average expert fills under 90%."""
    return of_size(next((m for m in BLOCK_SIZES if rows_per_expert / m < 0.9), BLOCK_SIZES[-1]))


def of_size(size: int) -> Candidate:
    return Candidate(NAME, Config({BLOCK_M: size}), Config({BLOCK_M: size}))


def label(candidate: Candidate) -> str:
    """Returns text such as `m16 k64 n128 b2`: block rows, thread tile and blocks per SM."""
    letters = dict(zip((BLOCK_M, *TILE_KNOBS), "mknb", strict=True))
    return " / ".join(
        " ".join(f"{letter}{config[knob]}" for knob, letter in letters.items() if knob in config)
        for config in dict.fromkeys((candidate.up, candidate.down))
    )


class MarlinFamily:
    """Marlin's block sizes and thread tiles that fit one shape and device."""

    name = NAME

    def __init__(self, shape: LayerShape, limits: DeviceLimits, *, has_tiles: bool) -> None:
        """`has_tiles` says whether the engine's op takes a thread tile."""
        self._shape, self._limits = shape, limits
        configs = [Config({BLOCK_M: m}) for m in BLOCK_SIZES]
        if has_tiles:
            configs += [c for m in BLOCK_SIZES for c in _tiled(m) if self._fits_shared_memory(c)]
        inner = shape.sharded_intermediate
        self._up = [c for c in configs if _divides(c, shape.hidden_size, shape.up_columns)]
        self._down = [c for c in configs if _divides(c, inner, shape.hidden_size)]
        self._space = list(dict.fromkeys(self._up + self._down))

    def is_valid(self, candidate: Candidate) -> bool:
        up, down = candidate.up, candidate.down
        return (
            candidate.family == NAME
            and all(type(value) is int for value in (*up.values(), *down.values()))
            and up in self._up
            and down in self._down
            # Both GEMMs read one alignment of tokens to blocks.
            and up[BLOCK_M] == down[BLOCK_M]
        )

    def adapt(self, config: Config) -> Config | None:
        return config if config in self._space else None

    def space(self, known: Iterable[Config]) -> list[Config]:
        return list(self._space)

    def worth_compiling(self, configs: Sequence[Config], tokens: int) -> NDArray[np.bool_]:
        """Rule out blocks that are far too tall, since no expert gets more rows than tokens."""
        return _block_sizes(configs) <= max(16, 2 * tokens)

    def coordinates(self, configs: Sequence[Config]) -> Floats:
        tiles = np.array([[c.get(knob, 1) for knob in TILE_KNOBS] for c in configs], np.float64)
        tiles = np.log2(tiles.reshape(-1, len(TILE_KNOBS))) * (0.3, 0.3, 1)
        return np.column_stack([2 * np.log2(_block_sizes(configs)), tiles])

    def estimate(self, configs: Sequence[Config], tokens: int) -> tuple[Floats, Floats]:
        """Assume that each block reads its expert's weights, and multiplies its padding too."""
        shape, m = self._shape, _block_sizes(configs)
        rows = shape.rows_per_expert(tokens)
        blocks = np.maximum(1, np.minimum(rows / m + 0.5, np.ceil(tokens / m)))
        time = blocks * (_ROWS_PER_WEIGHT_READ + m)
        return time * shape.up_columns, time * shape.sharded_intermediate

    def neighbours(self, config: Config) -> list[Config]:
        """Returns every other tile at this block size, and this tile at the adjacent sizes."""
        at = BLOCK_SIZES.index(int(config[BLOCK_M]))
        resized = [config.replace({BLOCK_M: m}) for m in BLOCK_SIZES[max(0, at - 1) : at + 2]]
        near = (c for c in self._space if c[BLOCK_M] == config[BLOCK_M] or c in resized)
        return [other for other in near if other != config]

    def _fits_shared_memory(self, config: Config) -> bool:
        k, n, blocks = (int(config[knob]) for knob in TILE_KNOBS)
        m = max(16, int(config[BLOCK_M]))
        # The three bytes are for a scale and its zero point.
        scales = -(-k // (self._shape.quant_block or k)) * n * 3
        weights = max(_STAGES * k * n * self._shape.weight_bytes, 2 * m * (n + 8)) + 2 * n
        needed = _STAGES * (2 * m * k + scales) + weights + 16 * m
        return needed <= self._limits.shared_bytes // blocks - _RESERVED_BYTES * (blocks > 1)


def _tiled(m: int) -> list[Config]:
    wide = (128, 128, 1) if m <= 16 else (64, 256, 1)
    tiles = wide, *_NARROW_TILES
    return [Config({BLOCK_M: m, **dict(zip(TILE_KNOBS, tile, strict=True))}) for tile in tiles]


def _divides(config: Config, depth: int, columns: int) -> bool:
    return not (depth % int(config.get("thread_k", 1)) or columns % int(config.get("thread_n", 1)))


def _block_sizes(configs: Sequence[Config]) -> Floats:
    return np.array([config[BLOCK_M] for config in configs], dtype=np.float64)

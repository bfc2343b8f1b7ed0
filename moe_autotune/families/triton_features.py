"""The numbers by which the learned ranker knows a Triton config at a token count.

They describe the up GEMM, which is all that the ranker's data timed. After a change here, run
`benchmarks/learn_prior.py` again.
"""

import numpy as np

from moe_autotune.families import triton_model
from moe_autotune.families.base import DeviceLimits, Floats
from moe_autotune.families.triton_knobs import BLOCK_K, BLOCK_M, BLOCK_N, GROUP_M, STAGES, WARPS
from moe_autotune.families.triton_model import Tiles
from moe_autotune.records import LayerShape

GRID: dict[str, tuple[int, ...]] = {
    BLOCK_M: (16, 32, 64, 128, 256),
    BLOCK_N: (16, 32, 64, 128, 256),
    BLOCK_K: (32, 64, 128, 256),
    GROUP_M: (1, 4, 8, 16, 32, 64),
    WARPS: (4, 8),
    STAGES: (2, 3, 4, 5),
}
"""The values that the data shows among the fastest configs. The knobs are in `Tiles`' order."""


def features(tiles: Tiles, shape: LayerShape, limits: DeviceLimits, tokens: int) -> Floats:
    """Returns a row for each config: its knobs, and what they mean for this layer and device."""
    columns, depth = shape.up_columns, shape.hidden_size
    work = triton_model.work_of(tiles, shape, limits, tokens, columns)
    cycles, _ = triton_model.gemm_cycles(tiles, shape, limits, tokens)
    shared_bytes = triton_model.shared_bytes(tiles, shape, limits)
    weights = work.experts * columns * depth
    sizes = (
        *(tokens, work.rows, work.experts, columns, depth),
        *(tiles.m, tiles.n, tiles.k, tiles.group),
        cycles * limits.processors / (weights * (1 + work.rows / 128)),
        work.rows / tiles.m,
        work.blocks_per_expert,
        work.programs / limits.processors,
        work.resident,
        work.resident * tiles.warps,
        work.resident * np.maximum(shared_bytes, 1),
        tiles.m * tiles.n / tiles.warps,
        tiles.n / tiles.warps,
        weights * shape.weight_bytes / limits.l2_bytes,
        tokens * depth / limits.l2_bytes,
    )
    shares = (
        work.programs / (work.per_processor * limits.processors),
        shared_bytes / limits.shared_bytes,
        triton_model.multiplies_asynchronously(tiles, shape, limits),
    )
    knobs = zip(tiles, GRID.values(), strict=True)
    choices = (knob == value for knob, values in knobs for value in values)
    logs = (np.log2(np.asarray(size)) for size in sizes)
    return np.stack(np.broadcast_arrays(*logs, *shares, *choices), axis=1)

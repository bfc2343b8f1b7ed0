"""What a Triton MoE tile needs from the device, and roughly how long it runs.

Nothing here decides a winner. It says what is worth compiling, and in which order.
`benchmarks/pruning.py` checks the limits against the real compiler.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe_autotune.families.base import DeviceLimits, Floats
from moe_autotune.families.triton_knobs import REQUIRED
from moe_autotune.quantization import scheme_of
from moe_autotune.records import Config, LayerShape

# Rates are per processor and clock cycle. In these units, data-centre GPUs since the A100 are
# alike.
_MEMORY_BYTES = 14
_L2_BYTES = 36
_SHARED_BYTES = 128
_MMA_FLOPS = 2048
_LOAD_LATENCY_CYCLES = 900
_REGISTERS = 65_536
_REGISTERS_PER_THREAD = 255


class Tiles(NamedTuple):
    """Many configs at once, as an array for each knob with an element for each config."""

    m: Floats
    n: Floats
    k: Floats
    group: Floats
    warps: Floats
    stages: Floats

    @classmethod
    def of(cls, configs: Sequence[Config]) -> "Tiles":
        values = np.array([[c[knob] for knob in REQUIRED] for c in configs], dtype=np.float64)
        return cls(*values.reshape(-1, len(REQUIRED)).T)


def shared_bytes(tiles: Tiles, shape: LayerShape, limits: DeviceLimits) -> Floats:
    """Returns a lower bound on the compiled kernel's shared memory."""
    scheme = scheme_of(shape.quantization)
    # These weights pass through registers to be converted, so only activations are buffered.
    if scheme.weights_only:
        return tiles.m * tiles.k * scheme.activation_bytes * (limits.platform == "cuda")
    operands = (tiles.m + tiles.n) * tiles.k * shape.weight_bytes
    # Unaligned loads are not pipelined.
    if limits.platform != "cuda" or shape.hidden_size % 16:
        return operands * (limits.platform == "hip") * (tiles.stages > 1)
    # An asynchronous multiply reads its buffer while the next ones load, so it needs one more.
    buffers = tiles.stages - 1 + multiplies_asynchronously(tiles, shape, limits)
    return np.asarray(operands * buffers)


def fits_registers(tiles: Tiles, limits: DeviceLimits) -> NDArray[np.bool_]:
    """Returns False where the accumulator alone takes every register that a thread can have."""
    threads = tiles.warps * limits.warp_size
    # These devices keep the accumulator in other register files, or in tensor memory.
    if limits.platform != "cuda" or limits.capability >= 100:
        return np.asarray(threads <= 1024)
    return np.asarray(tiles.m * tiles.n / threads < np.minimum(256, _REGISTERS / threads))


def fits_problem(tiles: Tiles, shape: LayerShape, tokens: int) -> NDArray[np.bool_]:
    """Returns False where half of a tile would hold nothing, in both GEMMs."""
    return np.asarray(
        (tiles.m <= max(64, 2 * tokens))
        & (tiles.n < 2 * max(shape.up_columns, shape.hidden_size))
        & (tiles.k < 2 * max(shape.hidden_size, shape.sharded_intermediate))
    )


def gemm_cycles(
    tiles: Tiles, shape: LayerShape, limits: DeviceLimits, tokens: int
) -> tuple[Floats, Floats]:
    up = _cycles(tiles, shape, limits, tokens, shape.up_columns, shape.hidden_size)
    down = _cycles(tiles, shape, limits, tokens, shape.hidden_size, shape.sharded_intermediate)
    return up, down


class Work(NamedTuple):
    """How one GEMM's work falls on the device, for each of many configs."""

    experts: float
    rows: float
    """The mean number of rows of an active expert."""
    blocks_per_expert: Floats
    programs: Floats
    per_processor: Floats
    """The number of programs that the busiest processor runs."""
    resident: Floats
    """How many of those run at once."""


def work_of(
    tiles: Tiles, shape: LayerShape, limits: DeviceLimits, tokens: int, columns: int
) -> Work:
    experts, rows = shape.active_experts(tokens), shape.rows_per_expert(tokens)
    blocks_per_expert = np.maximum(1, np.minimum(rows / tiles.m + 0.5, np.ceil(tokens / tiles.m)))
    programs = np.ceil(experts * blocks_per_expert) * np.ceil(columns / tiles.n)
    per_processor = np.ceil(programs / limits.processors)
    resident = np.minimum(_resident_programs(tiles, shape, limits), per_processor)
    return Work(experts, rows, blocks_per_expert, programs, per_processor, resident)


def _cycles(
    tiles: Tiles, shape: LayerShape, limits: DeviceLimits, tokens: int, columns: int, depth: int
) -> Floats:
    work = work_of(tiles, shape, limits, tokens, columns)
    experts, rows, blocks_per_expert, _, per_processor, resident = work
    steps = np.ceil(depth / tiles.k)

    # One program's step along K is bound by its multiply or by the bytes that it moves.
    step_bytes = tiles.k * shape.weight_bytes
    asynchronous = multiplies_asynchronously(tiles, shape, limits)
    flops = _MMA_FLOPS * (1 + asynchronous) * 2 / scheme_of(shape.quantization).activation_bytes
    step = _slowest(
        2 * tiles.m * tiles.n * tiles.k / flops,
        (rows / blocks_per_expert + tiles.n) * step_bytes / _L2_BYTES,
        (tiles.m + tiles.n) * step_bytes * np.sqrt(tiles.warps) / _SHARED_BYTES,
    )
    # Loads are hidden by deeper pipelines and by the processor's other programs.
    waiting = _LOAD_LATENCY_CYCLES / resident
    step = _slowest(step, waiting / np.maximum(tiles.stages - 1, 0.7))
    start_and_store = 2 * waiting + tiles.m * tiles.n * 2 / _L2_BYTES / resident
    compute = per_processor * (steps * step + start_and_store)

    # An expert's later blocks find its weights in L2 only if they run close in time.
    expert_bytes = columns * depth * shape.weight_bytes
    in_flight = resident * limits.processors / np.ceil(columns / tiles.n)
    sharing = np.maximum(np.maximum(tiles.group, in_flight), limits.l2_bytes / 2 // expert_bytes)
    reads = np.maximum(1, blocks_per_expert / sharing)
    memory = experts * reads * expert_bytes / (_MEMORY_BYTES * limits.processors)
    return _slowest(compute, memory)


def _resident_programs(tiles: Tiles, shape: LayerShape, limits: DeviceLimits) -> Floats:
    threads = tiles.warps * limits.warp_size
    registers = np.minimum(48 + 1.3 * tiles.m * tiles.n / threads, _REGISTERS_PER_THREAD)
    by_shared = limits.shared_bytes // np.maximum(shared_bytes(tiles, shape, limits), 4096)
    return np.asarray(np.maximum(1, np.minimum(by_shared, _REGISTERS // (registers * threads))))


def multiplies_asynchronously(
    tiles: Tiles, shape: LayerShape, limits: DeviceLimits
) -> NDArray[np.bool_]:
    """Whether each tile uses Hopper's warp-group multiply, which takes 64 rows.

    For fp8, the engines swap the operands to reach that size.
    """
    rows = np.maximum(tiles.m, tiles.n) if shape.quantization.startswith("fp8") else tiles.m
    return np.asarray((limits.capability // 10 in (9, 10)) & (rows >= 64) & (tiles.warps >= 4))


def _slowest(*times: Floats) -> Floats:
    """Returns a soft maximum, because work that overlaps never does so perfectly."""
    return np.asarray(sum(time**3 for time in times) ** (1 / 3))

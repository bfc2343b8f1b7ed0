"""Whether a Triton candidate is sure to fit a device's shared memory, and how to make it fit."""

from moe_autotune.families.base import DeviceLimits
from moe_autotune.families.triton_knobs import BLOCK_K, BLOCK_M, BLOCK_N, STAGES
from moe_autotune.quantization import scheme_of
from moe_autotune.records import Candidate, Config, LayerShape

_BESIDES_TILES_BYTES = 2048
"""An allowance for barriers and scales."""
_CAPS = (
    *((STAGES, 4), (STAGES, 3), (BLOCK_K, 64), (STAGES, 2)),
    *((BLOCK_N, 128), (BLOCK_K, 32), (BLOCK_N, 64), (BLOCK_N, 32)),
)
"""The limits that are put on a candidate one after the other, beginning with the least harmful."""


def surely_fits(candidate: Candidate, shape: LayerShape, limits: DeviceLimits) -> bool:
    """Whether every stage could hold both tiles, in the activations' type.

    Most kernels need less than that, so only the compiler can say that one does not fit.
    """
    scheme = scheme_of(shape.quantization)

    def most_bytes(config: Config) -> int:
        m, n, k, stages = (int(config[knob]) for knob in (BLOCK_M, BLOCK_N, BLOCK_K, STAGES))
        if shape.quant_block and not scheme.weights_only:
            k = min(k, max(shape.quant_block, 128))  # The engines cut the K tile to a block.
        return (m + n) * k * scheme.activation_bytes * max(stages, 1) + _BESIDES_TILES_BYTES

    return max(map(most_bytes, (candidate.up, candidate.down))) <= limits.shared_bytes


def shrunk(candidate: Candidate, shape: LayerShape, limits: DeviceLimits) -> Candidate:
    """Returns the candidate with fewer stages and smaller tiles, as far as it needs to fit.

    Both GEMMs get the same limits, so that an engine's file which held the one holds the other.
    """
    for knob, cap in _CAPS:
        if surely_fits(candidate, shape, limits):
            break
        up, down = (
            c.replace({knob: min(int(c[knob]), cap)}) for c in (candidate.up, candidate.down)
        )
        candidate = Candidate(candidate.family, up, down)
    return candidate

"""The candidates for a layer of real size under Triton's interpreter, as in a demo on a CPU.

One call of such a layer takes seconds there, and the prior's narrow tiles take longest.
"""

from typing import TYPE_CHECKING

from moe_autotune.families import triton_knobs as knobs
from moe_autotune.families.split import OwnFamilies
from moe_autotune.records import Candidate, Config, LayerShape

if TYPE_CHECKING:  # It imports Triton, and `is_tiny` is asked before emulation begins.
    from moe_autotune.engine.group import LayerGroup

_MOST_BYTES = 16 << 20
_WIDE_TILES = ((256, 256), (256, 128), (128, 256), (128, 128))
"""N and K tiles. The interpreter takes about as long for a wide tile as for a narrow one."""


def is_tiny(shape: LayerShape) -> bool:
    """Whether the interpreter can search this layer at every token count."""
    return shape.expert_bytes * shape.local_experts <= _MOST_BYTES


def wide_tiles(group: "LayerGroup") -> list[Candidate]:
    """Returns nothing on a GPU, or for the engine's kernel on a tiny layer."""
    if group.environment.interpreted and isinstance(group.family, OwnFamilies):
        return [candidate for member in group.family.members for candidate in member.widest()]
    if not group.environment.interpreted or is_tiny(group.shape):
        return []
    rest = {knobs.BLOCK_M: 16, knobs.GROUP_M: 1, knobs.WARPS: 8, knobs.STAGES: 2}
    tiles = (Config({knobs.BLOCK_N: n, knobs.BLOCK_K: k, **rest}) for n, k in _WIDE_TILES)
    configs = filter(None, map(group.family.adapt, tiles))
    return [Candidate(group.family.name, config, config) for config in dict.fromkeys(configs)]

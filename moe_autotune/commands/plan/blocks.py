"""What an engine does with a layout that splits the blocks in which weights share a scale."""

import dataclasses

from moe_autotune.devices import Gpu
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import InputError
from moe_autotune.formats.model_config import Model
from moe_autotune.offline.plugin import plugin_of
from moe_autotune.records import LayerShape


def on_a_rank(
    engine: EngineDescription, shape: LayerShape, model: Model, gpu: Gpu | None, backend: str
) -> LayerShape:
    """Returns the shape with the blocks that a rank gets. A refusal names layouts that work."""
    defaults, ranks = plugin_of(engine).DEFAULTS, shape.tp_size * shape.ep_size

    def block_at(tp: int, ep: int) -> int | None:
        layout = dataclasses.replace(shape, tp_size=tp, ep_size=ep)
        if not shape.quant_block or layout.sharded_intermediate % shape.quant_block == 0:
            return shape.quant_block
        return defaults.block_on_rank(layout, model, gpu, backend)

    def works(tp: int, ep: int) -> bool:
        return (
            shape.inter_size % tp == 0
            and ep <= shape.num_experts
            and (defaults.splits_unevenly or shape.num_experts % ep == 0)
            and (defaults.mixes_tp_and_ep or min(tp, ep) == 1)
            and block_at(tp, ep) is not None
        )

    if (block := block_at(shape.tp_size, shape.ep_size)) is not None:
        return dataclasses.replace(shape, quant_block=block)
    smaller = range(shape.tp_size - 1, 0, -1)
    same_ranks = [(tp, ranks // tp) for tp in smaller if ranks % tp == 0 and works(tp, ranks // tp)]
    fewer_ranks = [(tp, 1) for tp in smaller if tp & (tp - 1) == 0 and works(tp, 1)]
    advice = " or ".join(_flags(*layout) for layout in same_ranks[:1] + fewer_ranks[:1])
    raise InputError(
        f"--tp {shape.tp_size} gives each rank an intermediate size of "
        f"{shape.sharded_intermediate}, which is not divisible by the quantization block, "
        f"{shape.quant_block}, and {engine.title} refuses that for these weights; "
        f"use {advice or 'a checkpoint with other blocks'}"
    )


def _flags(tp: int, ep: int) -> str:
    return f"--tp {tp}" if ep == 1 else f"--ep {ep}" if tp == 1 else f"--tp {tp} --ep {ep}"

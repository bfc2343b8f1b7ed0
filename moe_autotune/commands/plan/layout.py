"""Which layouts an engine takes, and what it does with one that splits blocks of weights."""

import dataclasses

from moe_autotune.devices import find_gpu
from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import InputError
from moe_autotune.formats.model_config import Model
from moe_autotune.offline.plugin import plugin_of
from moe_autotune.records import DEFAULT_BACKEND, LayerShape


def check_layout(
    engine: EngineDescription, shape: LayerShape, model: Model, device: str, backend: str
) -> LayerShape:
    """Returns the shape with the blocks that a rank gets. A refusal names layouts that work.

    `backend` is the one that the server names.
    """
    defaults, ranks = plugin_of(engine).DEFAULTS, shape.tp_size * shape.ep_size
    if shape.num_experts % shape.ep_size and not defaults.splits_unevenly:
        raise InputError(
            f"--ep {shape.ep_size} does not divide the number of experts, {shape.num_experts}, "
            f"as {engine.title} needs it to"
        )
    if min(shape.tp_size, shape.ep_size) > 1 and not defaults.mixes_tp_and_ep:
        raise InputError(
            f"{engine.title} splits either each expert or the set of them; "
            f"use --tp {ranks}, or --ep {ranks} alone"
        )
    gpu, named = find_gpu(device), "" if backend == DEFAULT_BACKEND else backend

    def block_at(tp: int, ep: int) -> int | None:
        layout = dataclasses.replace(shape, tp_size=tp, ep_size=ep)
        if not shape.quant_block or layout.sharded_intermediate % shape.quant_block == 0:
            return shape.quant_block
        return defaults.block_on_rank(layout, model, gpu, named)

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

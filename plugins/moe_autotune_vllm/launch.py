"""Hooks between vLLM's `TritonExperts` and its kernel launches.

They act on one experts object at a time, so LoRA, batched experts and every layer that we did not
tune go on reading vLLM's own table. `override_config` is not used: it is global, and it turns off
the down GEMM's own path.
"""

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from moe_autotune.records import Candidate
from moe_autotune_vllm import symbols

_SLOT = "_moe_autotune_slot"
_WEIGHTS_ARGUMENT, _CONFIG_ARGUMENT = 1, 11

_active: ContextVar[tuple[Candidate, Any] | None] = ContextVar("moe_autotune", default=None)
"""During one call of the experts: its candidate, and the weights that mark its down GEMM."""


@dataclass
class Slot:
    """Our state on one experts object."""

    winners: Mapping[int, Candidate] = field(default_factory=dict)
    routing_dtypes: tuple[Any, Any] | None = None
    """Of the top-k weights and ids that the model's router passes. Kernels specialize on them."""


def slot_of(experts: Any) -> Slot:
    slot: Slot = vars(experts).get(_SLOT) or vars(experts).setdefault(_SLOT, Slot())
    return slot


@functools.cache
def hook_launches() -> None:
    module, experts_class = symbols.triton_moe, symbols.TritonExperts
    stock_apply, stock_config = experts_class.apply, module.try_get_optimal_moe_config
    stock_files, stock_invoke = module.get_moe_configs, module.invoke_fused_moe_triton_kernel

    @functools.wraps(stock_apply)
    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args or type(self) is not experts_class:  # the modular kernel passes keywords only
            return stock_apply(self, *args, **kwargs)
        slot = slot_of(self)
        if slot.routing_dtypes is None:
            slot.routing_dtypes = kwargs["topk_weights"].dtype, kwargs["topk_ids"].dtype
        candidate = slot.winners.get(kwargs["hidden_states"].size(0))
        if candidate is None or symbols.overriding_config():
            return stock_apply(self, **kwargs)
        token = _active.set((candidate, kwargs["w2"]))
        try:
            return stock_apply(self, **kwargs)
        finally:
            _active.reset(token)

    @functools.wraps(stock_config)
    def up_config(*args: Any, **kwargs: Any) -> Any:
        active = _active.get()
        return active[0].up.to_dict() if active else stock_config(*args, **kwargs)

    @functools.wraps(stock_files)
    def down_file(*args: Any, **kwargs: Any) -> Any:
        """vLLM asks only for fp8 blocks, to choose the layout between the two GEMMs."""
        active = _active.get()
        return {1: active[0].down.to_dict()} if active else stock_files(*args, **kwargs)

    @functools.wraps(stock_invoke)
    def invoke(*args: Any, **kwargs: Any) -> Any:
        active = _active.get()
        if active and args[_WEIGHTS_ARGUMENT] is active[1]:
            down = active[0].down.to_dict()
            args = (*args[:_CONFIG_ARGUMENT], down, *args[_CONFIG_ARGUMENT + 1 :])
        return stock_invoke(*args, **kwargs)

    experts_class.apply, module.try_get_optimal_moe_config = apply, up_config
    module.get_moe_configs, module.invoke_fused_moe_triton_kernel = down_file, invoke

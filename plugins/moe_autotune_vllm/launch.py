"""Hooks between vLLM's Triton and Marlin experts and their kernel launches.

They act on one layer at a time, so LoRA, batched experts and every layer that we did not
tune go on reading vLLM's own table. `override_config` is not used: it is global, and it turns off
the down GEMM's own path.
"""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from moe_autotune.engine.front import Slot
from moe_autotune.families import marlin
from moe_autotune.records import Candidate, Config, Knob
from moe_autotune_vllm import symbols
from moe_autotune_vllm.front import hook_front

Function = Callable[..., Any]

_SLOTS = "_moe_autotune_slots"
_WEIGHTS_ARGUMENT, _CONFIG_ARGUMENT = 1, 11
_MARLIN_WEIGHTS_ARGUMENT = 2

_active: ContextVar[tuple[Candidate, Any] | None] = ContextVar("moe_autotune", default=None)
"""The candidate of the experts' current call, and the weights that mark its down GEMM."""


def slot_of(experts: Any) -> Slot:
    """The layer's config holds the slot, since reloading weights makes a new experts object."""
    slots: dict[type, Slot] = vars(experts.moe_config).setdefault(_SLOTS, {})
    return slots.get(type(experts)) or slots.setdefault(type(experts), Slot())


@functools.cache
def hook_triton() -> None:
    """Hook the Triton backend, and put our own kernels in front of every backend."""
    hook_front()
    module = symbols.triton_moe
    _hook_apply(symbols.TritonExperts)
    _hook_apply(symbols.TritonWNA16Experts)
    stock_config, stock_files = module.try_get_optimal_moe_config, symbols.down_file

    @functools.wraps(stock_config)
    def up_config(*args: Any, **kwargs: Any) -> Any:
        active = _active.get()
        return _as_argument(active[0].up) if active else stock_config(*args, **kwargs)

    @functools.wraps(stock_files)
    def down_file(*args: Any, **kwargs: Any) -> Any:
        """Returns the down config. vLLM asks only for fp8 blocks, to lay out the GEMMs' buffer."""
        active = _active.get()
        return {1: _as_argument(active[0].down)} if active else stock_files(*args, **kwargs)

    module.try_get_optimal_moe_config = up_config
    if stock_files:
        module.get_moe_configs = down_file
    for name in ("invoke_fused_moe_triton_kernel", "invoke_fused_moe_wna16_triton_kernel"):
        setattr(module, name, _with_down_config(getattr(module, name)))


@functools.cache
def hook_marlin() -> None:
    symbols.verify(symbols.MARLIN)
    module = symbols.marlin_moe
    stock_align, stock_gemm = module.moe_align_block_size, module.ops.moe_wna16_marlin_gemm

    @functools.wraps(stock_align)
    def align(ids: Any, block_size: int, *args: Any, **kwargs: Any) -> Any:
        active = _active.get()
        size = active[0].up[marlin.BLOCK_M] if active else block_size
        return stock_align(ids, size, *args, **kwargs)

    @functools.wraps(stock_gemm)
    def gemm(*args: Any, **kwargs: Any) -> Any:
        if active := _active.get():
            candidate, down_weights = active
            is_down = args[_MARLIN_WEIGHTS_ARGUMENT] is down_weights
            knobs = (candidate.down if is_down else candidate.up).to_dict()
            kwargs |= {"moe_block_size": knobs.pop(marlin.BLOCK_M), **knobs}
        return stock_gemm(*args, **kwargs)

    module.moe_align_block_size, module.ops.moe_wna16_marlin_gemm = align, gemm
    _hook_apply(module.MarlinExperts)


def _hook_apply(experts_class: Any) -> None:
    stock_apply = experts_class.apply
    _, *names = inspect.signature(stock_apply).parameters

    @functools.wraps(stock_apply)
    def apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) is not experts_class:
            return stock_apply(self, *args, **kwargs)
        # The modular kernel passes keywords, but a backend that falls back on Triton does not.
        kwargs.update(zip(names, args, strict=False))
        slot = slot_of(self)
        if slot.routing_dtypes is None:
            slot.routing_dtypes = kwargs["topk_weights"].dtype, kwargs["topk_ids"].dtype
        if slot.observe:
            slot.observe(kwargs["topk_ids"])
        candidate = slot.winners.get(kwargs["hidden_states"].size(0))
        if candidate is None or symbols.overriding_config():
            return stock_apply(self, **kwargs)
        token = _active.set((candidate, kwargs["w2"]))
        try:
            return stock_apply(self, **kwargs)
        finally:
            _active.reset(token)

    experts_class.apply = apply


def _with_down_config(stock_invoke: Function) -> Function:
    @functools.wraps(stock_invoke)
    def invoke(*args: Any, **kwargs: Any) -> Any:
        active = _active.get()
        if active and args[_WEIGHTS_ARGUMENT] is active[1]:
            down = _as_argument(active[0].down)
            args = (*args[:_CONFIG_ARGUMENT], down, *args[_CONFIG_ARGUMENT + 1 :])
        return stock_invoke(*args, **kwargs)

    return invoke


def _as_argument(config: Config) -> dict[str, Knob]:
    return config.to_dict() | {"SPLIT_K": 1}

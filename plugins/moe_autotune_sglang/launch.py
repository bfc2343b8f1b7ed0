"""Hooks where SGLang chooses a kernel's config.

They lie inside its custom ops, which torch.compile does not trace. There a layer is known only by
its weights. A layer without winners, as under LoRA, goes on reading SGLang's own table.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from moe_autotune.engine.layer import Layer, run_on_zeros
from moe_autotune.families import marlin, triton, triton_knobs
from moe_autotune.records import Candidate
from moe_autotune_sglang import symbols
from moe_autotune_sglang.front import hook_front
from moe_autotune_sglang.slots import slot_for

_TOKENS_ARGUMENT = 4

_call: ContextVar[tuple[Any, ...] | None] = ContextVar("moe_autotune", default=None)
"""The top-k ids, weights and quantization of the Triton launch that is being prepared."""
_probing: ContextVar[bool] = ContextVar("moe_autotune_probing", default=False)


@dataclass
class Reached(Exception):
    """An exception that ends a probe at the point where a config is chosen, before any GEMM."""

    family: str
    arguments: dict[str, Any]
    """The arguments of the engine's function that runs the layer: `w1`, `w2` and the quantization.

    For Triton, they also include the `w2_shape` and `dtype` by which it looks up a config.
    """
    stock: Callable[[int], Any]
    """A function that returns the engine's own choice for a token count."""


def probe(layer: Layer) -> Reached | None:
    """Run the layer until it chooses a config. Returns None if it never reaches one of our hooks.

    Quantization methods name and wrap their weights in many ways, and only the kernel call shows
    them all in one form.
    """
    token = _probing.set(True)
    try:
        run_on_zeros(layer)
    except Reached as reached:
        return reached.with_traceback(None)
    finally:
        _probing.reset(token)
    return None


@functools.cache
def hook_triton() -> None:
    """Hook the Triton backend, and put our own kernels in front of it."""
    hook_front()
    module, stock_prepare, stock_config = symbols.fused_moe, symbols.prepare, symbols.stock_config

    @functools.wraps(stock_prepare)
    def prepare(hidden: Any, w1: Any, w2: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        token = _call.set((ids, w1, w2, kwargs))
        try:
            return stock_prepare(hidden, w1, w2, ids, *args, **kwargs)
        finally:
            _call.reset(token)

    @functools.wraps(stock_config)
    def config(*args: Any, **kwargs: Any) -> Any:
        call = _call.get()
        if call is None:
            return stock_config(*args, **kwargs)
        ids, w1, w2, quantization = call
        if _probing.get():
            before, after = args[:_TOKENS_ARGUMENT], args[_TOKENS_ARGUMENT + 1 :]
            raise Reached(
                triton.NAME,
                {"w1": w1, "w2": w2, "w2_shape": args[1], "dtype": args[3], **quantization},
                lambda tokens: stock_config(*before, tokens, *after, **kwargs),
            )
        candidate = _winner(w1, ids)
        if candidate is None:
            return stock_config(*args, **kwargs)
        # These must be fresh dictionaries, because the caller pops keys from them.
        up, down = candidate.up.to_dict(), candidate.down.to_dict()
        if not symbols.up_gemm_has_tma:
            up.pop(triton_knobs.USE_TMA, None)
        return up, (down, down[triton_knobs.BLOCK_M])

    module._prepare_fused_moe_run, module.try_get_optimal_moe_config = prepare, config


@functools.cache
def hook_marlin() -> None:
    symbols.verify(symbols.MARLIN)
    stock_size = symbols.marlin_block_size

    @functools.wraps(stock_size)
    def block_size(tokens: int, *args: Any, **kwargs: Any) -> Any:
        # The arguments do not tell two layers apart, so we read the locals of the caller, which is
        # the custom op itself.
        caller = sys._getframe(1).f_locals
        known = "w1" in caller and "topk_ids" in caller
        if known and _probing.get():
            raise Reached(marlin.NAME, dict(caller), lambda m: stock_size(m, *args, **kwargs))
        candidate = _winner(caller["w1"], caller["topk_ids"]) if known else None
        return candidate.up[marlin.BLOCK_M] if candidate else stock_size(tokens, *args, **kwargs)

    symbols.marlin_moe._select_marlin_block_size_m = block_size


def _winner(w1: torch.Tensor, ids: torch.Tensor) -> Candidate | None:
    slot = slot_for(w1)
    if slot and slot.observe:
        slot.observe(ids)
    if slot is None or symbols.overriding_config():
        return None
    # A caller that splits a batch asks for the whole batch's config, to keep its numerics.
    if symbols.overriding_lookup and symbols.overriding_lookup():
        return None
    return slot.winners.get(len(ids))

"""The hook by which our own kernels stand in front of vLLM's backends.

It lies inside vLLM's custom op for the layer, which torch.compile does not trace, and before the
input is quantized. Shared experts and the routed scaling factor are the caller's business.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from moe_autotune.engine.front import Front
from moe_autotune.errors import UnsupportedError
from moe_autotune.kernels import grouped
from moe_autotune.kernels.experts import Experts
from moe_autotune_vllm import symbols
from moe_autotune_vllm.layouts import READABLE, experts_of, name_of

_FRONT = "_moe_autotune_front"


def front_of(config: Any) -> Front:
    """The layer's config holds it, since reloading weights makes a new kernel object."""
    fields = vars(config)
    front: Front = fields.get(_FRONT) or fields.setdefault(_FRONT, Front(align=_align))
    return front


def prepare_front(module: Any) -> None:
    """Tell a layer's front what only the model's own kernel shows, as a race runs on another."""
    front, kernel = front_of(module.moe_config), module.quant_method.moe_kernel
    try:
        symbols.verify(symbols.FRONT)
        if kernel is None:
            raise UnsupportedError(f"{type(module.quant_method).__name__} has a kernel of its own")
        _verify(kernel)
    except UnsupportedError as error:
        front.why_declined = str(error)
    else:
        if READABLE[name_of(kernel.fused_experts)].has_workspace:
            use_workspace(front)


def use_workspace(front: Front) -> None:
    front.allocate, front.workspace_bytes = _allocate, _workspace_bytes


@functools.cache
def hook_front() -> None:
    try:
        symbols.verify(symbols.FRONT)
    except UnsupportedError:
        return  # `prepare_front` then gives each layer this reason.
    stock_apply = symbols.kernel_apply

    @functools.wraps(stock_apply)
    def apply(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        front, call = front_of(kernel.fused_experts.moe_config), kwargs
        if args:
            call = dict(zip(symbols.KERNEL_ARGUMENTS, args, strict=False)) | kwargs
        hidden, weights, ids = call["hidden_states"], call["topk_weights"], call["topk_ids"]
        front.routing_dtypes = front.routing_dtypes or (weights.dtype, ids.dtype)
        output = front.serve(functools.partial(_read, kernel, call), hidden, weights, ids)
        return stock_apply(kernel, *args, **kwargs) if output is None else output

    symbols.FusedMoEKernel.apply = apply


def _read(kernel: Any, call: dict[str, Any]) -> Experts:
    _verify(kernel)
    return experts_of(kernel.fused_experts, call)


def _verify(kernel: Any) -> None:
    if name_of(kernel.fused_experts) not in READABLE:
        raise UnsupportedError(f"the layout of {type(kernel.fused_experts).__name__} is not known")
    # Any other exchange lies inside the hooked call, and skipping it would hang the other ranks.
    if type(kernel.prepare_finalize) is not symbols.NoCommunication:
        exchange = type(kernel.prepare_finalize).__name__
        raise UnsupportedError(f"{exchange} exchanges tokens inside the layer")


def _align(ids: torch.Tensor, block: int, experts: Experts) -> Sequence[torch.Tensor]:
    expert_map = experts.expert_map
    alignment: Sequence[torch.Tensor] = symbols.align(
        ids, block, experts.known_ids, expert_map, ignore_invalid_experts=expert_map is not None
    )
    return alignment


def _workspace_bytes() -> int:
    manager, place_of = symbols.current_workspace(), symbols.workspace_id
    held = manager._current_workspaces[place_of(manager)] if place_of else None
    return 0 if held is None else int(held.nbytes)


def _allocate(buffers: Sequence[grouped.Buffer], like: torch.Tensor) -> Sequence[torch.Tensor]:
    """The workspace must not grow, as the KV cache was sized beside it and graphs point into it."""
    if grouped.bytes_of(buffers) > _workspace_bytes():
        return grouped.allocate(buffers, like)
    views: Sequence[torch.Tensor] = symbols.current_workspace().get_simultaneous(*buffers)
    return views

"""The hooks by which our own kernels stand in front of SGLang's backends.

Triton's lies inside SGLang's custom ops, which torch.compile does not trace. The other backends
have no such op, so each of their layers is hooked where it calls its backend.
"""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from moe_autotune.engine.front import Front
from moe_autotune.errors import UnsupportedError
from moe_autotune.kernels.experts import Experts
from moe_autotune_sglang import layouts, symbols
from moe_autotune_sglang.slots import slot_for

_FRONT, _OWED = "_moe_autotune_front", "_moe_autotune_owed"


@functools.cache
def hook_front() -> None:
    if why_unhooked():
        return
    stock = symbols.experts_impl
    parameters = inspect.signature(stock).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}

    @functools.wraps(stock)
    def experts_impl(*args: Any, **kwargs: Any) -> Any:
        call = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        output = None
        if slot := slot_for(call["w1"]):
            inputs = call["hidden_states"], call["topk_weights"], call["topk_ids"]
            # The op that serves in place drops what is returned.
            output_for = _itself if call["inplace"] else _new_output
            output = slot.front.serve(lambda: layouts.on_triton(call), *inputs, output_for)
        return stock(*args, **kwargs) if output is None else output

    symbols.fused_moe.fused_experts_impl = experts_impl


def why_unhooked() -> str:
    try:
        symbols.verify(symbols.FRONT)
    except UnsupportedError as error:
        return str(error)
    return ""


def align(ids: torch.Tensor, block: int, experts: Experts) -> Sequence[torch.Tensor]:
    alignment: Sequence[torch.Tensor] = symbols.align(ids, block, experts.known_ids)
    return alignment


def front_on(module: Any, backend: str) -> Front:
    """Returns the front of a layer on a backend other than Triton."""
    try:
        symbols.verify(symbols.FRONT)
        layouts.layout_on(module, backend)
        if symbols.option(None, "enable_torch_compile"):
            raise UnsupportedError(f"--enable-torch-compile traces the call of {backend}")
        if type(module).run_moe_core is not symbols.FusedMoE.run_moe_core:
            raise UnsupportedError(f"{type(module).__name__} calls {backend} in a way of its own")
    except UnsupportedError as error:
        return Front(why_declined=str(error))
    hooked = functools.partial(_run_moe_core, module, backend)
    has_foreign_ids = backend in layouts.WITH_GLOBAL_IDS and module.moe_ep_size > 1
    new = Front(
        align=None if has_foreign_ids else align,
        attach=functools.partial(setattr, module, "run_moe_core", hooked),
    )
    front: Front = vars(module).setdefault(_FRONT, new)
    return front


def leave_to_backends(model: Any, calls: float) -> None:
    """Have the backend serve this many of each layer's next eager calls, whatever has won.

    SGLang's own warmup is where FlashInfer is tuned, by all ranks together, and where DeepGEMM
    spends minutes on compiling. If our kernels took those calls, a request would pay for that.
    """
    for module in (module for module in model.modules() if _FRONT in vars(module)):
        vars(module)[_OWED] = calls


def _is_owed_to_backend(module: Any, hidden: torch.Tensor) -> bool:
    if not vars(module).get(_OWED) or (hidden.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    vars(module)[_OWED] -= 1
    return True


def _run_moe_core(module: Any, backend: str, dispatch_output: Any) -> Any:
    call, output = dispatch_output, None
    # Some piecewise graphs trace this call, and those keep the backend.
    if not torch.compiler.is_compiling() and isinstance(call.topk_output, symbols.TopKOutput):
        read = functools.partial(layouts.on_other_backend, module, backend, call)
        routing = call.topk_output.topk_weights, call.topk_output.topk_ids
        front, hidden = vars(module)[_FRONT], call.hidden_states
        with front.serving({}) if _is_owed_to_backend(module, hidden) else contextlib.nullcontext():
            output = front.serve(read, hidden, *routing, _new_output)
    if output is None:
        return type(module).run_moe_core(module, call)
    return symbols.CombineInput(hidden_states=output)


def _itself(hidden: torch.Tensor) -> torch.Tensor:
    return hidden


def _new_output(hidden: torch.Tensor) -> torch.Tensor:
    """The all-reduce that follows is faster on symmetric memory, where the server uses that."""
    group, is_off = symbols.get_parallel().tp_group, not symbols.is_allocation_symmetric()
    with symbols.use_symmetric_memory(group, disabled=is_off):
        return torch.empty_like(hidden)

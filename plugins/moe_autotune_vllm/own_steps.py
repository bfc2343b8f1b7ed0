"""Finds the models that go on to change their MoE layers once the weights are loaded.

vLLM calls `process_weights_after_loading` on every module that has it. A backend race has weights
in a few layers only, so it cannot call that of a module around them. Such a step may take the
layout of the engine's backend for granted, and no check of ours would see it go wrong.
"""

import inspect
from collections.abc import Iterable, Iterator

from torch.nn import Module

from moe_autotune_vllm import symbols

_STEP = "process_weights_after_loading"


def why_unraced(enclosing: Iterable[Module]) -> str:
    """Returns why a race says too little about a layer within these modules, or else ""."""
    for module in enclosing:
        step = getattr(type(module), _STEP, None)
        # The step of vLLM's own MoE runner only joins the weights of two routers.
        if step and not step.__module__.startswith(symbols.RUNNERS):
            return f"the model's {type(module).__name__} has a {_STEP} that a race cannot run"
    return ""


def modules_around(layer: Module, model: Module) -> Iterator[Module]:
    """Yields the layer of a model that is built, and every module that holds it."""
    return (module for module in model.modules() if any(m is layer for m in module.modules()))


def modules_being_built() -> Iterator[Module]:
    """Yields the same modules from within the layer's constructor.

    None of them holds its child yet, so only their constructors on the call stack show them.
    """
    frame = inspect.currentframe()
    while frame:
        if isinstance(owner := frame.f_locals.get("self"), Module):
            yield owner
        frame = frame.f_back

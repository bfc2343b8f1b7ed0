"""Describes a model that vLLM has built outside a server to a backend race."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch

from moe_autotune.offline.first_rank import Contestant
from moe_autotune.offline.random_weights import Layout
from moe_autotune_vllm import symbols

_BACKENDS = (
    *("triton", "triton_unfused", "marlin", "humming", "cutlass", "deep_gemm", "hpc"),
    *("flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl", "flashinfer_b12x"),
)
"""The values of `--moe-backend` that change nothing but a layer's local experts."""
_STEP = "process_weights_after_loading"


def layout_of(module: Any) -> Layout:
    config = module.moe_config
    width = (
        config.intermediate_size_per_partition_unpadded or config.intermediate_size_per_partition
    )
    gates = 1 + config.activation.is_gated
    # gpt-oss interleaves the gate's rows with the up projection's.
    halves = 1 if config.activation.value == "swigluoai" else gates
    return Layout(config.hidden_dim_unpadded or config.hidden_dim, gates * width, halves)


def contestant(model: Any, loaded: Sequence[Any]) -> Contestant:
    symbols.verify(symbols.CHOICE)
    routers = {m.routed_experts: m.router for m in model.modules() if hasattr(m, "routed_experts")}
    # A layer that routes by the token's id cannot be run from logits.
    modules = [m for m in loaded if getattr(m, "hash_indices_table", None) is None]
    for module in modules:
        # Some models sum the experts' outputs later, but only on the backends that allow it.
        module.moe_config._defer_moe_finalize = False
        if module.e_score_correction_bias is not None:
            module.e_score_correction_bias.data.zero_()
    return Contestant(
        implementation=_implementation_of(modules[0].quant_method),
        layer_count=sum(isinstance(m, symbols.RoutedExperts) for m in model.modules()),
        modules=modules,
        layers=[functools.partial(_run, module, routers[module]) for module in modules],
        rivals=functools.partial(_rivals, modules[0]),
        why_unfit=_why_unraced(modules[0], model),
    )


def _run(module: Any, router: Any, hidden: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    config, method, width = module.moe_config, module.quant_method, hidden.size(1)
    logits = logits.to(config.router_logits_dtype or config.in_dtype)
    if padding := config.hidden_dim - width:
        hidden = torch.nn.functional.pad(hidden, (0, padding))
    if method.is_monolithic:
        output = module.forward_monolithic(hidden, logits)
    else:
        routing = router.select_experts(
            hidden_states=hidden, router_logits=logits, topk_indices_dtype=method.topk_indices_dtype
        )
        output = module.forward_modular(hidden, *routing)
    unpadded: torch.Tensor = output[:, :width]
    return unpadded


def _rivals(module: Any) -> list[str]:
    """Returns a name for each implementation that vLLM accepts for the layer, but the default."""
    names = {_implementation_of(module.quant_method): ""}
    # Some models select their experts by themselves, and a backend's name means less to them.
    is_usual = type(module)._get_quant_method is symbols.RoutedExperts._get_quant_method
    for name in _BACKENDS if is_usual else ():
        # vLLM refuses with a ValueError, but a missing library can fail in any way.
        with contextlib.suppress(Exception):
            names.setdefault(_ask(module, name), name)
    return [name for name in names.values() if name]


def _implementation_of(method: Any) -> str:
    """Returns the classes of a quantization method and of the experts that it has selected."""
    experts = getattr(method, "experts_cls", None)
    return f"{type(method).__name__}/{getattr(experts, '__name__', '')}"


def _ask(layer: Any, backend: str) -> str:
    """Returns the implementation that the layer would get on this backend, and changes nothing."""
    own, trial = layer.moe_config, copy.copy(layer.moe_config)
    trial.moe_backend = backend
    trial.hidden_dim = own.hidden_dim_unpadded or own.hidden_dim
    trial.intermediate_size_per_partition = (
        own.intermediate_size_per_partition_unpadded or own.intermediate_size_per_partition
    )
    layer.moe_config = trial
    try:
        method = symbols.get_quant_method(layer, layer.layer_name, layer.quant_config, trial)
    finally:
        layer.moe_config = own
    return _implementation_of(method)


def _why_unraced(layer: Any, model: Any) -> str:
    """Finds a module around the layer that goes on to change it once the weights are loaded.

    A race has weights in a few layers only, so it cannot run that step. The step may take the
    layout of the engine's backend for granted, and no check of ours would see it go wrong.
    """
    for module in model.modules():
        step = getattr(type(module), _STEP, None)
        # The step of vLLM's own MoE runner only joins the weights of two routers.
        if step and not step.__module__.startswith(symbols.RUNNERS) and layer in module.modules():
            return f"the model's {type(module).__name__} has a {_STEP} that a race cannot run"
    return ""

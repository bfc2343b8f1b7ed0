"""Describes a model that vLLM has built outside a server to a backend race."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from moe_autotune.backends.checkpoint import Checkpoint
from moe_autotune.offline.first_rank import Contestant
from moe_autotune.offline.random_weights import Layout
from moe_autotune_vllm import swapping, symbols
from moe_autotune_vllm.own_steps import modules_around, why_unraced

_BACKENDS = (
    *("triton", "triton_unfused", "marlin", "humming", "cutlass", "deep_gemm", "hpc"),
    *("flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl", "flashinfer_b12x"),
)
"""The values of `--moe-backend` that change nothing but a layer's local experts."""


def layout_of(module: Any) -> Layout:
    config = module.moe_config
    width = (
        config.intermediate_size_per_partition_unpadded or config.intermediate_size_per_partition
    )
    gates = 1 + config.activation.is_gated
    # gpt-oss interleaves the gate's rows with the up projection's.
    halves = 1 if config.activation.value == "swigluoai" else gates
    return Layout(config.hidden_dim_unpadded or config.hidden_dim, gates * width, halves)


def contestant(checkpoint: Checkpoint | None, model: Any, loaded: Sequence[Any]) -> Contestant:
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
        checkpoint=checkpoint,
        implementation=swapping.implementation_of(modules[0].quant_method),
        layer_count=sum(isinstance(m, symbols.RoutedExperts) for m in model.modules()),
        modules=modules,
        layers=[functools.partial(_run, module, routers[module]) for module in modules],
        rivals=functools.partial(_rivals, modules[0]),
        why_unfit=why_unraced(modules_around(modules[0], model)),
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
    names = {swapping.implementation_of(module.quant_method): ""}
    for name in _BACKENDS if swapping.has_usual_selection(module) else ():
        # vLLM refuses with a ValueError, but a missing library can fail in any way.
        with contextlib.suppress(Exception):
            names.setdefault(swapping.ask(module, name), name)
    return [name for name in names.values() if name]

"""Finds the MoE layers of a loaded model, and says why any of them stays on stock."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from moe_autotune import log
from moe_autotune.engine.group import LayerGroup, group_layers
from moe_autotune.engine.layer import Backend, Layer, on_other_backend
from moe_autotune.errors import UnsupportedError
from moe_autotune.quantization import is_tunable
from moe_autotune_vllm import symbols
from moe_autotune_vllm.description import DESCRIPTION
from moe_autotune_vllm.front import prepare_front
from moe_autotune_vllm.launch import hook_marlin
from moe_autotune_vllm.layer import ExpertsLayer, OpaqueLayer, falls_back_at, is_marlin, shape_of

_ALONE, _GATHERING = "MoEPrepareAndFinalizeNoDPEP", "MoEPrepareAndFinalizeNaiveDPEP"
_SOURCES = {
    "TritonExperts": "vllm_fused_moe",
    "TritonWNA16Experts": "vllm_fused_moe",
    "MarlinExperts": "vllm_marlin_moe",
}


def find_groups(worker: Any) -> list[LayerGroup]:
    """Returns the layer groups of the worker's model and of its draft model."""
    models = worker.get_model(), worker.get_draft_model()
    modules = [m for model in models if model is not None for m in model.modules()]
    modules = [m for m in dict.fromkeys(modules) if isinstance(m, symbols.RoutedExperts)]
    layout = worker.parallel_config
    if not modules and layout.pipeline_parallel_size == 1 and worker.is_driver_worker:
        log.warn_once("not tuned: the model has no MoE layer")
    # Under data parallelism the kernel sees the tokens of all ranks.
    max_tokens = worker.scheduler_config.max_num_batched_tokens * layout.data_parallel_size
    return describe_groups(modules, worker.device, max_tokens)


def describe_groups(
    modules: Iterable[Any], device: torch.device, max_tokens: int
) -> list[LayerGroup]:
    layers = (_describe(module, device) for module in modules)
    return group_layers("vllm", symbols.version, layers, max_tokens)


def source_of(class_name: str) -> str:
    """Returns the `kernel_source` of latency rows for one of vLLM's classes of experts."""
    usual = "vllm_" + re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()
    return _SOURCES.get(class_name, usual)


def _describe(module: Any, device: torch.device) -> Layer:
    config, kernel = module.moe_config, module.quant_method.moe_kernel
    prepare_front(module)
    experts = kernel and kernel.fused_experts
    exchange = type(kernel.prepare_finalize).__name__ if kernel else ""
    name = type(experts or module.quant_method).__name__
    source = source_of(name)
    is_ours = type(experts) in (symbols.TritonExperts, symbols.TritonWNA16Experts)
    is_ours = is_ours or is_marlin(experts)
    if is_ours or _falls_back_on_triton(module, experts):
        why, advice = _why_hands_off(module, device) or _why_untuned(module, exchange), ""
    else:
        shape = shape_of(config, module.quant_method.moe_quant_config)
        why, advice = on_other_backend(DESCRIPTION, name, shape)

    # Behind any other exchange of tokens, or as a legacy method, the experts may communicate
    # themselves. They could also grow the workspace for good, since they expect only their own
    # share of the tokens.
    is_gathering = exchange == f"{_GATHERING}Modular"
    runs_alone = (
        (exchange.startswith(_ALONE) or is_gathering)
        and not getattr(config.moe_parallel_config, "use_passthrough_all2all", False)
        and not _why_hands_off(module, device)
    )
    untuned = Backend(source, why_untuned=why, advice=advice, runs_alone=runs_alone)
    if why and not (runs_alone and is_gathering):
        return OpaqueLayer(module, device, untuned)
    return ExpertsLayer(
        experts,
        module.w13_weight,
        module.w2_weight,
        module.expert_map,
        module.apply_router_weight_on_input,
        untuned if why else None,
        None if is_ours else source,
    )


def _falls_back_on_triton(module: Any, experts: Any) -> bool:
    """Whether the backend hands small batches to Triton, as DeepGEMM's and CUTLASS's may."""
    is_triton = type(getattr(experts, "fallback_experts", None)) is symbols.TritonExperts
    return is_triton and falls_back_at(experts, module.w13_weight, module.w2_weight, 1)


def _why_hands_off(module: Any, device: torch.device) -> str:
    """Returns why we must not even run this layer, or "" if we may."""
    config, experts = module.moe_config, module.quant_method.moe_kernel.fused_experts
    weights = [getattr(module, name, None) for name in ("w13_weight", "w2_weight")]
    if all(isinstance(tensor, torch.Tensor) for tensor in weights):
        on_host = symbols.weights_on_host and symbols.weights_on_host(*weights)
        if on_host or module.w13_weight.device.type != device.type:
            return "the experts' weights are offloaded to host memory"
    if getattr(experts, "post_gemm2_hook", None) is not None:
        return "the model runs code of its own after the experts' second GEMM"
    if module.expert_map_manager.num_fused_shared_experts:
        return "shared experts are fused into vLLM's kernel, as on AITER"
    if config.num_experts != config.num_logical_experts:
        return "EPLB with redundant experts is not supported"
    return ""


def _why_untuned(module: Any, exchange: str) -> str:
    """Returns why a layer on Triton or Marlin is only measured, or "" if it can be tuned."""
    config, experts = module.moe_config, module.quant_method.moe_kernel.fused_experts
    quantization = shape_of(config, experts.quant_config).quantization
    if config.in_dtype not in (torch.float16, torch.bfloat16):
        return f"only 16-bit activations are supported, and these are {config.in_dtype}"
    if not is_tunable(quantization):
        return f"{quantization} weights are not supported"
    if not exchange.startswith((_ALONE, _GATHERING)):
        return (
            f"{exchange} sends a rank only its own experts' tokens, which a race cannot imitate; "
            "`--all2all-backend allgather_reducescatter` can be tuned"
        )
    if is_marlin(experts):
        if getattr(experts, "input_dtype", None) is not None:
            return "Marlin with 8-bit activations is not supported"
        try:
            hook_marlin()
        except UnsupportedError as error:
            return str(error)
    return ""

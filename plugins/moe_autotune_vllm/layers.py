"""Finds the MoE layers of a loaded model, and says why any of them stays on stock."""

from collections import defaultdict
from typing import Any

import torch

from moe_autotune import log
from moe_autotune.records import LayerShape
from moe_autotune_vllm import symbols
from moe_autotune_vllm.adapter import Layer, VllmAdapter
from moe_autotune_vllm.launch import slot_of


def find_adapters(worker: Any) -> list[VllmAdapter]:
    """One adapter per group of equal layers."""
    modules = [m for m in worker.get_model().modules() if isinstance(m, symbols.RoutedExperts)]
    if not modules and worker.parallel_config.pipeline_parallel_size == 1:
        log.warn_once("not tuned: the model has no MoE layer")
    groups: dict[LayerShape, list[Layer]] = defaultdict(list)
    for module in modules:
        if reason := why_untunable(module, worker.device):
            if worker.is_driver_worker:
                log.warn_once(f"not tuned: {reason}")
        else:
            layer = _as_layer(module)
            group = groups[layer.shape]
            if not group or _launch_signature(layer) == _launch_signature(group[0]):
                group.append(layer)
            else:
                log.warn_once("not tuned: a layer that is launched unlike others of its shape")
    max_tokens = worker.scheduler_config.max_num_batched_tokens
    return [VllmAdapter(layers, max_tokens) for layers in groups.values()]


def why_untunable(module: Any, device: torch.device) -> str | None:
    config = module.moe_config
    layout, kernel = config.moe_parallel_config, module.quant_method.moe_kernel
    if symbols.envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT needs one config for all token counts"
    if config.is_lora_enabled:
        return "LoRA gives the MoE configs another meaning"
    if type(module.quant_method).__name__ != "UnquantizedFusedMoEMethod":
        return f"quantized layers ({type(module.quant_method).__name__}) are not supported"
    if config.in_dtype not in (torch.float16, torch.bfloat16):
        return f"only 16-bit layers are supported, and this one is {config.in_dtype}"
    if layout.dp_size > 1 or layout.pcp_size > 1 or layout.sp_size > 1 or layout.enable_eplb:
        return "data, context and sequence parallelism and EPLB are not supported"
    if kernel is None or type(kernel.fused_experts) is not symbols.TritonExperts:
        backend = type(kernel.fused_experts if kernel else module.quant_method).__name__
        return (
            f"the MoE layers run on {backend}, not on Triton. `--moe-backend triton` selects the "
            "kernel that can be tuned, but it may be slower than vLLM's choice, even when tuned: "
            "compare the two before you switch"
        )
    w1, w2 = module.w13_weight, module.w2_weight
    if w1.device.type != device.type or symbols.weights_on_host(w1, w2):
        return "the experts' weights are offloaded to host memory"
    if kernel.fused_experts.post_gemm2_hook is not None:
        return "the model finishes the experts' output itself"
    if module.expert_map_manager.num_fused_shared_experts:
        return "fused shared experts are not supported"
    return None


def _as_layer(module: Any) -> Layer:
    return Layer(
        module.quant_method.moe_kernel.fused_experts,
        module.w13_weight,
        module.w2_weight,
        module.expert_map,
        module.apply_router_weight_on_input,
    )


def _launch_signature(layer: Layer) -> object:
    """What picks a kernel's variant, besides the shape."""
    dtypes = slot_of(layer.experts).routing_dtypes
    return layer.w1.stride(), layer.w2.stride(), layer.router_weight_on_input, dtypes

"""Every name in SGLang that the plugin touches. Supporting a new release starts and ends here."""

import operator
from typing import Any

from moe_autotune.engine.hookpoints import HookPoints, Loss, Name

_MOE = "sglang.srt.layers.moe"
_TRITON = f"{_MOE}.moe_runner.triton_utils"
_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_MARLIN = f"{_MOE}.fused_moe_triton.fused_marlin_moe"
_KERNELS = "sglang.kernels.ops.moe.fused_moe_triton_kernels"
_OLD_KERNELS = f"{_TRITON}.fused_moe_triton_kernels"
_CONTEXT = "sglang.srt.runtime_context"
_ALLOCATOR = "sglang.srt.distributed.device_communicators.pynccl_allocator"
_LOADER = "sglang.srt.model_loader.loader"
_NEW = (1, 0, 1)

SERVER = {
    "version": Name("sglang:__version__"),
    "ServerArgs": Name("sglang.srt.server_args:ServerArgs"),
    "ModelRunner": Name(_RUNNER),
    "init_cuda_graphs": Name(f"{_RUNNER}.init_cuda_graphs"),
    "forward": Name(f"{_RUNNER}.forward", {"forward_batch": 1}),
    "model_context": Name(f"{_RUNNER}.model_context", since=_NEW),
    "context": Name(_CONTEXT),
    "resolved_options": Name(f"{_CONTEXT}:get_exec", since=_NEW),
    "get_parallel": Name(f"{_CONTEXT}:get_parallel"),
    "health_check_prefix": Name("sglang.srt.constants:HEALTH_CHECK_RID_PREFIX"),
    "is_batch_invariant": Name("sglang.srt.batch_invariant_ops:is_batch_invariant_mode_enabled"),
    "allocator": Name(_ALLOCATOR),
    "symmetric_memory_switch": Name(f"{_ALLOCATOR}:is_symmetric_memory_enabled"),
    "a2a_backend": Name(f"{_MOE}.utils:get_moe_a2a_backend"),
    "runner_backend": Name(f"{_MOE}.utils:get_moe_runner_backend"),
    "FusedMoE": Name(f"{_MOE}.fused_moe_triton.layer:FusedMoE"),
    "run_moe_core": Name(f"{_MOE}.fused_moe_triton.layer:FusedMoE.run_moe_core"),
    "StandardDispatcher": Name(f"{_MOE}.token_dispatcher.standard:StandardDispatcher"),
    "DispatchOutput": Name(f"{_MOE}.token_dispatcher.standard:StandardDispatchOutput"),
    "TopK": Name(f"{_MOE}.topk:TopK"),
    "TopKOutput": Name(f"{_MOE}.topk:StandardTopKOutput"),
    "BypassedTopKOutput": Name(f"{_MOE}.topk:BypassedTopKOutput"),
    "fused_topk": Name(f"{_MOE}.topk:fused_topk", {"gating_output": 1, "renormalize": 3}),
    "fused_moe": Name(f"{_TRITON}.fused_moe"),
    "prepare": Name(f"{_TRITON}.fused_moe:_prepare_fused_moe_run", {"w1": 1, "topk_ids": 3}),
    "stock_config": Name(f"{_TRITON}.fused_moe:try_get_optimal_moe_config", {"M": 4}),
    "has_tma": Name(
        f"{_TRITON}.fused_moe:_moe_support_tma", formerly=f"{_TRITON}.fused_moe:_down_moe_use_tma"
    ),
    "up_gemm_has_tma": Name(f"{_TRITON}.fused_moe:_moe_support_tma", since=_NEW),
    "dp_skips_padding": Name(
        "sglang.srt.model_executor.forward_batch_info:_dp_tp_moe_skips_pad_rows", since=_NEW
    ),
    "ep_skips_padding": Name(f"{_MOE}.token_dispatcher.standard:_MASK_DP_PAD_MOE", since=_NEW),
    "overriding_config": Name(f"{_TRITON}:get_config"),
    "overriding_lookup": Name(f"{_TRITON}:get_config_lookup", since=_NEW),
    "kernel": Name(f"{_KERNELS}:fused_moe_kernel", formerly=f"{_OLD_KERNELS}:fused_moe_kernel"),
    "grouped_kernel": Name(
        f"{_KERNELS}:fused_moe_kernel_gptq_awq",
        formerly=f"{_OLD_KERNELS}:fused_moe_kernel_gptq_awq",
    ),
}
MARLIN = {
    "marlin_moe": Name(_MARLIN),
    "marlin_block_size": Name(f"{_MARLIN}:_select_marlin_block_size_m", {"num_tokens": 0}),
}
"""These names are checked only for a model that may run on Marlin."""
FRONT = {
    "experts_impl": Name(
        f"{_TRITON}.fused_moe:fused_experts_impl", {"hidden_states": 0, "w1": 1, "inplace": 7}
    ),
    "align": Name(f"{_TRITON}.moe_align_block_size:moe_align_block_size", {"num_experts": 2}),
    "CombineInput": Name(f"{_MOE}.token_dispatcher.standard:StandardCombineInput"),
    "is_allocation_symmetric": Name("sglang.srt.layers.dp_attention:is_allocation_symmetric"),
    "use_symmetric_memory": Name(f"{_ALLOCATOR}:use_symmetric_memory"),
}
"""These names are needed only by our own kernels."""
FILES = {
    "config_file_name": Name(
        f"{_TRITON}.fused_moe_triton_config:get_config_file_name",
        {"block_shape": 3, "per_channel_quant": 4},
    )
}
"""These names are needed only to export winners."""

OFFLINE = {
    "ModelConfig": Name("sglang.srt.configs.model_config:ModelConfig"),
    "LoadConfig": Name("sglang.srt.configs.load_config:LoadConfig"),
    "DeviceConfig": Name("sglang.srt.configs.device_config:DeviceConfig"),
    "get_model": Name("sglang.srt.model_loader:get_model"),
    "DummyModelLoader": Name(f"{_LOADER}:DummyModelLoader"),
    "quantization_config": Name(f"{_LOADER}:_get_quantization_config"),
    "initialize_model": Name(f"{_LOADER}:_initialize_model", {"quant_config": 2}),
    "ConfigMerger": Name("sglang.srt.utils.server_args_config_parser:ConfigArgumentMerger"),
    "publish": Name(f"{_CONTEXT}:publish"),
    "SpawnRanks": Name(f"{_CONTEXT}:SpawnRanks"),
    "parallel_state": Name("sglang.srt.distributed.parallel_state"),
    "initialize_dp_attention": Name("sglang.srt.layers.dp_attention:initialize_dp_attention"),
    "initialize_moe_config": Name(f"{_MOE}.utils:initialize_moe_config"),
}
"""These names are needed only by `tune`, and SGLang 0.5.14 lacks some."""
_OLD = {"global_arguments": Name("sglang.srt.server_args:get_global_server_args")}
"""This name is needed only in releases that have no `resolved_options`."""

MODEL_RUNNER_MODULE = _RUNNER.partition(":")[0]
DEEP_GEMM_COMPILER = "sglang.srt.layers.deep_gemm_wrapper.compile_utils"
DEEP_GEMM_RUNNER = f"{_MOE}.moe_runner.deep_gemm"
"""We touch these two modules only if SGLang has imported them."""

_OPTIONS = {
    "chunked_prefill_size": ("get_schedule", ""),
    "mem_fraction_static": ("get_schedule", ""),
    "max_prefill_tokens": ("get_schedule", ""),
    "cuda_graph_config": ("get_exec", "graph."),
    "enable_deterministic_inference": ("get_exec", "deterministic."),
    "elastic_ep_backend": ("get_exec", "moe."),
    "ep_num_redundant_experts": ("get_exec", "moe."),
    "enable_fused_moe_sum_all_reduce": ("get_exec", "moe."),
    "moe_runner_backend": ("get_exec", "moe."),
    "enable_torch_compile": ("get_exec", "graph."),
    "disable_flashinfer_autotune": ("get_exec", "kernel."),
    "enable_lora": ("get_lora", ""),
    "speculative_algorithm": ("get_spec", ""),
    "speculative_num_draft_tokens": ("get_spec", ""),
    "skip_server_warmup": ("get_serving", ""),
    "startup_weight_load_mode": ("get_model", ""),
    "nnodes": ("get_parallel", ""),
}
"""Where releases since 1.0 keep an option's resolved value."""

_OPTIONAL = {Loss.MARLIN: MARLIN, Loss.FILES: FILES, Loss.OFFLINE: OFFLINE, Loss.FRONT: FRONT}
POINTS = HookPoints("SGLang", (0, 5, 14), SERVER, _OPTIONAL, unchecked=_OLD)
verify = POINTS.verify


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, POINTS.get(name))


def option(runner: Any, name: str) -> Any:
    """Returns the resolved value of one of the server's options, in any supported release.

    `runner` is a model runner, or None where there is none at hand.
    """
    if POINTS.get("resolved_options") is None:
        arguments = runner.server_args if runner else POINTS.get("global_arguments")()
        return getattr(arguments, name, None)
    getter, prefix = _OPTIONS[name]
    return operator.attrgetter(prefix + name)(getattr(POINTS.get("context"), getter)())

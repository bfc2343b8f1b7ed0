"""Every name in vLLM that the plugin touches. Supporting a new release starts and ends here."""

from typing import Any

from moe_autotune.engine.hookpoints import HookPoints, Loss, Name

_MOE = "vllm.model_executor.layers.fused_moe"
_TRITON, _MARLIN = f"{_MOE}.experts.triton_moe", f"{_MOE}.experts.marlin_moe"
RUNNERS = f"{_MOE}.runner."
"""What the names of the modules begin with in which vLLM defines its own MoE layers."""
_APPLY = {"hidden_states": 2, "w2": 4, "topk_weights": 5, "topk_ids": 6}
_INVOKE = {"B": 1, "config": 11}

SERVER = {
    "version": Name("vllm:__version__"),
    "envs": Name("vllm.envs"),
    "WorkerWrapperBase": Name("vllm.v1.worker.worker_base:WorkerWrapperBase"),
    "gpu_worker": Name("vllm.v1.worker.gpu_worker"),
    "kernel_warmup": Name("vllm.v1.worker.gpu_worker:kernel_warmup", {"worker": 0}),
    "warm_up_model": Name("vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model"),
    "profile": Name("vllm.v1.worker.gpu_worker:Worker.determine_available_memory"),
    "shutdown": Name("vllm.v1.worker.gpu_worker:Worker.shutdown"),
    "get_draft_model": Name("vllm.v1.worker.gpu_worker:Worker.get_draft_model"),
    "model_runner": Name("vllm.v1.worker.gpu.model_runner"),
    "prepare_inputs": Name("vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs"),
    "sync_dp": Name("vllm.v1.worker.gpu.model_runner:dispatch_cg_and_sync_dp"),
    "outside_memory_profile": Name(
        "vllm.model_executor.warmup.kernel_warmup:_outside_kv_cache_transient_window", since=(0, 35)
    ),
    "RoutedExperts": Name(f"{_MOE}.routed_experts:RoutedExperts"),
    "FusedMoEKernel": Name(f"{_MOE}.modular_kernel:FusedMoEKernel"),
    "create_forward_context": Name("vllm.forward_context:create_forward_context"),
    "override_forward_context": Name("vllm.forward_context:override_forward_context"),
    "NoCommunication": Name(f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular"),
    "fused_topk": Name(f"{_MOE}.router.fused_topk_router:fused_topk"),
    "weights_on_host": Name(f"{_MOE}.fused_moe:_weights_host_resident", since=(0, 35)),
    "platform": Name("vllm.platforms:current_platform"),
    "triton_moe": Name(_TRITON),
    "TritonExperts": Name(f"{_TRITON}:TritonExperts"),
    "TritonWNA16Experts": Name(f"{_TRITON}:TritonWNA16Experts"),
    "triton_apply": Name(f"{_TRITON}:TritonExperts.apply", _APPLY),
    "grouped_apply": Name(f"{_TRITON}:TritonWNA16Experts.apply", _APPLY),
    "up_config": Name(f"{_TRITON}:try_get_optimal_moe_config", {"M": 4}),
    "down_file": Name(f"{_TRITON}:get_moe_configs", {"down_moe": 5}, since=(0, 35)),
    "scales_are_powers_of_two": Name(f"{_TRITON}:is_deep_gemm_e8m0_used", since=(0, 35)),
    "invoke": Name(f"{_TRITON}:invoke_fused_moe_triton_kernel", _INVOKE),
    "invoke_grouped": Name(f"{_TRITON}:invoke_fused_moe_wna16_triton_kernel", _INVOKE),
    "kernel": Name(f"{_MOE}.fused_moe:fused_moe_kernel"),
    "grouped_kernel": Name(f"{_MOE}.fused_moe:fused_moe_kernel_gptq_awq"),
    "stock_config": Name(f"{_MOE}.fused_moe:try_get_optimal_moe_config"),
    "grouped_tile": Name(f"{_MOE}.fused_moe:get_moe_wna16_block_config", {"num_valid_tokens": 2}),
    "overriding_config": Name(f"{_MOE}:get_config"),
}
MARLIN = {
    "marlin_moe": Name(_MARLIN),
    "marlin_apply": Name(f"{_MARLIN}:MarlinExperts.apply", _APPLY),
    "marlin_align": Name(f"{_MARLIN}:moe_align_block_size", {"block_size": 1}),
    "marlin_gemm": Name(f"{_MARLIN}:ops.moe_wna16_marlin_gemm", {"b_qweight": 2}),
}
"""These names are checked only for a model that runs on Marlin."""
KERNEL_ARGUMENTS = (
    *("hidden_states", "w1", "w2", "topk_weights", "topk_ids", "activation"),
    *("global_num_experts", "expert_map", "apply_router_weight_on_input"),
)
FRONT = {
    "kernel_apply": Name(
        f"{_MOE}.modular_kernel:FusedMoEKernel.apply",
        {name: place for place, name in enumerate(KERNEL_ARGUMENTS, 1)},
    ),
    "align": Name(
        f"{_MOE}.moe_align_block_size:moe_align_block_size",
        {"expert_map": 3, "ignore_invalid_experts": 5},
    ),
    "current_workspace": Name("vllm.v1.worker.workspace:current_workspace_manager"),
    "workspace_id": Name(
        "vllm.v1.worker.workspace:WorkspaceManager._get_workspace_id", since=(0, 35)
    ),
}
"""These names are needed only by our own kernels."""
TRITON_EXPERTS = f"{_TRITON}:TritonExperts"
DEEP_GEMM_EXPERTS = f"{_MOE}.experts.triton_deep_gemm_moe:TritonOrDeepGemmExperts"
HPC_EXPERTS = f"{_MOE}.hpc_moe:HPCExperts"
CUTLASS_EXPERTS = f"{_MOE}.experts.flashinfer_cutlass_moe:FlashInferExperts"
CUTEDSL_EXPERTS = f"{_MOE}.experts.flashinfer_cutedsl_sm90_moe:FlashInferCuteDSLSm90Experts"
"""The backends whose weights our kernels can read. These are compared, and never imported."""
FILES = {"config_file_name": Name(f"{_MOE}.fused_moe:get_config_file_name", {"block_shape": 3})}
"""This name is needed only to export winners."""
CHOICE = {
    "get_quant_method": Name(
        f"{_MOE}.routed_experts:RoutedExperts._get_quant_method", {"prefix": 1, "moe_config": 3}
    )
}
"""This name is needed only to race backends."""

LAUNCHER_MODULE = "vllm.v1.engine.utils"
LAUNCHER = {"EngineProcesses": Name(f"{LAUNCHER_MODULE}:CoreEngineProcManager")}

OFFLINE = {
    "set_current_config": Name("vllm.config:set_current_vllm_config"),
    "init_workspace": Name("vllm.v1.worker.workspace:init_workspace_manager"),
    "EngineArgs": Name("vllm.engine.arg_utils:EngineArgs"),
    "ServeSubcommand": Name("vllm.entrypoints.cli.serve:ServeSubcommand"),
    "Parser": Name("vllm.utils.argparse_utils:FlexibleArgumentParser"),
    "UsageContext": Name("vllm.usage.usage_lib:UsageContext"),
    "parallel_state": Name("vllm.distributed.parallel_state"),
    "node_count": Name("vllm.distributed.parallel_state:_node_count"),
    "initialize_model": Name("vllm.model_executor.model_loader.utils:initialize_model"),
}
"""These names are needed only by `tune`."""

_OPTIONAL = {Loss.MARLIN: MARLIN, Loss.FILES: FILES, Loss.OFFLINE: OFFLINE, Loss.FRONT: FRONT}
_OPTIONAL[Loss.LAUNCHER] = LAUNCHER
POINTS = HookPoints("vLLM", (0, 30), SERVER, _OPTIONAL, unchecked=CHOICE)
verify = POINTS.verify


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that the API server's process loads no kernels for us."""
    return globals().setdefault(name, POINTS.get(name))

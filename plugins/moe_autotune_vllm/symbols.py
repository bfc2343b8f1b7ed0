"""Every name in vLLM that the plugin touches. Supporting a new release starts and ends here."""

import inspect
import pkgutil
import re
from typing import Any

from moe_autotune.errors import UnsupportedError

SUPPORTED_RELEASES = ((0, 35),)

_MOE = "vllm.model_executor.layers.fused_moe"
_PATHS = {
    "version": "vllm:__version__",
    "envs": "vllm.envs",
    "WorkerWrapperBase": "vllm.v1.worker.worker_base:WorkerWrapperBase",
    "gpu_worker": "vllm.v1.worker.gpu_worker",
    "outside_memory_profile": (
        "vllm.model_executor.warmup.kernel_warmup:_outside_kv_cache_transient_window"
    ),
    "RoutedExperts": f"{_MOE}.routed_experts:RoutedExperts",
    "triton_moe": f"{_MOE}.experts.triton_moe",
    "TritonExperts": f"{_MOE}.experts.triton_moe:TritonExperts",
    "kernel": f"{_MOE}.fused_moe:fused_moe_kernel",
    "stock_config": f"{_MOE}.fused_moe:try_get_optimal_moe_config",
    "overriding_config": f"{_MOE}:get_config",
    "FusedMoEKernel": f"{_MOE}.modular_kernel:FusedMoEKernel",
    "NoCommunication": f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular",
    "fused_topk": f"{_MOE}.router.fused_topk_router:fused_topk",
    "weights_on_host": f"{_MOE}.fused_moe:_weights_host_resident",
}
_STANDALONE_PATHS = {
    "VllmConfig": "vllm.config:VllmConfig",
    "set_current_config": "vllm.config:set_current_vllm_config",
    "init_workspace": "vllm.v1.worker.workspace:init_workspace_manager",
    "reset_workspace": "vllm.v1.worker.workspace:reset_workspace_manager",
    "MoEActivation": f"{_MOE}.activation:MoEActivation",
    "FusedMoEConfig": f"{_MOE}.config:FusedMoEConfig",
    "FusedMoEParallelConfig": f"{_MOE}.config:FusedMoEParallelConfig",
    "FusedMoEQuantConfig": f"{_MOE}.config:FusedMoEQuantConfig",
    "RoutingMethodType": f"{_MOE}.config:RoutingMethodType",
    "unquantized_oracle": f"{_MOE}.oracle.unquantized",
    "fp8_quant_config": f"{_MOE}.config:fp8_w8a8_moe_quant_config",
}
"""Needed only to build a layer outside a server."""
_WRAPPED = {
    "vllm.v1.worker.gpu_worker:kernel_warmup": {"worker": 0},
    "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model": {},
    "vllm.v1.worker.gpu_worker:Worker.shutdown": {},
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs": {},
    f"{_MOE}.experts.triton_moe:TritonExperts.apply": {"hidden_states": 2, "w2": 4, "topk_ids": 6},
    f"{_MOE}.experts.triton_moe:try_get_optimal_moe_config": {"M": 4},
    f"{_MOE}.experts.triton_moe:get_moe_configs": {"down_moe": 5},
    f"{_MOE}.experts.triton_moe:invoke_fused_moe_triton_kernel": {"B": 1, "config": 11},
}
"""The functions that we wrap, with the positions of the arguments that we rely on."""


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the API server's process loads no kernels for us."""
    path = (_PATHS | _STANDALONE_PATHS).get(name)
    if path is None:
        raise AttributeError(name)
    globals()[name] = _resolve(path)
    return globals()[name]


def verify() -> None:
    """Raises UnsupportedError, naming the version or the first hook point that is not there."""
    version = __getattr__("version")
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) not in SUPPORTED_RELEASES:
        known = ", ".join(f"{major}.{minor}" for major, minor in SUPPORTED_RELEASES)
        raise UnsupportedError(f"vLLM {version} is unknown to this release, which supports {known}")
    for path in _PATHS.values():
        _resolve(path)
    for path, positions in _WRAPPED.items():
        parameters = list(inspect.signature(_resolve(path)).parameters)
        for name, position in positions.items():
            if parameters[position : position + 1] != [name]:
                raise UnsupportedError(f"{path} does not take {name} where it used to")


def _resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"this vLLM has no {path} ({error})") from error

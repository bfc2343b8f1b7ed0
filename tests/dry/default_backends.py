"""Prints, as JSON, the kernel that vLLM selects on this dry GPU for each model in the arguments.

It is told that the host has nvcc, as our table of defaults assumes. Nothing is built or run.
"""

import json
import sys
from unittest import mock

import torch
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils import deep_gemm, flashinfer

from moe_autotune_vllm.discovery import source_of


class Selected(Exception):
    """Ends the building of a model at its first MoE layer."""


def stop_once_selected(select):
    def hooked(*arguments):
        raise Selected(source_of(select(*arguments).experts_cls.__name__))

    return hooked


def kernel_of(folder):
    config = EngineArgs(model=folder, skip_tokenizer_init=True).create_engine_config()
    torch.set_default_dtype(config.model_config.dtype)
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            distributed.initialize_model_parallel()
        try:
            with torch.device("cuda"):
                initialize_model(config)
        except Selected as kernel:
            return str(kernel)


if __name__ == "__main__":
    flashinfer._flashinfer_nvcc_path = deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc"
    deep_gemm._nvcc_version = lambda path: (13, 0)
    RoutedExperts._get_quant_method = stop_once_selected(RoutedExperts._get_quant_method)
    # Attention and the dense layers would look for kernels of their own.
    with mock.patch("vllm.model_executor.models.qwen3_moe.Qwen3MoeAttention"):
        print(json.dumps({folder: kernel_of(folder) for folder in sys.argv[1:]}))

"""Generates the vLLM plugin's `default_backends.csv`, by asking vLLM on each dry GPU.

usage: python -m tests.dry python -m tests.dry.default_backends > FILE
vLLM is told that the host has nvcc, as the table assumes. Nothing is built or run.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from moe_autotune_vllm.alike import KERNELS
from tests import ROOT
from tests.engine.quantizations import QUANTIZATIONS

GPUS = "A100", "L40S", "H100", "B200"
QWEN = json.loads((ROOT / "benchmarks/models/qwen3-30b-a3b/config.json").read_text())
GPT_OSS = {
    **{"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_hidden_layers": 2},
    **{"num_local_experts": 32, "num_experts_per_tok": 4, "torch_dtype": "bfloat16"},
    **{"hidden_size": 2880, "intermediate_size": 2880},
    "quantization_config": QUANTIZATIONS["mxfp4"],
}


def quantized(config):
    return QWEN | {"quantization_config": config}


ROWS = {
    "16 bits": QWEN,
    "fp8_block": quantized(QUANTIZATIONS["fp8 blocks"]),
    "fp8_block with EP": quantized(QUANTIZATIONS["fp8 blocks"]),
    "fp8": quantized(QUANTIZATIONS["fp8 per tensor"]),
    "fp8 with static scales": quantized(QUANTIZATIONS["fp8 static"]),
    "fp8 of compressed-tensors": quantized(QUANTIZATIONS["fp8 per channel"]),
    "int4_wo": quantized(QUANTIZATIONS["compressed int4"]),
    "w4a16_mxfp4 of gpt_oss": GPT_OSS,
    "w4a8_mxfp4_mxfp8": quantized(QUANTIZATIONS["fp8 with fp4 experts"]),
    "nvfp4": quantized(QUANTIZATIONS["ModelOpt nvfp4"]),
}
NAMES = {kernel: flag for flag, kernels in KERNELS.items() for kernel in kernels}
NAMES |= {kernel: "triton, with OpenAI's kernels" for kernel in NAMES if "oaitriton" in kernel}


class Selected(Exception):
    """Ends the building of a model at its first MoE layer."""


def selected_here():
    """Returns the backend for each row on this process's dry GPU."""
    import torch
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils import deep_gemm, flashinfer

    from moe_autotune_vllm.discovery import source_of

    flashinfer._flashinfer_nvcc_path = deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc"
    deep_gemm._nvcc_version = lambda path: (13, 0)
    select = RoutedExperts._get_quant_method

    def backend_of(row, folder):
        def stop_once_selected(layer, *arguments):
            if row.endswith("with EP"):
                layout = layer.moe_config.moe_parallel_config
                layout.use_ep, layout.ep_size = True, 2
            raise Selected(source_of(select(layer, *arguments).experts_cls.__name__))

        RoutedExperts._get_quant_method = stop_once_selected
        Path(folder, "config.json").write_text(json.dumps(ROWS[row]))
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
                return NAMES.get(str(kernel), str(kernel))

    # Attention and the dense layers would look for kernels of their own.
    with (
        mock.patch("vllm.model_executor.models.qwen3_moe.Qwen3MoeAttention"),
        mock.patch("vllm.model_executor.models.gpt_oss.OAIAttention"),
        tempfile.TemporaryDirectory() as top,
    ):
        return [backend_of(row, tempfile.mkdtemp(dir=top)) for row in ROWS]


def selected_on(gpu):
    variables = {name: value for name, value in os.environ.items() if name != "VLLM_USE_DEEP_GEMM"}
    command = [sys.executable, "-m", "tests.dry.default_backends", "here"]
    output = subprocess.check_output(command, env=variables | {"DRY_GPU": gpu.lower()}, text=True)
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:] == ["here"]:
        print(json.dumps(selected_here()))
    else:
        rows = zip(ROWS, *map(selected_on, GPUS), strict=True)
        csv.writer(sys.stdout, lineterminator="\n").writerows([("weights", *GPUS), *rows])

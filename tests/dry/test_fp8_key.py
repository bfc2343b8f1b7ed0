"""vLLM runs other kernels around fp8 GEMMs where it can use DeepGEMM, which needs nvcc."""

import pytest
import torch

from moe_autotune.records import LayerShape

pytestmark = pytest.mark.only("vllm")
SHAPE = LayerShape(8, 2, 256, 256, "bfloat16", quantization="fp8_block", quant_block=128)


def test_a_host_without_nvcc_has_a_key_of_its_own(monkeypatch):
    from vllm.utils import deep_gemm

    from lone_layers.in_vllm import standalone_adapter
    from moe_autotune_vllm import symbols

    def environment():
        return standalone_adapter(SHAPE, torch.device("cuda"), 16).environment

    # The variables ask for DeepGEMM, and vLLM finds no nvcc to build it with.
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    monkeypatch.setattr(deep_gemm, "_deep_gemm_nvcc_path", lambda: None)
    for cached in (deep_gemm.is_deep_gemm_supported, deep_gemm.is_deep_gemm_e8m0_used):
        cached.cache_clear()
    without = environment()
    monkeypatch.setattr(symbols, "scales_are_powers_of_two", lambda: True)
    assert (without.switches, environment().switches) == (["no usable DeepGEMM"], [])

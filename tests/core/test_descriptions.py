"""What the engines' descriptions advise, and how they read a cached shape."""

import pytest

from moe_autotune.engine.description import known_engines
from moe_autotune.records import LayerShape


@pytest.mark.parametrize(
    ("engine", "weights", "backend", "flag", "changes_arithmetic"),
    [
        ("vllm", "", "FlashInferExperts", "--moe-backend triton", False),
        ("vllm", "fp8_block", "TritonOrDeepGemmExperts", "--moe-backend triton", True),
        ("vllm", "int4_wo", "HummingExperts", "--moe-backend marlin", False),
        ("vllm", "w4a16_mxfp4", "OAITritonExperts", "--moe-backend marlin", False),
        ("vllm", "w4a8_mxfp4_fp8", "HummingExperts", "--moe-backend marlin", True),
        ("vllm", "nvfp4", "TrtLlmExperts", None, False),
        ("sglang", "", "deep_gemm", "--moe-runner-backend triton", False),
        ("sglang", "fp8_block", "deep_gemm", "--moe-runner-backend triton", True),
        ("sglang", "w4a16_mxfp4", "flashinfer_mxfp4", None, False),
        ("sglang", "w4a8_mxfp4_mxfp8", "flashinfer_mxfp4", None, False),
        ("sglang", "nvfp4", "flashinfer_trtllm", None, False),
    ],
)
def test_the_advice_fits_the_weights(engine, weights, backend, flag, changes_arithmetic):
    shape = LayerShape(8, 2, 128, 128, "bfloat16", quantization=weights)
    advice = known_engines()[engine].advice(shape, backend)
    assert f"`{flag}`" in advice if flag else "`--" not in advice
    assert "tune -- COMMAND" in advice
    assert ("arithmetic" in advice) == changes_arithmetic


def test_no_flag_is_named_for_float32_which_no_backend_would_have_tuned():
    assert "`--" not in known_engines()["vllm"].advice(LayerShape(8, 2, 128, 128, "float32"), "")


@pytest.mark.parametrize(
    ("engine", "block", "tp", "limit"),
    [("sglang", 32, 8, 128), ("sglang", 64, 4, 128), ("sglang", 64, 1, 64), ("vllm", 32, 8, 32)],
)
def test_only_blocks_that_sglang_narrowed_allow_a_deeper_k_tile(engine, block, tp, limit):
    shape = LayerShape(
        128, 8, 2048, 768, "bfloat16", quantization="fp8_block", quant_block=block, tp_size=tp
    )
    assert known_engines()[engine].as_launched(shape).quant_block == limit

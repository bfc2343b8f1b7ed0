"""`plan` on a layout that splits the blocks in which weights share a scale."""

import json

import pytest

import moe_autotune
from moe_autotune.commands.plan.layout import check_layout
from moe_autotune.engine.description import known_engines
from moe_autotune.formats.model_config import read_model
from tests.core.test_model_configs import FLOAT8, FP8, QWEN

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq", "zero_point": True}


def compressed(weights, activations=None):
    group = {"weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}}


COMPRESSED_FP8 = compressed(FLOAT8 | {"block_structure": [128, 128]}, FLOAT8)
COMPRESSED_INT4 = compressed({"num_bits": 4, "type": "int", "group_size": 128})


@pytest.fixture
def model(tmp_path, cache):
    def model(quantization, width):
        config = QWEN | {"quantization_config": quantization, "moe_intermediate_size": width}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return model


@pytest.mark.parametrize(
    ("engine", "device", "quantization", "width", "tp", "advice"),
    [
        ("vllm", "L40S", FP8, 640, 8, "--ep 8 or --tp 4"),
        ("vllm", "", FP8, 640, 8, "--ep 8 or --tp 4"),
        ("vllm", "A100", FP8, 768, 4, "--ep 4 or --tp 2"),
        ("vllm", "H100", COMPRESSED_FP8, 768, 4, "--ep 4 or --tp 2"),
        ("vllm", "H100", COMPRESSED_INT4, 768, 8, "--ep 8 or --tp 2"),
        ("vllm", "H100", GPTQ, 640, 8, "--ep 8 or --tp 4"),
        ("vllm", "B200", {"quant_method": "mxfp8"}, 640, 8, "--ep 8 or --tp 4"),
        ("vllm", "H100", COMPRESSED_FP8, 704, 1, "a checkpoint with other blocks"),
        ("sglang", "H100", FP8, 640, 8, "--tp 4 --ep 2 or --tp 4"),
        ("sglang", "H100", COMPRESSED_FP8, 768, 4, "--tp 2 --ep 2 or --tp 2"),
        ("sglang", "H100", COMPRESSED_INT4, 640, 2, "--ep 2 or --tp 1"),
        ("sglang", "H100", GPTQ, 768, 4, "--tp 2 --ep 2 or --tp 2"),
        ("sglang", "A100", FP8 | {"quant_method": "blockwise_int8"}, 640, 2, "--ep 2 or --tp 1"),
    ],
)
def test_a_layout_that_the_engine_refuses_is_refused_with_ones_that_work(
    run, model, engine, device, quantization, width, tp, advice
):
    asked = "plan", model(quantization, width), "--engine", engine, "--device", device
    error = run(*asked, "--tp", tp).error
    assert f"{width // tp}, which is not divisible" in error and error.endswith(f"; use {advice}")
    for flags in advice.split(" or ") if "--" in advice else ():
        assert not run(*asked, *flags.split()).error


@pytest.mark.parametrize(
    ("engine", "device", "quantization", "width", "block", "backend"),
    [
        ("vllm", "B200", FP8, 640, 32, "triton"),
        ("vllm", "B200", FP8, 1024, 128, "flashinfer_trtllm"),
        ("vllm", "A100", GPTQ, 768, 64, "triton"),
        ("vllm", "H100", AWQ, 640, 32, "humming"),
        ("vllm", "L40S", {"quant_algo": "NVFP4"}, 160, 16, "marlin"),
        ("sglang", "H100", FP8, 768, 64, "triton"),
        ("sglang", "B200", FP8, 640, 128, "flashinfer_trtllm"),
        ("sglang", "H100", AWQ, 768, 64, "triton"),
        ("sglang", "H100", AWQ | {"group_size": 32}, 640, 32, "triton"),
        ("sglang", "H100", GPTQ | {"desc_act": True}, 768, 128, "marlin"),
    ],
)
def test_blocks_that_the_engine_narrows_or_pads_decide_the_backend(
    model, engine, device, quantization, width, block, backend
):
    made = moe_autotune.plan(model(quantization, width), tp=4, engine=engine, device=device)
    assert (made.shape.quant_block, made.outlook.backend) == (block, backend)


@pytest.mark.parametrize(
    ("tp", "backend", "block"),
    [(8, "triton", 128), (4, "triton", 32), (4, "auto", 32), (4, "flashinfer_trtllm", 128)],
)
def test_vllm_pads_fp8_blocks_for_a_backend_that_is_named(model, tp, backend, block):
    found = read_model(str(model(FP8, 640)))
    held = check_layout(known_engines()["vllm"], found.sharded(tp, 1), found, "H100", backend)
    assert held.quant_block == block

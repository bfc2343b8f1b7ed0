"""Which of its own config files an engine would load, on a made-up installation."""

import importlib.metadata
import json
from types import SimpleNamespace

import pytest

import moe_autotune
from moe_autotune.engine.description import EngineDescription, known_engines
from moe_autotune.errors import InputError
from tests.core.test_model_configs import FLOAT8, FP8, QWEN
from tests.core.test_split_blocks import AWQ, compressed
from tests.samples import config

LAYER, H200 = "E=128,N=768,device_name=", "device_name=NVIDIA_H200"
CHANNELS = compressed(FLOAT8 | {"strategy": "channel"}, FLOAT8)
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
GLM = {"model_type": "glm4_moe", "n_shared_experts": 1}
DEEPSEEK = {"model_type": "deepseek_v3", "n_shared_experts": 1, "num_experts": 256}


@pytest.fixture
def outlook(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(EngineDescription, "installed_at", lambda self: tmp_path)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.0.1")
    triton = SimpleNamespace(version="3.4.0")
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [triton])

    def outlook(engine, device, files, settings=None, **layout):
        for file in files:
            version, _, name = file.rpartition("/")
            folder = known_engines()[engine].files.bundled.replace("*", version or "3_1_0")
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / f"{name}.json").write_text(json.dumps({"1": config().to_dict()}))
        (tmp_path / "config.json").write_text(json.dumps(QWEN | (settings or {})))
        return moe_autotune.plan(tmp_path, engine=engine, device=device, **layout).outlook

    return outlook


@pytest.mark.parametrize(
    ("engine", "asked", "loaded"),
    [
        ("vllm", "H20", "NVIDIA_H20"),
        ("vllm", "nvidia h20-3e", "NVIDIA_H20-3e"),
        ("vllm", "H200 NVL", "NVIDIA_H200"),
        ("sglang", "H200 NVL", None),
        ("vllm", "H2", None),
        ("vllm", "GH200", None),
        ("sglang", "NVIDIA B300", "NVIDIA_B300_SXM6_AC"),
        ("sglang", "rtx4090", "NVIDIA_GeForce_RTX_4090"),
        ("vllm", "A100 40GB", "NVIDIA_A100-SXM4-40GB"),
        ("vllm", "A100", None),
        ("vllm", "mi300x", "AMD_Instinct_MI300X"),
        ("vllm", "AMD Instinct MI300X VF", "AMD_Instinct_MI300X"),
        ("sglang", "AMD Instinct MI300X VF", None),
        ("vllm", "AMD Radeon AI PRO R9700", "AMD_Radeon_R9700"),
    ],
)
def test_a_gpu_has_its_file_under_a_short_or_another_name(outlook, engine, asked, loaded):
    models = "H20", "H20-3e", "H200", "B300_SXM6_AC", "GeForce_RTX_4090", "A100-SXM4-40GB"
    devices = [*(f"NVIDIA_{each}" for each in models), "AMD_Instinct_MI300X", "AMD_Radeon_R9700"]
    found = outlook(engine, asked, [LAYER + device for device in devices])
    assert [path.stem for path in found.bundled] == ([LAYER + loaded] if loaded else [])


def test_a_name_for_two_gpus_is_refused_only_where_the_answer_depends_on_it(outlook):
    files = [f"{LAYER}NVIDIA_RTX_PRO_6000_Blackwell_{each}" for each in ("Server", "Workstation")]
    assert outlook("vllm", "RTX PRO 6000", files, tp=2).bundled == []
    with pytest.raises(InputError, match="may be NVIDIA RTX PRO 6000 Blackwell Server or NVIDIA"):
        outlook("vllm", "RTX PRO 6000", files)


@pytest.mark.parametrize(
    ("engine", "quantization", "tp", "width", "rest"),
    [
        ("sglang", CHANNELS, 1, 768, ",dtype=fp8_w8a8,per_channel_quant=True"),
        (
            "sglang",
            {"quant_method": "w8a8_int8"},
            1,
            768,
            ",dtype=int8_w8a8,per_channel_quant=True",
        ),
        ("sglang", {"quant_method": "fp8"}, 1, 768, ",dtype=fp8_w8a8"),
        ("sglang", FP8, 1, 768, ",dtype=fp8_w8a8,block_shape=[128, 128]"),
        ("sglang", FP8, 4, 192, ",dtype=fp8_w8a8,block_shape=[64, 128]"),
        ("sglang", AWQ, 4, 96, ",dtype=int4_w4a16"),
        ("sglang", None, 1, 768, ""),
        ("vllm", CHANNELS, 1, 768, ",dtype=fp8_w8a8"),
        ("vllm", FP8, 1, 768, ",dtype=fp8_w8a8,block_shape=[128,128]"),
        ("vllm", FP8, 4, 192, ",dtype=fp8_w8a8,block_shape=[64,64]"),
        ("vllm", compressed(INT8, INT8), 1, 768, ""),
        ("vllm", AWQ, 4, 192, ",dtype=int4_w4a16"),
    ],
)
def test_only_the_name_that_the_engine_asks_for_counts(
    outlook, engine, quantization, tp, width, rest
):
    blocks = "128,128", "128, 128", "64,64", "64, 128"
    ends = ["", ",per_channel_quant=True", *(f",block_shape=[{each}]" for each in blocks)]
    rests = [f",dtype={dtype}_w8a8{end}" for dtype in ("fp8", "int8") for end in ends]
    rests += ["", "_down", ",dtype=bf16", ",dtype=int4_w4a16", ",dtype=int4_w4a16,backend=flydsl"]
    files = [f"E={e},N={n},{H200}{r}" for e in (128, 129) for n in (96, 192, 768) for r in rests]
    found = outlook(engine, "H200", files, {"quantization_config": quantization}, tp=tp)
    assert [path.stem for path in found.bundled] == [f"E=128,N={width},{H200}{rest}"]


@pytest.mark.parametrize(
    ("settings", "ep", "present", "loaded"),
    [
        ({}, 1, [129], []),
        (GLM, 1, [128, 129], [129]),
        (GLM, 2, [64, 65], [64]),
        (DEEPSEEK, 1, [256], []),
        (DEEPSEEK, 1, [256, 257], [257]),
        (DEEPSEEK | {"num_experts": 384}, 1, [384, 385], [384]),
    ],
)
def test_sglang_counts_a_shared_expert_only_where_it_fuses_one(
    outlook, settings, ep, present, loaded
):
    found = outlook("sglang", "H200", [f"E={e},N=768,{H200}" for e in present], settings, ep=ep)
    assert [path.stem for path in found.bundled] == [f"E={e},N=768,{H200}" for e in loaded]


@pytest.mark.parametrize(
    ("versions", "loaded"), [("3_2_0 3_4_0 3_10_0", "3_4_0"), ("3_2_0 3_9_0 3_10_0", "3_10_0")]
)
def test_sglang_takes_the_installed_tritons_file_or_else_the_newest(outlook, versions, loaded):
    found = outlook("sglang", "H200", [f"{each}/{LAYER}NVIDIA_H200" for each in versions.split()])
    assert [path.parent.name for path in found.bundled] == [f"triton_{loaded}"]

"""What the GPU benchmark does about the libraries that a host has or lacks, in vLLM."""

import dataclasses
import os
import sys
from unittest import mock

import pytest
import torch

import gpu_layers
import gpu_references
from moe_autotune.deadline import Deadline
from moe_autotune.records import Candidate, LayerShape
from tests.dry import device
from tests.samples import config

pytestmark = pytest.mark.only("vllm")
BF16 = LayerShape(8, 2, 4096, 256, "bfloat16")
FP8 = dataclasses.replace(BF16, quantization="fp8_block", quant_block=128)
TOKENS = 64
CUTE_DSL = "vllm.model_executor.layers.fused_moe.experts.flashinfer_cutedsl_sm90_moe"


@pytest.fixture(autouse=True)
def _entered():
    with mock.patch.dict(os.environ):
        gpu_layers.enter("vllm")
        yield


def references(folder):
    group = gpu_layers.build("vllm", BF16, TOKENS)
    stock = group.stock(TOKENS)
    pick = {"family": stock.family, "up": stock.up.to_dict(), "down": stock.down.to_dict()}
    report = {"rows": [{"tokens": TOKENS, **pick}]}
    list(gpu_references.add_references(group, report, folder / "cache", Deadline.after(900)))
    assert gpu_references.is_complete(report)
    return report["default_backend"], report["rows"][0]


@pytest.mark.parametrize("missing", ["FlashInfer", "vLLM's module for it"])
def test_triton_is_not_called_the_default_for_want_of_flashinfer(missing, tmp_path, monkeypatch):
    if missing == "FlashInfer":
        monkeypatch.setattr(f"{CUTE_DSL}.has_flashinfer_cutedsl_moe_bf16", lambda: False)
    else:
        monkeypatch.setitem(sys.modules, CUTE_DSL, None)
    name, row = references(tmp_path)
    assert name.startswith("flashinfer_cutedsl, which is not compared")
    assert "default_backend_ms" not in row and row["roofline_ms"] > 0


@pytest.mark.full
def test_flashinfer_is_timed_on_the_tactic_that_its_tuner_chooses(tmp_path, monkeypatch):
    """Its kernels cannot be loaded here. In their stand-in, only an unusual tactic is fast."""
    from flashinfer.autotuner import AutoTuner
    from flashinfer.fused_moe.cute_dsl.sm90_tuner import CuteDslFusedMoESm90Runner as Runner

    valid_tactics, offered = Runner.get_valid_tactics, []

    def first_tactics(*arguments):
        offered[:] = valid_tactics(*arguments)[:3]
        return offered

    def launch(runner, inputs, tactic=-1, **options):
        is_fast = tactic in offered[-1:]
        with device.launches_take(0.1 if is_fast else 10, {"is_fast": is_fast}):
            return inputs[-1].add_(1)

    def tune_unnoted(*arguments):
        tune_bucket(*arguments)
        torch.cuda.synchronize()
        device.take_runs()

    tune_bucket = gpu_references.flashinfer.tune_bucket
    monkeypatch.setattr(gpu_references.flashinfer, "tune_bucket", tune_unnoted)
    monkeypatch.setattr(Runner, "get_valid_tactics", first_tactics)
    monkeypatch.setattr(Runner, "forward", launch)
    monkeypatch.setattr(AutoTuner, "_instance", None)
    name, row = references(tmp_path)
    assert name == "FlashInfer CuTeDSL"
    assert {run.label["is_fast"] for run in device.take_runs() if run.replayed} == {True}
    assert min(row["default_backend_ms"], row["ours_beside_default_backend_ms"]) > 0


@pytest.mark.parametrize("is_on", [True, False])
def test_fp8_takes_productions_kernels_without_deep_gemm_unless_told_not_to(is_on, monkeypatch):
    from moe_autotune_vllm import symbols

    # The benchmark replaces this function wherever it is held, and later tests need it back.
    monkeypatch.setattr(symbols, "scales_are_powers_of_two", symbols.scales_are_powers_of_two)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and (stock := vars(module).get("is_deep_gemm_e8m0_used")):
            monkeypatch.setattr(module, "is_deep_gemm_e8m0_used", stock)
    monkeypatch.setattr("vllm.utils.deep_gemm.is_deep_gemm_supported", lambda: False)
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = str(int(is_on))
    powers_of_two, launches = set(), []
    monkeypatch.setattr(
        torch.ops._C, "per_token_group_fp8_quant", lambda *given: powers_of_two.add(given[7])
    )
    monkeypatch.setattr(symbols.kernel, "run", lambda *given, **named: launches.append(named))
    group = gpu_layers.build("vllm", FP8, TOKENS)
    down = config(m=64, n=128, USE_TMA=True)
    gpu_layers.error_against_float32(group, Candidate("triton", config(m=64), down), TOKENS)
    assert powers_of_two == {is_on} and launches[-1]["USE_TMA_A"] == is_on
    assert (down in group.family.neighbours(config(m=64, n=128))) == is_on
    assert bool(group.environment.switches) != is_on

"""The table from which `plan` names vLLM's default backend, against what vLLM selects."""

import json
import os
import subprocess
import sys

import pytest

import moe_autotune
from moe_autotune_vllm.swaps import KERNELS
from tests import ROOT
from tests.engine.quantizations import QUANTIZATIONS

pytestmark = [pytest.mark.full, pytest.mark.only("vllm")]
MODEL = json.loads((ROOT / "benchmarks/models/qwen3-30b-a3b/config.json").read_text())
WEIGHTS = (
    *("16 bits", "fp8 blocks", "fp8 per tensor", "fp8 static", "fp8 per channel"),
    *("compressed int4", "ModelOpt nvfp4"),
)


@pytest.mark.parametrize("gpu", ["a100", "l40s", "h100", "b200"])
def test_plan_names_the_backend_that_vllm_selects(tmp_path, gpu):
    folders = [tmp_path / name.replace(" ", "_") for name in WEIGHTS]
    for name, folder in zip(WEIGHTS, folders, strict=True):
        folder.mkdir()
        changes = {"quantization_config": QUANTIZATIONS[name]} if name != "16 bits" else {}
        (folder / "config.json").write_text(json.dumps(MODEL | changes))
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.dry.default_backends", *folders],
        env={k: v for k, v in os.environ.items() if k != "VLLM_USE_DEEP_GEMM"} | {"DRY_GPU": gpu},
        text=True,
    )
    selected = json.loads(output.splitlines()[-1])
    differing = {}
    for folder in folders:
        ours = moe_autotune.plan(folder, device=gpu, cache=tmp_path / "none").outlook.backend
        if (theirs := selected[str(folder)]) not in KERNELS[ours]:
            differing[folder.name] = f"plan names {ours}, and vLLM selects {theirs}"
    assert not differing

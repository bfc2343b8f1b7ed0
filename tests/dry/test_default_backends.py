"""The table from which `plan` names vLLM's default backend, against what vLLM selects."""

import json

import pytest

import moe_autotune
from tests.dry.default_backends import GPUS, ROWS, selected_on

pytestmark = pytest.mark.only("vllm")


@pytest.mark.parametrize(
    "gpu", [gpu if gpu == "H100" else pytest.param(gpu, marks=pytest.mark.full) for gpu in GPUS]
)
def test_plan_names_the_backend_that_vllm_selects(tmp_path, gpu):
    def planned(row):
        (tmp_path / "config.json").write_text(json.dumps(ROWS[row]))
        ep = 2 if row.endswith("with EP") else 1
        return moe_autotune.plan(tmp_path, ep=ep, device=gpu, cache=tmp_path / "no").outlook.backend

    selected = dict(zip(ROWS, selected_on(gpu), strict=True))
    assert {row: planned(row) for row in ROWS} == selected, "generate default_backends.csv again"

"""`latency` against the real AIConfigurator, on one of its own tables."""

import json
import subprocess

import pytest

import moe_autotune
from tests.tools.installed import AICONFIGURATOR, MODEL_CONFIGS

COUNTS = [1, 3, 40, 48, 600, 5000, 20000]
THEIR_ANSWERS = f"""
from aiconfigurator_core.sdk import common, operations, perf_database
database = perf_database.get_database("h200_sxm", "vllm", "0.24.0")
dtype = common.MoEQuantMode.bfloat16
layer = operations.MoE("moe", 1, 4096, 14336, 2, 8, 2, 1, dtype, "power_law_1.2", 1)
print([float(layer._engine_query(database, x=tokens)) for tokens in {COUNTS}])
"""


def test_times_between_and_above_the_rows_are_aiconfigurators():
    printed = subprocess.check_output([AICONFIGURATOR / "bin/python", "-c", THEIR_ANSWERS])
    ours = moe_autotune.latency(
        MODEL_CONFIGS / "mistralai--Mixtral-8x7B-v0.1_config.json",
        [MODEL_CONFIGS.parent / "systems/data/h200_sxm/moe/vllm/0.24.0"],
        tokens=COUNTS,
        tp=2,
        distribution="power_law_1.2",
        extrapolate=True,
    )
    assert [each.latency_ms for each in ours] == pytest.approx(json.loads(printed.splitlines()[-1]))
    assert {each.method for each in ours} == {"measured", "interpolated", "extrapolated"}

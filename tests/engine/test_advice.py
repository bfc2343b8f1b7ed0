"""What `plan` and `doctor` say of the installed engine."""

import importlib
import json
from dataclasses import replace

import pytest
import triton

import moe_autotune
from moe_autotune.records import Table
from moe_autotune.store.cache import Cache
from tests import ROOT
from tests.engine.engine import NAME
from tests.engine.test_workbench import command
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, decision


def findings(tmp_path, *arguments, **variables):
    code, out, _ = command(tmp_path, "doctor", *arguments, "--json", variables=variables)
    return code, {finding["topic"]: finding for finding in json.loads(out)["findings"]}


def test_plan_knows_the_installed_release_and_its_files_for_one_gpu(tmp_path):
    def outlook(device):
        model = ROOT / "benchmarks/models/mixtral-8x7b"
        return moe_autotune.plan(model, tp=2, device=device, cache=tmp_path / "none").outlook

    found = outlook("H200")
    assert found.engine_version == found.table_version and found.backend
    assert {path.name for path in found.bundled} == {"E=8,N=7168,device_name=NVIDIA_H200.json"}
    assert outlook("NVIDIA H2").bundled == []


def test_doctor_fails_mode_use_without_a_winner_for_what_is_installed(mixtral, tmp_path):
    version = importlib.import_module(f"moe_autotune_{NAME}.symbols").version
    here = replace(
        ENVIRONMENT, engine=NAME, engine_version=version, triton_version=triton.__version__
    )

    def winners(environment, *model):
        records = [decision(environment=environment)]
        (tmp_path / "cache.msgpack").write_bytes(Cache(records).to_bytes())
        code, found = findings(tmp_path, *model, MOE_AUTOTUNE_MODE="use")
        assert bool(code) == (found["winners"]["status"] == "fail")
        return found["winners"]["text"]

    assert winners(here).startswith(f"the cache has 1 for {NAME} {version}")
    assert f"only for {NAME} 0.1 with" in winners(replace(here, engine_version="0.1"))
    assert "with Triton 2.0 on" in winners(replace(here, triton_version="2.0"))
    assert "are for other layers" in winners(here, mixtral)


def test_doctor_fails_a_pin_that_the_cache_cannot_serve(tmp_path):
    table = Table(replace(ENVIRONMENT, engine_version="0.1"), MIXTRAL, "0123456789ab", "", NOW)
    (tmp_path / "cache.msgpack").write_bytes(Cache([table]).to_bytes())
    assert "has no table 0123456789ab for" in findings(tmp_path, MOE_AUTOTUNE_PIN=table.digest)[0]


@pytest.mark.only("vllm")
def test_doctor_warns_of_a_budget_that_outlasts_the_start(tmp_path):
    code, found = findings(tmp_path, MOE_AUTOTUNE_BUDGET="900")
    assert code == 0 and "900 s, is not below the 600 s" in found["budget"]["text"]
    longer = {"MOE_AUTOTUNE_BUDGET": "900", "VLLM_ENGINE_READY_TIMEOUT_S": "3600"}
    assert "budget" not in findings(tmp_path, **longer)[1]

"""The engines' config files, out and in. `tests/engine` has the engines load them."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily, as_launched
from moe_autotune.formats.documents import read_document
from moe_autotune.policy.leads import imports_for
from moe_autotune.records import Ban, Candidate, StockRange
from moe_autotune.search.seeds import imported_seeds
from moe_autotune.store.file import read_cache
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, STOCK, WINNER, candidate, config, decision

NAME = "E=8,N=14336,device_name=NVIDIA_H100_80GB_HBM3.json"
LARGE, SPLIT = candidate(m=64), Candidate("triton", config(n=256), config(n=32))


def stock(name=NAME, environment=ENVIRONMENT):
    ranges = (1, 40, STOCK), (41, 512, LARGE)
    return [StockRange(environment, MIXTRAL, name, *each, NOW) for each in ranges]


def chosen(path):
    file = read_document(path)
    return {tokens: as_launched(file.at(tokens)) for tokens in range(1, 600)}


def test_every_count_gets_what_the_plugin_would_serve(run, tmp_path):
    banned = decision(4, winner=candidate(k=32))
    records = [*stock(), decision(32), banned]
    records.append(Ban(ENVIRONMENT, MIXTRAL, banned.winner, NOW))
    run("export", "--format", "vllm", "-o", tmp_path / "out", records=records)
    assert chosen(tmp_path / "out" / NAME) == {
        t: (STOCK if t < 23 else WINNER if t <= 40 else LARGE).up for t in range(1, 600)
    }


def test_vllm_gets_a_single_config_that_beat_stock_or_else_stock(run, tmp_path):
    records = [*stock(), decision(4, winner=SPLIT), decision(16, winner=SPLIT, unsplit=WINNER)]
    out = run("export", "--format", "vllm", "-o", tmp_path / "out", records=records).out
    configs = chosen(tmp_path / "out" / NAME)
    assert (configs[4], configs[16]) == (STOCK.up, WINNER.up) and "near [4, 16] tokens" in out


def test_the_pool_is_the_servers_and_a_filter_that_cannot_hold_is_refused(
    run, tmp_path, monkeypatch
):
    export, ours = ("export", "--format", "vllm", "-o", tmp_path), candidate(k=32)
    monkeypatch.setenv("MOE_AUTOTUNE_WORKLOAD", "decode")
    run(*export, records=[*stock(), decision(16), decision(16, winner=ours, workload="decode")])
    assert chosen(tmp_path / NAME)[16] == ours.up
    assert "no workload 'deocde'; use decode, default" in run(*export, "--workload", "deocde").error
    assert "--stock chooses latency rows" in run(*export, "--stock").error


def test_an_operators_own_file_outlives_any_number_of_exports(run, tmp_path):
    (tmp_path / NAME).write_text("mine")
    for tokens in (4, 16):
        run("export", "--format", "vllm", "-o", tmp_path, records=[*stock(), decision(tokens)])
        assert chosen(tmp_path / NAME)[tokens] == WINNER.up
    assert (tmp_path / NAME).with_suffix(".orig").read_text() == "mine"


def test_sglangs_twins_come_back_as_one_candidate(run, cache, tmp_path):
    sglang = dataclasses.replace(ENVIRONMENT, engine="sglang")
    records = [*stock(environment=sglang), decision(environment=sglang, winner=SPLIT)]
    run("export", "--format", "sglang", "-o", tmp_path / "out", records=records)
    assert chosen(tmp_path / "out/configs/triton_3_8_0" / NAME)[16] == SPLIT.up
    assert not run("import", tmp_path / "out", records=[]).error
    imports = imports_for(read_cache(cache), ENVIRONMENT, MIXTRAL)
    assert imported_seeds(imports, TritonFamily(MIXTRAL, H100), 16) == [SPLIT]
    other = dataclasses.replace(MIXTRAL, tp_size=2)
    assert not imports_for(read_cache(cache), ENVIRONMENT, other)


def test_the_advice_for_sglang_hides_none_of_its_own_files_and_keeps_the_winners(run, tmp_path):
    package, out = tmp_path / "site packages/sglang", tmp_path / "an 'odd' $folder"
    own = package / "srt/layers/moe/moe_runner/triton_utils/configs"
    shipped = f"triton_3_8_0/{NAME}", "triton_3_8_0/other.json", "triton_3_1_0/older.json"
    for path in (package / "__init__.py", *(own / name for name in shipped)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("its own")
    sglang = dataclasses.replace(ENVIRONMENT, engine="sglang")
    records = [*stock(environment=sglang), decision(environment=sglang)]
    said = run("export", "--format", "sglang", "-o", out, records=records).out
    *_, command, last = said.splitlines()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {"PATH": path, "PYTHONPATH": str(package.parent)}
    # Some releases of `cp` exit with 1 when they leave a file as it is.
    subprocess.run(["sh", "-c", command], env=variables, check=False)
    assert last.startswith("serve with SGLANG_MOE_CONFIG_DIR=")
    assert [(out / "configs" / name).read_text() for name in shipped[1:]] == ["its own"] * 2
    assert chosen(out / "configs" / shipped[0])[16] == WINNER.up


@pytest.mark.parametrize("name", [f"../{NAME}", NAME.replace("NVIDIA", "/../.."), "passwd"])
def test_a_name_in_the_cache_stays_a_file_name(run, tmp_path, name):
    ended = run("export", "--format", "vllm", "-o", tmp_path / "out", records=stock(name))
    assert "no plain file name" in ended.error and not (tmp_path / "out").exists()


@pytest.mark.parametrize("size", ["128", 128.0, " 128 "])
def test_a_number_saved_as_text_is_a_number(tmp_path, size):
    (tmp_path / NAME).write_text(json.dumps({"1": {**WINNER.up, "BLOCK_SIZE_N": size}}))
    assert read_document(tmp_path / NAME).configs == {1: WINNER.up.to_dict()}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (NAME, '{\n "1": {"num_warps": "n/a"}}', "line 2, column 2: 'n/a' is not a whole number"),
        (NAME, '{"1": {}, "1": {"a": 1}}', "gives '1' twice"),
        (NAME, '{"1": {},}', "line 1, column 10: not valid JSON"),
        (NAME, '{"1": {"tile_m": 32}}', "not a config of the Triton kernel"),
        ("tuned.json", json.dumps({"1": WINNER.up.to_dict()}), "only its name tells its layer"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(run, cache, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    assert cause in run("import", tmp_path / name).error
    assert not cache.exists()


def test_vllm_gets_a_down_file_for_fp8_blocks_that_holds_a_winner_on_its_tma_path(run, tmp_path):
    name = "E=8,N=14336,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128]"
    winner = Candidate("triton", WINNER.up, config(n=256, USE_TMA=True))
    shape = dataclasses.replace(MIXTRAL, quantization="fp8_block", quant_block=128)
    made = [*stock(f"{name}.json"), decision(winner=winner)]
    records = [dataclasses.replace(record, shape=shape) for record in made]
    assert not run("export", "--format", "vllm", "-o", tmp_path, records=records).error
    up, down = (read_document(tmp_path / f"{name}{end}") for end in (".json", "_down.json"))
    assert (up.at(16)["BLOCK_SIZE_N"], down.at(16)) == (128, dict(winner.down))
    assert down.at(1) == {"USE_TMA": False}

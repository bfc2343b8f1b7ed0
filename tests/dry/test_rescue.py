"""A config of the engine's own that overflows shared memory, by the real compiler's count."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources

import moe_autotune
import start as benchmark
from moe_autotune.engine.description import known_engines
from moe_autotune.families import triton_knobs
from moe_autotune.measure.inputs import Inputs
from moe_autotune.records import Candidate, LayerShape
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from tests import ENGINE_NAME
from tests.dry.stand_ins import pass_the_output_check
from tests.dry.starts import MODEL, start
from tests.samples import candidate

FILES = known_engines()[ENGINE_NAME].files
SHAPE, TOKENS = LayerShape(8, 2, 1024, 512, "bfloat16"), 16
SMALL, TOO_LARGE = candidate(k=64, stages=3), candidate(n=256, k=256, warps=8, stages=4)
TIGHT = candidate(n=256, k=128, warps=8, stages=4)
"""It would overflow an H100 if each stage held its tiles, and one stage does not."""


def write_configs(folder, name, rows):
    for path, data in FILES.write(name, triton.__version__, rows).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return {FILES.variable: str(folder)}


def exported(cache, folder):
    moe_autotune.export(folder, format="vllm", cache=cache)
    (file,) = folder.glob("*.json")
    rows = {int(t): knobs for t, knobs in json.loads(file.read_text()).items() if t.isdigit()}
    configs = {tokens: triton_knobs.as_launched(knobs) for tokens, knobs in rows.items()}
    return {tokens: Candidate("triton", each, each) for tokens, each in configs.items()}


@pytest.fixture
def layer(tmp_path, monkeypatch, caplog):
    """A function that builds a layer whose stock is given by token count."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

    from lone_layers.in_vllm import standalone_adapter

    def build(rows):
        name = standalone_adapter(SHAPE, torch.device("cuda"), TOKENS).config_file()
        write_configs(tmp_path / "configs", name, rows)
        monkeypatch.setenv(FILES.variable, str(tmp_path / "configs"))
        get_moe_configs.cache_clear()
        return standalone_adapter(SHAPE, torch.device("cuda"), TOKENS)

    pass_the_output_check()
    caplog.set_level(logging.INFO, "moe_autotune")
    yield build
    get_moe_configs.cache_clear()


def make_start(group, cache, mode):
    server = Server(token_counts=[TOKENS], inference_mode=True)
    return warm_up(lambda: [group], server, Settings(cache, 600, mode=mode), Ranks())[0]


def serve(group):
    blank = Inputs(group).blank(TOKENS)
    with torch.inference_mode():
        group.layers[0].run(*blank)


@pytest.mark.only("vllm")
def test_a_substitute_is_served_and_exported_even_without_a_race(layer, tmp_path, caplog):
    """The last config is for batches that are larger than this server's."""
    beyond = candidate(m=32, n=256, k=256, warps=8, stages=4)
    group = layer({1: TIGHT, TOKENS: TOO_LARGE, 4096: beyond})
    with pytest.raises(OutOfResources):
        serve(group)
    make_start(group, tmp_path / "cache", Mode.USE)
    serve(group)
    assert "16x256x256 g1 w8 s4 would crash" in caplog.text and "from 9 tokens" in caplog.text
    assert caplog.text.count("takes its place as stock") == 2
    group.install({})  # as after any failure of a start
    serve(group)
    rows = exported(tmp_path / "cache", tmp_path / "cure")
    assert rows[1] == TIGHT and rows[9] == group.stock(TOKENS)
    assert not {TOO_LARGE, beyond} & {*rows.values()}


@pytest.mark.only("vllm")
def test_mode_observe_only_warns(layer, tmp_path, caplog):
    group = layer({1: TOO_LARGE})
    make_start(group, tmp_path / "cache", Mode.OBSERVE)
    assert "mode observe leaves it in place" in caplog.text
    assert group.stock(TOKENS) == TOO_LARGE and not group.layers[0].slot.winners


def on_an_l40s(folder, rows):
    """Returns the variables under which `MODEL` has this stock on a dry L40S."""
    name = "E=128,N=768,device_name=Dry_L40S.json"
    return {"DRY_GPU": "l40s", **write_configs(folder / "configs", name, rows)}


def configs_served(started):
    return {triton_knobs.as_launched(run["config"]) for run in started.gemms_served()}


@pytest.mark.full
@pytest.mark.only("vllm")
def test_a_server_that_dies_before_the_hook_serves_on_the_exported_cure(tmp_path):
    variables, cache = on_an_l40s(tmp_path, {1: SMALL, 64: TIGHT}), tmp_path / "tuned.msgpack"
    with pytest.raises(AssertionError):
        start(tmp_path, variables)
    assert "out of resource: shared memory" in next(tmp_path.glob("start-*.log")).read_text()

    sizes = ["--tokens", "64", "--max-tokens", "64", "--budget", "300"]
    tuned = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.dry",
            "moe-autotune",
            "tune",
            MODEL,
            "--cache",
            cache,
            *sizes,
        ],
        env=os.environ | benchmark.compile_caches_in(tmp_path) | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert tuned.returncode == 0 and "takes its place as stock" in tuned.stderr, tuned.stderr
    assert "1 of 1 planned token counts are decided" in tuned.stderr
    rows = exported(cache, tmp_path / "cure")
    assert TIGHT not in rows.values()

    cure = {FILES.variable: str(tmp_path / "cure"), "MOE_AUTOTUNE": "0"}
    served = configs_served(start(tmp_path, variables | cure))
    assert {SMALL.up} < served <= {row.up for row in rows.values()}


@pytest.mark.full
def test_a_server_that_reaches_the_hook_is_rescued_as_it_starts(tmp_path):
    """vLLM sizes its KV cache on the largest batch, whose config fits here."""
    variables = on_an_l40s(tmp_path, {1: TIGHT, 256: SMALL}) | {"MOE_AUTOTUNE_MODE": "use"}
    # On an L40S, SGLang would build FlashInfer's attention, which the installed nvcc cannot.
    options = {"attention_backend": "triton"} if ENGINE_NAME == "sglang" else {}
    started = start(tmp_path, variables, **options)
    assert "takes its place as stock" in started.log
    assert configs_served(started) == {SMALL.up, candidate(n=256, k=64, warps=8, stages=2).up}
    assert started.summary["compiled_while_serving"] == 0

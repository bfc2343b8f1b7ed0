"""An exported root, in the real AIConfigurator."""

import dataclasses
import re
import shlex
import shutil
import subprocess

import pytest

from moe_autotune.formats.documents import read_document
from moe_autotune.measure.routing import POWER_LAWS
from moe_autotune.policy.buckets import TOKEN_GRID
from moe_autotune.records import INTERPRETER_DEVICE, LayerShape, ModelName
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, measurement
from tests.tools.installed import AICONFIGURATOR, MODEL_CONFIGS

EXPORT = "export", "--format", "aiconfigurator", "--aiconfigurator", AICONFIGURATOR
DEEPSEEK = LayerShape(256, 8, 7168, 2048, "bfloat16", quantization="fp8_block", tp_size=8)
MODELS = {
    "mixtral": ("mistralai--Mixtral-8x7B-v0.1", dataclasses.replace(MIXTRAL, tp_size=2), 32),
    "deepseek": ("deepseek-ai--DeepSeek-V3", DEEPSEEK, 61),
}
"""The config, the layer, and the number of layers for which AIConfigurator counts it."""


def on(**changes):
    return dataclasses.replace(ENVIRONMENT, **changes)


@pytest.mark.parametrize(
    ("model", "environment"),
    [
        ("mixtral", ENVIRONMENT),
        ("deepseek", on(device="NVIDIA H200", engine_version="0.24.0")),  # NVIDIA has this version
        ("deepseek", on(device="NVIDIA H200", engine="sglang", engine_version="1.0.1")),
    ],
)
def test_the_estimate_doubles_with_our_latencies(run, tmp_path, model, environment):
    config, shape, layers = MODELS[model]
    (tmp_path / "a model").mkdir()
    shutil.copy(MODEL_CONFIGS / f"{config}_config.json", tmp_path / "a model/config.json")
    for factor in (1, 2):  # the second export replaces the first
        records = [
            measurement(t, environment=environment, shape=shape, distribution=law, latency_ms=ms)
            for t in TOKEN_GRID
            for law, ms in dict.fromkeys(POWER_LAWS, factor * (0.3 + t / 1000)).items()
        ]
        records.append(ModelName(shape, str(tmp_path / "a model"), NOW))
        out = run(*EXPORT, "-o", tmp_path / "root", records=records).out
        assert "missing" not in out
        program, *arguments = shlex.split(out.splitlines()[-1])
        arguments += shlex.split("--estimate-mode static_ctx --batch-size 4 --isl 256")
        estimate = subprocess.check_output(
            [AICONFIGURATOR / "bin" / program, *arguments, "--detail", "time"],
            env={"HF_HUB_OFFLINE": "1", "HOME": tmp_path},
            text=True,
        )
        moe_ms = float(re.search(r"context_moe +([\d.]+) ms", estimate)[1])
        assert moe_ms == pytest.approx(layers * factor * (0.3 + 1.024), rel=1e-3)


@pytest.mark.parametrize(("name", "given"), [("m/config.json", "m"), ("m/a_config.json", "MODEL")])
def test_the_command_never_gives_a_file_as_the_model(run, tmp_path, name, given):
    records = [measurement(), ModelName(MIXTRAL, name, NOW)]
    assert f"--model-path {given} " in run(*EXPORT, "-o", tmp_path / "root", records=records).out


def test_missing_grid_points_are_named_and_the_package_is_left_alone(run, tmp_path):
    before = {path: path.stat().st_mtime for path in MODEL_CONFIGS.parent.rglob("*.parquet")}
    records = [measurement(t) for t in TOKEN_GRID[:-2]]
    out = run(*EXPORT, "-o", tmp_path / "root", records=records).out
    assert "power_law_1.2 is missing at 12288, 16384 tokens" in out
    assert "power_law_1.01 is missing at 1, 2, 4," in out
    assert not any(path.is_symlink() for path in (tmp_path / "root").rglob("*"))
    assert before == {path: path.stat().st_mtime for path in before}


@pytest.mark.parametrize(
    ("environments", "cause"),
    [
        ([on(device=INTERPRETER_DEVICE)], "cannot pass for a GPU's"),
        ([ENVIRONMENT, on(engine_version="0.30.0")], "a root holds one environment"),
        ([on(device="NVIDIA H20")], "name the one that it is with --system"),
        ([on(engine_version="../..")], "cannot be the names of folders"),
    ],
)
def test_what_would_mislead_a_capacity_plan_is_refused(run, tmp_path, environments, cause):
    records = [measurement(environment=environment) for environment in environments]
    assert cause in run(*EXPORT, "-o", tmp_path / "root", records=records).error
    assert not (tmp_path / "root").exists()


def test_a_folder_of_the_users_own_is_not_replaced(run, tmp_path):
    (tmp_path / "data").mkdir()
    assert "no earlier export" in run(*EXPORT, "-o", tmp_path, records=[measurement()]).error
    assert (tmp_path / "data").exists()


def test_nvidias_own_parquet_comes_back_by_way_of_csv(run, tmp_path):
    source = MODEL_CONFIGS.parent / "systems/data/h200_sxm/moe/vllm/0.24.0/moe_perf.parquet"
    assert not run("convert", source, tmp_path / "a.csv").error
    assert not run("convert", tmp_path / "a.csv", tmp_path / "b.parquet").error
    assert read_document(tmp_path / "b.parquet") == read_document(source)

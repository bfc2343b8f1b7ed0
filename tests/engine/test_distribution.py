"""What a user installs and runs: the wheel, a git install, the demo and the GPU benchmark."""

import csv
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from moe_autotune.monitor.metrics import HELP
from moe_autotune.records import LatencyRow, Traffic
from moe_autotune.store.file import read_cache
from tests.dry.build import offline
from tests.engine.engine import NAME, PLAIN_VARIABLES
from tests.engine.forks import run
from tests.engine.harness import ROOT

UV = os.environ.get("UV") or ROOT / ".tools/bin/uv"
SITE = Path(sysconfig.get_path("purelib"))


def call(*command, **variables):
    words = [str(word) for word in command]
    return subprocess.check_output(words, text=True, env=PLAIN_VARIABLES | variables)


@pytest.fixture
def source(tmp_path):
    """The working tree as a git repository of its own."""
    folder = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "dist", "moe-autotune-demo")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        call(*git, *step)
    return folder


@pytest.fixture
def engine_environment(tmp_path):
    """A virtual environment that holds this one's packages, by links, but not our own."""
    folder = tmp_path / "venv"
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/pip", "uninstall", "-qy", "setuptools")  # torch needs a later one
    site = folder / SITE.relative_to(sys.prefix)
    for entry in SITE.iterdir():
        taken = entry.name.startswith("pip-") or (site / entry.name).exists()
        if "moe_autotune" not in entry.name and not taken:
            (site / entry.name).symlink_to(entry)
    return folder / "bin"


def installed(bin_folder):
    listing = call(bin_folder / "pip", "list", "--format", "json")
    return {package["name"]: package["version"] for package in json.loads(listing)}


def install_without_moving_anything(bin_folder, requirement):
    before = installed(bin_folder)
    assert {"torch", "triton", NAME} <= before.keys()
    assert "moe-autotune" not in before
    # No constraints of this machine's, so that only our metadata is on trial.
    install = functools.partial(call, bin_folder / "pip", "install", PIP_CONSTRAINT=os.devnull)
    # First on paper: replacing a package would reach through its link into our own environment.
    plan = json.loads(install("-q", "--dry-run", "--report", "-", requirement))
    assert [package["metadata"]["name"] for package in plan["install"]] == ["moe-autotune"]
    install("-q", requirement)
    after = installed(bin_folder)
    assert after.pop("moe-autotune")
    assert after == before


def assert_demo_runs(bin_folder, model, folder):
    """It starts the engine's own HTTP server with the flag, twice."""
    command = [bin_folder / "moe-autotune", "demo", "--engine", NAME, "--model", model]
    exit_code, output = run([*command, "--out", "out"], PLAIN_VARIABLES, cwd=folder)
    assert exit_code == 0, output
    first, second = output.split("3. Restarting")
    assert "tuned [" in first and "'Mixtures' -> " in first
    assert "cached [" in second and "0 timings" in second and "are the same" in second
    digests = set(re.findall(r"; table (\w+)", output))
    assert len(digests) == 2, "one table of our kernels, and one of the backend"
    for text in (first, second):
        gauges = dict(re.findall(r"/metrics: moe_autotune_(\w+).* (\S+)$", text, re.M))
        assert all(f'digest="{digest}"' in text for digest in digests)
        assert re.search(r"^ +1 .* (race|cache) +\w+ decode [^(]*$", text, re.M)
        assert {*HELP} ^ gauges.keys() == {"layer_gain_ratio"}, "a CPU's timings give no gain"
        (tuned,) = re.findall(r'buckets_tuned.*our kernels"} (\d+)', text)
        assert f"{tuned} of 6 buckets serve a winner" in text
    assert 'POST /v1/completions HTTP/1.1" 200' in (folder / "out/first-start.log").read_text()
    with (folder / "out/moe_perf.csv").open() as file:
        header, *rows = csv.reader(file)
    assert tuple(header) == LatencyRow._fields
    sources = [row[header.index("kernel_source")] for row in rows]
    assert "moe_autotune_decode" in sources
    assert sum(not source.startswith("moe_autotune_") for source in sources) == 12
    # The server's own warmup request and its health checks are not traffic.
    for workload in read_cache(folder / "out/cache.msgpack").read(Traffic):
        assert {count.padded_tokens for count in workload.counts} == {1, 8, 16}
        assert sum(count.steps for count in workload.counts) <= 2 * 8, "from both starts"


def test_the_wheel_runs_the_mixtral_demo(source, engine_environment, tmp_path):
    (source / "cache/a-device.msgpack").write_bytes(b"")
    call(UV, "build", "--quiet", "--python", sys.executable, "--out-dir", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.split("/")[0] for name in names if ".dist-info" not in name.split("/")[0]}
    assert packages == {"moe_autotune", "moe_autotune_vllm", "moe_autotune_sglang"}
    data = "shipped/a-device.msgpack", "py.typed", "reporting/assets/report.html"
    assert {f"moe_autotune/{name}" for name in data} <= {*names}
    shutil.rmtree(source)
    install_without_moving_anything(engine_environment, wheel)
    next(engine_environment.parent.glob("lib/*/*/moe_autotune/shipped/a-device.msgpack")).unlink()
    assert_demo_runs(engine_environment, "mixtral", tmp_path)


@pytest.mark.full
def test_a_git_install_runs_the_deepseek_demo(source, engine_environment, tmp_path):
    install_without_moving_anything(engine_environment, f"git+file://{source}")
    shutil.rmtree(source)
    assert_demo_runs(engine_environment, "deepseek", tmp_path)


def test_tune_begins_emulation_by_itself_in_a_process_of_its_own(mixtral, tmp_path):
    command = [sys.executable, "-m", "moe_autotune", "tune", mixtral, "--max-tokens", 1]
    variables = offline(PLAIN_VARIABLES) | {"CUDA_VISIBLE_DEVICES": ""}
    exit_code, output = run([*command, "--cache", tmp_path / "cache"], variables)
    assert exit_code == 0 and "our kernels]: 1 of 1 planned" in output, output


@pytest.mark.full
def test_the_gpu_benchmark_rehearses_and_resumes_from_its_archive(tmp_path):
    variables, archive = PLAIN_VARIABLES | {"CUDA_VISIBLE_DEVICES": ""}, tmp_path / "results.tar.gz"
    benchmark = [sys.executable, ROOT / "benchmarks/gpu.py", "--shapes", "deepseek-v3-tp8"]
    benchmark += ["--tokens", "2", "--budget", "200", "--archive", archive, "--out"]
    exit_code, output = run([*benchmark, tmp_path / "first-host", "--smoke"], variables)
    assert exit_code == 0 and "tuned [" in output and "rejected candidates: 0" in output, output

    out = tmp_path / "second-host"
    exit_code, output = run([*benchmark, out], variables)
    assert exit_code == 0 and "no ratio is given" in output and "tuned [" not in output, output
    with tarfile.open(archive) as file:
        (row,) = json.load(file.extractfile("second-host/deepseek-v3-tp8.json"))["rows"]
    assert min(row[f"{name}_ms"] for name in ("stock", "ours", "brute_force", "roofline")) > 0
    assert 0.01 < row["stock_error"] < 0.1, "fp8's rounding, against float32"
    assert 0 < row["ours_error"] < (0.01 if row["family"] == "decode" else 0.1)
    replay = [sys.executable, ROOT / "benchmarks/replay.py", out / "deepseek-v3-tp8.jsonl"]
    assert json.loads(call(*replay).splitlines()[-1])["picks"].keys() == {"2"}

    packed = archive.read_bytes()
    exit_code, output = run([*benchmark, tmp_path / "third-host", "--tokens", "4"], variables)
    assert exit_code == 1 and "has tokens [2]" in output and archive.read_bytes() == packed, output

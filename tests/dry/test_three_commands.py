"""`tune` on a server's command line, and then the line that it prints."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest
import yaml

import start as benchmark
from moe_autotune.commands.serving import serving
from moe_autotune.offline.plugin import Launch
from tests import ENGINE_NAME, ROOT
from tests.dry.stand_ins import SLOW_FAMILY
from tests.dry.starts import MODEL, ONLY_NCCL, quantized
from tests.engine.checkpoints import int4_experts

pytestmark = pytest.mark.full
DRY = [sys.executable, "-m", "tests.dry"]
SERVER = {
    "vllm": "vllm serve {} --max-num-batched-tokens 2 --max-model-len 64 --max-num-seqs 2",
    "sglang": "python -m sglang.launch_server --model-path {} --chunked-prefill-size 2"
    " --cuda-graph-max-bs-decode 2 --cuda-graph-max-bs-prefill 2 --enable-metrics"
    # On an A100, SGLang would build FlashInfer's attention, which the installed nvcc cannot.
    " --attention-backend triton",
}[ENGINE_NAME] + " --load-format dummy --skip-tokenizer-init"


def to_its_end(command, variables):
    """On a slow host the budget runs out, and the command is run again, as a Job would be."""
    for _ in range(4):
        ended = subprocess.run(command, env=variables, capture_output=True, text=True)
        if "run the same command to resume" not in ended.stderr:
            break
    assert ended.returncode == 0, ended.stdout + ended.stderr[-6000:]
    return ended.stdout


def tune_and_serve(folder, model, variables):
    """Returns the backends that raced, the server's lines of ours, and its metrics."""
    variables = os.environ | benchmark.compile_caches_in(folder) | variables
    words = shlex.split(SERVER.format(model))
    ours = ["--cache", folder / "cache", "--workload", "chat", "--budget", "150", "--json"]
    tune = [*DRY, "moe-autotune", "tune", *ours, "--", *words]
    found = json.loads(to_its_end(tune, variables))
    launch = Launch([*DRY, "env", *shlex.split(found["command"])], variables)
    with serving(launch, folder / "server.log", print) as server:
        log = "\n".join(server.plugin_log)
        assert "cached [" in log and " 0 timings " in log and "not installed" not in log
        assert " and 0 of " not in log, "it serves winners"
        for _ in range(60):
            if metrics := "\n".join(server.metrics()):
                break
            time.sleep(1)
    return [row["backend"] for row in found["layers"][0]["backends"]], log, metrics


def test_the_printed_line_serves_the_winners_and_races_nothing(tmp_path):
    backends, _, metrics = tune_and_serve(tmp_path, MODEL, {"DRY_GPU": "a100"})
    assert backends[0] == "auto" and 'chosen_by="engine"' in metrics


@pytest.mark.only("vllm")
def test_the_printed_line_serves_the_winner_of_a_backend_race(tmp_path):
    model = quantized(tmp_path, int4_experts(128))
    backends, log, metrics = tune_and_serve(
        tmp_path, model, {"DRY_GPU": "a100", SLOW_FAMILY: "marlin"}
    )
    assert "triton" in backends and "taking the backend triton" in log
    assert 'chosen_by="plugin"' in metrics


@pytest.mark.only("vllm")
def test_the_commands_of_the_kubernetes_manifests_work(tmp_path):
    items = yaml.safe_load((ROOT / "examples/kubernetes.yaml").read_text())["items"]
    job, pod = (item["spec"]["template"]["spec"]["containers"][0] for item in items[1:3])
    small = "--max-num-batched-tokens=2 --max-model-len=64 --max-num-seqs=2 --load-format=dummy"
    small += " --skip-tokenizer-init --disable-custom-all-reduce"
    server = [*job["args"][:2], str(MODEL), *job["args"][3:], *small.split()]
    variables = os.environ | benchmark.compile_caches_in(tmp_path) | {"DRY_GPU": "a100"} | ONLY_NCCL
    variables |= {e["name"]: e["value"].replace("/var/", f"{tmp_path}/") for e in job["env"]}
    briefly = [word.replace("tune -- ", "tune --budget 120 -- ") for word in job["command"]]
    of_job, of_pod = (
        variables | {"DRY_GPU_COUNT": str(each["resources"]["limits"]["nvidia.com/gpu"])}
        for each in (job, pod)
    )
    to_its_end([*DRY, *briefly, *server], of_job)
    launch = Launch([*DRY, *pod["command"], *server], of_pod)
    with serving(launch, tmp_path / "server.log", print) as started:
        assert any("cached [" in line and " 0 timings " in line for line in started.plugin_log)

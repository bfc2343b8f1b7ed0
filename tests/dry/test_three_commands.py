"""`tune` on a server's command line, and then the line that it prints."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import start as benchmark
from moe_autotune.commands.serving import COMPLETIONS, serving
from moe_autotune.monitor.counter import PERIOD_S
from moe_autotune.offline.plugin import Launch
from moe_autotune.records import BackendCurve, StepCount, Traffic
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from tests import ENGINE_NAME, ROOT
from tests.dry.stand_ins import SLOW_FAMILY
from tests.dry.starts import MODEL, ONLY_NCCL, quantized
from tests.engine.checkpoints import int4_experts

pytestmark = pytest.mark.full
DRY = [sys.executable, "-m", "tests.dry"]
SERVER = {
    "vllm": "vllm serve {} --max-num-batched-tokens 2 --max-model-len 64 --max-num-seqs 2",
    "sglang": "python -m sglang.launch_server --model-path {} --chunked-prefill-size 2"
    " --max-running-requests 2 --cuda-graph-max-bs-decode 2 --cuda-graph-max-bs-prefill 2"
    " --enable-metrics"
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


def on_an_a100(folder, **variables):
    compile_caches = benchmark.compile_caches_in(
        Path(os.environ.get("TEST_COMPILE_CACHES", folder))
    )
    return os.environ | compile_caches | {"DRY_GPU": "a100"} | variables


def tune(folder, model, variables):
    ours = ["--cache", folder / "cache", "--workload", "chat", "--budget", "150", "--json"]
    words = shlex.split(SERVER.format(model))
    return json.loads(to_its_end([*DRY, "moe-autotune", "tune", *ours, "--", *words], variables))


def serve(folder, line, variables, meanwhile=lambda server: None):
    """Returns the server's lines of ours, and its metrics."""
    launch = Launch([*DRY, "env", *shlex.split(line)], variables)
    with serving(launch, folder / "server.log", print) as server:
        for _ in range(60):
            if metrics := "\n".join(server.metrics()):
                break
            time.sleep(1)
        meanwhile(server)
    return "\n".join(server.plugin_log), metrics


def counted_steps(cache):
    return sum(count[-1] for each in read_cache(cache).read(Traffic) for count in each.counts)


def send_requests(server):
    """The server has no tokenizer, so the prompt is token ids."""
    sampling = {"max_new_tokens": 20, "ignore_eos": True}
    path, body = {
        "vllm": (COMPLETIONS, {"prompt": [5] * 21, "max_tokens": 20, "ignore_eos": True}),
        "sglang": ("/generate", {"input_ids": [5] * 21, "sampling_params": sampling}),
    }[ENGINE_NAME]
    for _ in range(3):
        with server.response(path, body, 120) as response:
            response.read()
    time.sleep(PERIOD_S + 5)  # A killed server has only what it saved in the background.


def assert_races_nothing(log):
    assert "cached [" in log and set(re.findall(r"(\d+) timings", log)) == {"0"}
    assert "not installed" not in log and "faster backend" not in log


def test_the_printed_line_serves_our_kernels_in_front_of_the_default_as_they_raced(tmp_path):
    found = tune(tmp_path, MODEL, variables := on_an_a100(tmp_path))
    log, metrics = serve(tmp_path, found["command"], variables)
    assert_races_nothing(log)
    assert found["flags"] == [] and 'chosen_by="engine"' in metrics
    assert re.search(r"our kernels\]: .* and [1-9]\d* of", log), "it serves winners"
    # Each of Triton's two GEMMs is made to take at least 0.05 ms, and both of ours far less.
    assert found["layers"][0]["backends"][0]["latency_ms"]["1"] < 0.1


def test_the_printed_line_names_the_winner_and_its_pin_holds_after_other_traffic(tmp_path):
    """On an A100, both engines' default for int4 is Marlin, and they also accept Triton."""
    variables = on_an_a100(tmp_path, **{SLOW_FAMILY: "marlin"})
    found = tune(tmp_path, quantized(tmp_path, int4_experts(128)), variables)
    assert found["flags"][1] == "triton" and found["command"].endswith(" ".join(found["flags"]))
    curves = {curve.backend: curve for curve in read_cache(tmp_path / "cache").read(BackendCurve)}
    for curve in (curves["auto"], curves["triton"]):
        assert curve.memory_tokens == (1, 2) and 0 < curve.memory_kib[0] <= curve.memory_kib[1]
    log, metrics = serve(tmp_path, found["command"], variables, send_requests)
    assert_races_nothing(log)
    assert counted_steps(tmp_path / "cache") >= 3 * 20
    on_triton = f'backend="{curves["triton"].kernel}"'
    assert on_triton in metrics and 'chosen_by="operator"' in metrics
    (digest,) = re.findall(r'digest="(\w+)"', metrics)

    # Other replicas of the pool have seen prefill, which this small server cannot.
    steps, now = (StepCount(2, 2, 10**6), StepCount(4096, 4096, 10**6)), time.time()
    shapes = {curve.backend_shape for curve in (curves["auto"], curves["triton"])}
    update_cache(tmp_path / "cache", Cache(Traffic(s, "chat", "w", 1, steps, now) for s in shapes))
    log, metrics = serve(tmp_path, f"MOE_AUTOTUNE_PIN={digest} {found['command']}", variables)
    assert "pinned [" in log and f'digest="{digest}"' in metrics and on_triton in metrics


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

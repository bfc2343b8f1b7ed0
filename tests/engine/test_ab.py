"""`ab` on real servers, and Prometheus beside one."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from moe_autotune.commands.ab.streams import Sender
from moe_autotune.commands.demo.model import write_model
from moe_autotune.commands.serving import serving
from moe_autotune.engine.description import known_engines
from moe_autotune.offline.plugin import Launch, Setup, plugin_of
from moe_autotune.session import in_own_session
from tests import ROOT
from tests.dry.build import offline
from tests.engine import forks, swapping_plugin
from tests.engine.engine import NAME, PLAIN_VARIABLES, emulation
from tests.engine.test_workbench import command

pytestmark = pytest.mark.full
PLUGIN = plugin_of(known_engines()[NAME])


def launch_of(model):
    return PLUGIN.demo_launch(Setup(model, "triton", 4, 32, True, True), offline(PLAIN_VARIABLES))


def ab(folder, *arguments, path=()):
    line = [sys.executable, "-m", "moe_autotune", "ab", "--json", "--out", folder / "ab"]
    variables = emulation.environment(offline(PLAIN_VARIABLES))
    variables["MOE_AUTOTUNE_CACHE"] = str(folder / "cache.msgpack")
    variables["PYTHONPATH"] = os.pathsep.join([variables["PYTHONPATH"], *map(str, path)])
    line = [*map(str, [*line, *arguments])]
    return subprocess.run(line, env=variables, capture_output=True, text=True)


def test_ab_refuses_an_untuned_server_and_runs_a_tuned_one_on_a_copy(mixtral, tmp_path):
    cache = tmp_path / "cache.msgpack"
    naming_the_cache = {
        "vllm": ["--additional-config", json.dumps({"moe_autotune": {"cache": str(cache)}})],
        "sglang": ["--moe-autotune-cache", str(cache)],
    }
    words = [*launch_of(mixtral).command, *naming_the_cache[NAME], "--api-key", "hush-hush"]
    refused = ab(tmp_path, "--", *words)
    assert refused.returncode == 1 and "B would serve exactly what A does" in refused.stderr
    code, out, err = command(tmp_path, "tune", "--", *words)
    assert code == 0 and "hush" not in refused.stderr + out + err
    tuned = cache.read_bytes()

    ended = ab(tmp_path, "--starts", 2, "--", *words)
    assert ended.returncode == 3 and "hush" not in ended.stdout + ended.stderr, ended.stderr
    found = json.loads(ended.stdout)
    print(found["agreement"])
    assert [run["side"] for run in found["runs"]] == [*"ABBA"] and found["difference"] is None
    assert all(run["tokens_per_s"] > 0 and len(run["answers"]) == 2 for run in found["runs"])
    logs = [file.read_text() for file in sorted((tmp_path / "ab").glob("*-server.log"))]
    assert ["moe-autotune: cached [" in log for log in logs] == [False, True, True, False]
    assert cache.read_bytes() == tuned and not Path(f"{cache}.traffic").exists()
    assert not subprocess.run(["pgrep", "-f", f"{mixtral} .*--port"], capture_output=True).stdout


@pytest.mark.only("vllm")
def test_our_decode_kernel_passes_and_is_wrong_with_gate_and_up_swapped(tmp_path):
    # With these weights a few tokens stand out at each step, as they do in a trained model.
    write_model("mixtral", model := tmp_path / "model", initializer_range=0.3)
    words, with_ours = launch_of(model).command, {"MOE_AUTOTUNE_KERNELS": "all"}
    assert command(tmp_path, "tune", "--", *words, variables=with_ours)[0] == 0
    swapping_plugin.install_in(tmp_path / "site")
    for path, code in (((), 3), ((tmp_path / "site", ROOT), 5)):
        load = "--starts", 2, "--requests", 3, "--output-tokens", 6
        ended = ab(tmp_path, *load, "--", *words, path=path)
        assert ended.returncode == code, ended.stderr + ended.stdout
        found = json.loads(ended.stdout)
        print(found["agreement"], found["faults"])
        assert (found["agreement"]["gap"] > found["agreement"]["limit"]) == bool(path)
        log = (tmp_path / "ab/2-B-server.log").read_text()
        assert (
            re.search(r"moe-autotune: +1 .* cache +\w+ decode", log) and "not installed" not in log
        )


def test_a_repeated_prompt_is_not_answered_from_the_prefix_cache(mixtral, tmp_path):
    launch, prompt = launch_of(mixtral), "a prompt over a block"
    words = [word for word in launch.command if word != "--disable-radix-cache"]
    words += ["--block-size", "16"] if NAME == "vllm" else []
    hits = {"vllm": "vllm:prefix_cache_hits_total", "sglang": "sglang:cached_tokens_total"}[NAME]

    def cached_tokens():
        with server.response("/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(hits))

    off = launch.environment | {"MOE_AUTOTUNE": "0"}
    with serving(Launch(words, off), tmp_path / "log", print) as server:
        before = cached_tokens()
        for _ in range(2):
            Sender(server, {}, 600, print).send([prompt] * 2, 2, 1)
        assert cached_tokens() == before
        for _ in range(2):
            server.complete(prompt, 2)
        assert cached_tokens() > before


def alerts_beside(server, folder):
    """Returns the alerts that fire once Prometheus has seen the server's verdict."""
    assert shutil.which("prometheus"), "install Debian's prometheus, as `make test-full` does"
    target = {
        "job_name": "moe-server",
        "static_configs": [{"targets": [server.url[len("http://") :]]}],
    }
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
    config |= {"scrape_configs": [target], "rule_files": [str(ROOT / "examples/alerts.yaml")]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{forks.free_port()}"
    options = {"config.file": folder / "prometheus.yml", "storage.tsdb.path": folder / "data"}
    options["web.listen-address"] = address
    line = ["prometheus", *(f"--{name}={value}" for name, value in options.items())]

    def ask(path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"http://{address}/api/v1/{path}") as answer:
            return json.load(answer)["data"]
        return {}

    with in_own_session(line, folder / "prometheus.log"):
        for _ in range(120):
            time.sleep(1)
            seen = "count_over_time(moe_autotune_layer_info[1m])%3E4"
            if ask(f"query?query={seen}").get("result"):
                assert ask("query?query=sum(moe_autotune_steps_total)")["result"]
                alerts = ask("alerts")["alerts"]
                return {each["labels"]["alertname"]: each["state"] for each in alerts}
    pytest.fail((folder / "prometheus.log").read_text())


@pytest.mark.parametrize(("pin", "alerts"), [("", {}), ("0" * 12, {"MoePinRefused": "firing"})])
def test_a_refused_pin_fires_its_alert_and_a_healthy_server_none(mixtral, tmp_path, pin, alerts):
    launch = launch_of(mixtral)
    assert command(tmp_path, "tune", "--", *launch.command)[0] == 0
    ours = {"MOE_AUTOTUNE_CACHE": str(tmp_path / "cache.msgpack"), "MOE_AUTOTUNE_PIN": pin}
    with serving(
        Launch(launch.command, launch.environment | ours), tmp_path / "log", print
    ) as server:
        server.complete("ab", 2)
        assert alerts_beside(server, tmp_path) == alerts


@pytest.mark.parametrize(
    ("alert", "series", "values"),
    [
        ("MoePluginSilent", 'up{job="moe-server",instance="other"}', "1x20"),
        ("MoeNotTuned", 'moe_autotune_layer_info{reason="failed"}', "1x20"),
        ("MoeSetAside", 'moe_autotune_set_aside{kind="backend"}', "1x20"),
        ("MoeRanksDiffer", "moe_autotune_ranks_differing", "1x20"),
        ("MoeSavesFail", "moe_autotune_failed_saves_total", "0+1x20"),
    ],
)
def test_each_other_fault_fires_its_own_alert_alone(tmp_path, alert, series, values):
    healthy = '{job="moe-server",instance="healthy"}'
    inputs = {f"up{healthy}": "1x20", f"moe_autotune_layer_info{healthy}": "1x20", series: values}
    query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m"}
    query["exp_samples"] = [{"labels": f'{{alertname="{alert}"}}', "value": 1}]
    case = {"interval": "1m", "promql_expr_test": [query]}
    case["input_series"] = [{"series": name, "values": each} for name, each in inputs.items()]
    suite = {"rule_files": [str(ROOT / "examples/alerts.yaml")], "tests": [case]}
    (file := tmp_path / "suite.yml").write_text(json.dumps(suite))
    ended = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr

"""`tune`, `doctor` and `plan` with the real engine."""

import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import moe_autotune
from moe_autotune import cli
from moe_autotune.commands.demo.model import write_model
from moe_autotune.families.untuned import AS_IT_IS
from moe_autotune.records import Decision, Measurement
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache
from tests.engine import forks, watch
from tests.engine.checkpoints import write_with_fp8_experts
from tests.engine.engine import NAME, PLAIN_VARIABLES, driver
from tests.engine.harness import ENGINES_KERNELS, start
from tests.samples import ENVIRONMENT, measurement

BIN = Path(sys.executable).parent


def command(folder, *arguments, variables=(), before=lambda: None):
    """In a fork, on the virtual clock. Gives the exit code, standard output and all the rest."""
    ended = {name: folder / f"command.{name}" for name in ("code", "out", "log")}
    ended["log"].write_text("")

    def work():
        os.environ.update(
            ENGINES_KERNELS | dict(variables), MOE_AUTOTUNE_CACHE=str(folder / "cache.msgpack")
        )
        watch.use_virtual_clock()
        watch.watch_kernels(lambda launch: None)
        before()
        sys.argv, sys.stdout = ["moe-autotune", *map(str, arguments)], ended["out"].open("w")
        try:
            cli.main()
        except SystemExit as exit:
            ended["code"].write_text(json.dumps(exit.code or 0))
        sys.stdout.flush()

    assert forks.in_fork(work, ended["log"]) == 0, ended["log"].read_text()
    return json.loads(ended["code"].read_text()), ended["out"].read_text(), ended["log"].read_text()


def config_only(model, folder):
    (folder / "its-config.json").write_text((model / "config.json").read_text())
    return folder / "its-config.json"


def assert_a_start_tunes_nothing(model, folder, **options):
    before = read_cache(folder / "cache.msgpack")
    started = start(model, folder, prompts=[2], max_tokens=2, **options)
    assert "0 timings and 0 latency rows" in started.lines_with("cached [")[0]
    assert not any(launch["timed"] for launch in started.launches)
    assert started.cache.read(Decision) == before.read(Decision)
    return started


@pytest.mark.parametrize(
    ("flag", "ep"), [("--tp", False), pytest.param("--ep", True, marks=pytest.mark.full)]
)
def test_one_process_tunes_for_a_server_of_two_ranks(models, tmp_path, flag, ep):
    model = models("deepseek")
    arguments = config_only(model, tmp_path), flag, 2, "--max-tokens", 4
    code, out, log = command(tmp_path, "tune", *arguments)
    assert code == 0 and "is complete" in out and "racing" in log and "100%" in log
    assert_a_start_tunes_nothing(model, tmp_path, ranks=2, ep=ep).assert_serves_its_winners(1)
    (held,) = moe_autotune.plan(
        model, **{flag[2:]: 2}, max_tokens=4, cache=tmp_path / "cache.msgpack"
    ).cached
    assert (held.decided, held.missing) == ([1, 2, 4], [])


@pytest.mark.full
def test_a_quantized_model_is_tuned_from_its_config(tmp_path):
    write_model("deepseek", tmp_path / "plain", moe_intermediate_size=128)
    model = write_with_fp8_experts(tmp_path / "plain", tmp_path / "fp8")
    assert command(tmp_path, "tune", config_only(model, tmp_path), "--max-tokens", 2)[0] == 0
    started = assert_a_start_tunes_nothing(model, tmp_path)
    assert started.decisions[2].shape.quantization == "fp8_block"


def test_tune_resumes_after_ctrl_c(mixtral, tmp_path):
    def interrupt_a_candidate():
        def launch(facts):
            if facts["timed"] and read_cache(tmp_path / "cache.msgpack").read(Decision):
                os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        watch.watch_kernels(launch)

    arguments = "tune", mixtral, "--max-tokens", 4
    code, _, log = command(tmp_path, *arguments, before=interrupt_a_candidate)
    assert code == 130 and "the same command resumes" in log and "Traceback" not in log
    assert read_cache(tmp_path / "cache.msgpack").read(Decision)
    code, _, log = command(tmp_path, *arguments)
    assert code == 0 and "when a process died" not in log
    assert_a_start_tunes_nothing(mixtral, tmp_path)


@pytest.mark.full
def test_two_torchrun_processes_split_one_tune(mixtral, tmp_path):
    """Real processes on the real clock, which begin with no engine imported."""
    launch = [BIN / "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--tee", 3]
    tune = ["-m", "moe_autotune", "tune", mixtral, "--tokens", "1,2", "--max-tokens", 2]
    variables = PLAIN_VARIABLES | {"CUDA_VISIBLE_DEVICES": ""}
    variables["MOE_AUTOTUNE_CACHE"] = str(tmp_path / "cache.msgpack")
    port = ["--master-port", forks.free_port(), "--log-dir", tmp_path / "logs"]
    code, output = forks.run([*launch, *port, *tune], variables)
    assert code == 0 and output.count("has those token counts") == 1, output
    for rank in (0, 1):
        (line,) = (x for x in output.splitlines() if f"{rank}]:" in x and "tuning [" in x)
        assert line.endswith(f"at tokens {1 + rank}")
    cache = read_cache(tmp_path / "cache.msgpack")
    assert [(d.tokens, d.final) for d in cache.read(Decision)] == [(1, True), (2, True)]
    assert len(cache.read(Measurement)) == 4
    assert_a_start_tunes_nothing(mixtral, tmp_path)


def test_tune_and_doctor_say_when_the_backend_is_not_tuned(mixtral, tmp_path):
    code, out, _ = command(tmp_path, "doctor", mixtral, before=driver.use_another_backend)
    assert "nothing would be tuned" in code and f"fix: `{driver.TRITON_FLAG}`" in out
    tune = "tune", mixtral, "--max-tokens", 1
    code, _, _ = command(tmp_path, *tune, before=driver.use_another_backend)
    assert "nothing was tuned" in code and "`--moe-backend triton`" in code
    assert not (tmp_path / "cache.msgpack").exists(), "a server measures it, once it is warm"
    row = measurement(environment=replace(ENVIRONMENT, engine=NAME), candidate=AS_IT_IS)
    row = replace(row, kernel_source=driver.OTHER_SOURCE)
    (tmp_path / "cache.msgpack").write_bytes(Cache([row]).to_bytes())
    assert f"on {driver.OTHER_SOURCE}, which is not tuned" in command(tmp_path, "doctor")[1]


def test_a_layout_that_only_the_engine_refuses_gets_one_line(mixtral, tmp_path):
    code, _, _ = command(tmp_path, "tune", mixtral, "--tp", 8)  # it has two attention heads
    assert f"{NAME} cannot build this model" in code and "\n" not in code


def test_doctor_passes_a_sound_setup_and_names_what_hides_the_plugin(mixtral, tmp_path):
    both = {"MOE_AUTOTUNE": "1", "MOE_AUTOTUNE_KERNELS": "all"}
    code, out, _ = command(tmp_path, "doctor", mixtral, "--json", variables=both)
    topics = {(f["topic"], f["status"]) for f in json.loads(out)["findings"]}
    sound = {
        (topic, "ok") for topic in ("engine", "settings", "cache", "plugin", "hook", "backend")
    }
    assert code == 0 and topics == {*sound, ("kernels", "ok"), ("device", "note")}
    code, _, _ = command(tmp_path, "doctor", variables={driver.PLUGIN_LIST: "other"})
    assert f"hides it; unset it, or set {driver.PLUGIN_LIST}=other,moe_autotune" in code


def test_doctor_names_a_missing_hook(tmp_path):
    module, name = driver.HOOK_POINT
    code, _, _ = command(tmp_path, "doctor", before=lambda: delattr(sys.modules[module], name))
    assert f"has no {module}:{name}" in code


def test_plan_finds_the_engines_own_config(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_experts": 8, "moe_topk": 2}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    (files,) = moe_autotune.plan(tmp_path, tp=2, cache=tmp_path / "none").bundled.values()
    assert "E=8,N=7168,device_name=NVIDIA_H200.json" in {file.name for file in files}
    assert not any("dtype=fp8" in file.name for file in files)

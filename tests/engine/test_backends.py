"""Racing backends with `tune`, and servers that start on the winner."""

import json
import os
import shlex
import shutil
import signal
import sys
import time
from dataclasses import replace

import pytest

import moe_autotune
from moe_autotune import log
from moe_autotune.backends import tactics, trials
from moe_autotune.backends.forecast import installed_libraries
from moe_autotune.backends.probation import Probation
from moe_autotune.records import BackendCurve, Decision, TunedTactic
from moe_autotune.store.cache import Cache
from moe_autotune.store.deaths import Tactics
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.tuner import Tuner
from tests.engine.checkpoints import write_with_int4_experts
from tests.engine.engine import NAME
from tests.engine.harness import ON, SAVED_S, start
from tests.engine.test_workbench import command
from tests.samples import NOW, curve

VLLM_ONLY, SGLANG_ONLY = pytest.mark.only("vllm"), pytest.mark.only("sglang")
USE = ON | {"MOE_AUTOTUNE_MODE": "use"}
SMALL = {"prompts": [2], "steps": 2, "max_tokens": 2}
ON_TRITON = {"moe_runner_backend": "triton", "disable_shared_experts_fusion": True}
ADVICE = "the cache knows a faster backend"
pytestmark = pytest.mark.xdist_group("backends")


@pytest.fixture(scope="module")
def int4(mixtral, tmp_path_factory):
    """SGLang's default for it is Marlin, which launches no Triton GEMM."""
    return write_with_int4_experts(mixtral, tmp_path_factory.mktemp("int4") / "model")


def race(model, folder, *options, fastest, wrong="", finishes=True):
    def use_the_virtual_clock():
        trials.COMMAND = [sys.executable, "-m", "tests.engine.trial", fastest, wrong]

    arguments = "--moe-backend", "best", "--tokens", "1,2", "--max-tokens", 2, *options
    code, out, log = command(folder, "tune", model, *arguments, before=use_the_virtual_clock)
    assert code == 0 if finishes else "run the same command to resume" in code, log
    return out


@pytest.fixture(scope="module")
def raced(int4, tmp_path_factory):
    """The output and the cache of a race that Triton has won."""
    folder = tmp_path_factory.mktemp("raced")
    return race(int4, folder, fastest="triton"), folder / "cache.msgpack"


@pytest.fixture
def folder(raced, tmp_path):
    shutil.copy(raced[1], tmp_path)
    return tmp_path


@SGLANG_ONLY
def test_tune_races_marlin_and_triton_and_names_the_flag_of_the_winner(raced):
    curves = read_cache(raced[1]).read(BackendCurve)
    assert {(c.backend, c.kernel, c.tokens, c.problem) for c in curves} == {
        ("auto", "sglang_marlin_moe", (1, 2), ""),
        ("triton", "sglang_fused_moe_triton", (1, 2), ""),
    }
    # Two layers of eight experts have three matrices each, of 64 by 128 nibbles, and their scales.
    assert all(1 < c.memory_mib * 2**20 / (2 * 8 * 3 * 64 * 128 / 2) < 1.3 for c in curves)
    assert {(c.memory_tokens, c.memory_kib[-1] - int(c.memory_mib * 1024)) for c in curves} == {
        ((1, 2), 0)
    }
    assert "auto (ms)  triton (ms)" in raced[0] and "--moe-runner-backend triton" in raced[0]


@SGLANG_ONLY
def test_a_server_keeps_its_backend_and_logs_the_flags_that_tune_has_printed(int4, raced, folder):
    flags = raced[0].partition(" COMMAND ")[2].strip()
    assert flags == "--moe-runner-backend triton --disable-shared-experts-fusion"
    kept = start(int4, folder, USE, **SMALL)
    (line,) = kept.lines_with(ADVICE)
    assert f"pass {flags} for" in line and not kept.launches

    named = start(int4, folder, USE, **ON_TRITON, **SMALL)
    assert named.launched() and not named.warnings and not named.lines_with(ADVICE)
    assert " 0 timings " in named.lines_with("cached [")[0]
    named.assert_answers_as(kept)


@SGLANG_ONLY
def test_doctor_passes_the_printed_line_and_gives_the_flags_for_another(int4, folder):
    def race_finding(flags):
        server = f"sglang serve --model-path {int4} --chunked-prefill-size 2 {flags}"
        check = "doctor", "--strict", "--json", "--", *shlex.split(server)
        code, out, _ = command(folder, *check, variables=USE)
        assert code == 0, out
        return next(each for each in json.loads(out)["findings"] if each["topic"] == "race")

    assert race_finding("--moe-runner-backend triton")["status"] == "ok"
    assert race_finding("")["fix"].startswith("pass --moe-runner-backend triton")


@SGLANG_ONLY
@pytest.mark.full
@pytest.mark.parametrize(("fastest", "wrong"), [("auto", ""), ("triton", "triton")])
def test_a_rival_that_is_slower_or_wrong_is_not_advised(int4, tmp_path, fastest, wrong):
    out = race(int4, tmp_path, fastest=fastest, wrong=wrong)
    assert ("its output differs from the default's" in out) == bool(wrong)
    assert out.strip().endswith(" COMMAND")
    assert not start(int4, tmp_path, USE, **SMALL).lines_with(ADVICE)


@SGLANG_ONLY
@pytest.mark.full
def test_a_race_whose_default_was_cut_short_counts_only_once_it_has_been_resumed(int4, tmp_path):
    out = race(int4, tmp_path, "--budget", 0.001, fastest="triton", finishes=False)
    assert "before its own tuning was finished" in out and out.strip().endswith(" COMMAND")
    assert "the choice is triton" in race(int4, tmp_path, fastest="triton")


@SGLANG_ONLY
@pytest.mark.full
def test_two_ranks_log_the_advice_once(int4, tmp_path):
    race(int4, tmp_path, "--ep", 2, fastest="triton")
    assert len(start(int4, tmp_path, USE, ranks=2, ep=True, **SMALL).lines_with(ADVICE)) == 1


def test_tune_races_nothing_for_a_server_that_may_be_sent_weights(mixtral, tmp_path):
    server = {
        "vllm": f"vllm serve {mixtral} --worker-extension-cls argparse.Namespace",
        "sglang": f"sglang serve --model-path {mixtral} --custom-weight-loader a.loader",
    }[NAME]
    limits = "--tokens", 1, "--max-tokens", 1
    tune = "tune", *limits, "--", *server.split()
    code, out, log = command(tmp_path, *tune)
    assert code == 0 and out.strip().endswith(server), log
    assert "racing no backends, because the server may be sent new weights" in log


@VLLM_ONLY
def test_vllm_logs_the_flag_unless_its_weights_may_come_from_elsewhere(mixtral, tmp_path):
    """Under emulation vLLM has only Triton, so the race is made up."""
    ((where, shape),) = start(mixtral, tmp_path, moe_backend="auto", max_tokens=2).cache.scopes(
        Decision
    )
    raced = {"environment": where, "shape": shape, "own_kernels": False}
    default = curve(**raced, libraries=installed_libraries(), kernel="vllm_fused_moe")
    rival = replace(default, backend="flashinfer_cutlass", kernel="vllm_flash_infer_experts")
    halved = tuple(each // 2 for each in rival.nanoseconds)
    update_cache(tmp_path / "cache.msgpack", Cache([default, replace(rival, nanoseconds=halved)]))

    started = start(mixtral, tmp_path, USE, **SMALL, moe_backend="auto")
    (line,) = started.lines_with(ADVICE)
    assert "pass --moe-backend flashinfer_cutlass for" in line and started.launched()
    for_rl = {"moe_backend": "auto", "worker_extension_cls": "argparse.Namespace"}
    assert not start(mixtral, tmp_path, USE, **SMALL, **for_rl).lines_with(ADVICE)


@pytest.mark.parametrize(
    ("how", "ending"),
    [
        ("SIGTERM to the launcher", None),
        pytest.param("SIGINT to every process", None, marks=pytest.mark.full),
        pytest.param("SIGTERM to the worker", "unexplained", marks=pytest.mark.full),
        ("an exception", "raised"),
    ],
)
def test_a_stop_under_proven_tactics_is_told_from_a_crash(mixtral, tmp_path, how, ending):
    """The launcher and the worker are processes of their own, as they are in a pod.

    FlashInfer's tuner needs a GPU, so no tactic is really loaded.
    """

    def restore(settings, ranks, find):
        (group,) = find()
        probation = Probation(settings.cache, group.environment, group.shape, Tactics("{}"))
        probation.begin()
        return tactics.Restored(b"{}", probation)

    def prepare():
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if NAME == "vllm":
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # as `vllm serve` does
        tactics.restore = restore

    def end_while_warming_up():
        launcher = os.getpid()

        def end(*call, **named):
            if how == "an exception":
                raise RuntimeError("no kernel image is available")
            whom = {"launcher": launcher, "process": 0, "worker": os.getpid()}[how.split()[-1]]
            os.kill(whom, signal.Signals[how.split()[0]])
            time.sleep(20)
            os.killpg(0, signal.SIGKILL)  # The pod's grace period is over.

        prepare()
        before_capture = Tuner.before_capture
        if NAME == "vllm":
            Tuner.before_capture = lambda tuner, model, _: before_capture(tuner, model, end)
        else:
            from sglang.srt.model_executor.model_runner import ModelRunner

            ModelRunner.init_cuda_graphs = end

    assert start(mixtral, tmp_path, USE, before=prepare, **SMALL).logprobs
    (tmp_path / "cache.msgpack").write_bytes(Cache().to_bytes())
    start(mixtral, tmp_path, USE, before=end_while_warming_up, dies=True, **SMALL)
    assert [*tmp_path.glob("*.journal/*.json")]
    set_aside = moe_autotune.show(tmp_path / "cache.msgpack")["set_aside"]
    assert [each["ending"] for each in set_aside] == ([ending] if ending else [])
    assert all(each["flags"] for each in set_aside)


def test_a_start_restores_tactics_before_it_tunes_and_then_records_the_engines(mixtral, tmp_path):
    """FlashInfer's tuner needs a GPU, so `tests/dry` has it. This checks where it is called."""

    def restore(*call):
        (group,) = call[-1]()
        log.info(f"restoring for {group.num_layers} layers")

    def before():
        tactics.restore = restore
        tactics.tuned_by_engine = lambda _, *scope: [TunedTactic(*scope, "{}", "op", "[]", NOW)]

    started = start(mixtral, tmp_path, USE, before=before, linger_s=SAVED_S, **SMALL)
    assert started.launched() and not started.lines_with("not restoring")
    assert started.log.index("restoring for 2 layers") < started.log.index(
        started.lines_with("tuned [")[0]
    )
    assert [tactic.op for tactic in started.cache.read(TunedTactic)] == ["op"]

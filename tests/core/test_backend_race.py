"""How a backend race deals with its trials, and what it gives each of them."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from moe_autotune.backends import trial, trials
from moe_autotune.backends.backend_curve import outputs_of, why_wrong
from moe_autotune.backends.forecast import backend_races
from moe_autotune.backends.rule import DEFAULT_UNTUNED
from moe_autotune.backends.tactic_tuning import by_urgency
from moe_autotune.cli.options import stop_as_on_ctrl_c
from moe_autotune.deadline import Deadline
from moe_autotune.engine.description import known_engines
from moe_autotune.engine.front import Front
from moe_autotune.errors import UnsupportedError
from moe_autotune.offline import ahead, installed
from moe_autotune.offline.ahead import Job
from moe_autotune.offline.plugin import Target
from moe_autotune.offline.random_weights import Layout, fill
from moe_autotune.policy.traffic import Load
from moe_autotune.server import unwatched
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from tests import ROOT
from tests.core.simulated import Simulated
from tests.samples import MIXTRAL, WINNER, curve

TRIAL = f"""
import os, pickle, shutil, signal, subprocess, sys, time
sys.path.insert(0, {str(ROOT)!r})
from moe_autotune.backends.trial import OUTCOME, TASK, Outcome
from tests.samples import curve
os.chdir(sys.argv[-1])
job = pickle.load(open(TASK, "rb")).job
name = job.target.moe_backend
result = Outcome(curve(name), rivals=sys.argv[1:-1], same_as="auto" * (name == "twin"))
if job.target.model == f"{{name}} is cut short":
    result = result._replace(unfinished=2, is_tuned=False)
if name == "crashes" or job.target.model == "broken":
    print("an illegal instruction", flush=True)
    os.kill(os.getpid(), signal.SIGUSR1)
if os.environ.get("FATE") and name == "works":
    print("the first line of its log", flush=True)
    exec(os.environ["FATE"])
open(job.settings.cache.with_name("tried"), "a").write(name + " ")
if name in ("hangs", "builds") and not job.settings.cache.with_name("built").exists():
    # As ninja does, it gives its child a process group of its own.
    program = job.settings.cache.with_name("ninja" if name == "builds" else "sleep")
    os.symlink(shutil.which("sleep"), program)
    child = subprocess.Popen([program, "600"], process_group=0)
    job.settings.cache.with_name("pids").write_text(f"{{os.getpid()}} {{child.pid}}")
    time.sleep(600)
if name == "fills the disk":
    sys.exit(open(OUTCOME, "wb") and "No space left on device")
pickle.dump("it is refused" if name == "refused" else result, open(OUTCOME, "wb"))
"""
"""A trial in which each backend does what its name says. The engine tests run the real one."""


@pytest.fixture
def race(monkeypatch, tmp_path):
    def race(model, *rivals):
        monkeypatch.setattr(trials, "COMMAND", [sys.executable, "-c", TRIAL, *rivals])
        target = Target(model, 1, 1, "", "best", False)
        job = Job("vllm", target, Settings(tmp_path / "cache", 0.01), (), None)
        race.curves, _, race.unjudged = trials.race_backends(job, unwatched)
        return race.curves

    return race


@pytest.fixture
def hung(monkeypatch, tmp_path):
    """A trial's time is up once it has hung, however slowly this host starts it."""
    lines, noted = trials._lines, tmp_path / "pids"

    def until_it_hangs(process, output, deadline):
        while process.poll() is None and not (noted.exists() and noted.read_text()):
            time.sleep(0.02)
        yield from lines(process, output, deadline)
        if noted.exists():
            noted.rename(tmp_path / "hung")

    monkeypatch.setattr(trials, "_lines", until_it_hangs)
    monkeypatch.setattr(trials, "LEAST_BUILD_S", 0)
    return tmp_path / "hung"


def still_running(noted):
    states = (Path(f"/proc/{process}/cmdline") for process in noted.read_text().split())
    return [state for state in states if state.exists() and state.read_text()]


def test_a_backend_that_crashes_or_is_refused_loses_and_the_others_go_on(race):
    curves = race("model", "crashes", "refused", "twin", "works")
    assert {curve.backend: curve.problem for curve in curves} == {
        "auto": "",
        "crashes": "it crashed with signal 10; its last line was: an illegal instruction",
        "refused": "it is refused",
        "works": "",
    }
    assert len({(curve.at, curve.checkpoint, curve.libraries) for curve in curves}) == 1


@pytest.mark.parametrize(("cut_short", "is_trusted"), [("auto", False), ("works", True)])
def test_no_rival_beats_a_default_whose_tuning_was_cut_short(race, cut_short, is_trusted):
    """The reason is stored as the rival's problem, which earlier releases obey too."""
    default, refused, rival = race(f"{cut_short} is cut short", "refused", "works")
    assert (default.problem, refused.problem) == ("", "it is refused")
    assert rival.problem == ("" if is_trusted else DEFAULT_UNTUNED)


def test_a_backend_that_hangs_loses_and_is_ended_with_all_that_it_started(race, hung):
    assert race("model", "hangs")[1].problem.startswith("it did not finish in")
    assert not still_running(hung)


def test_a_build_that_runs_out_of_time_is_no_loss_and_the_next_run_tries_only_that(
    race, hung, tmp_path, caplog
):
    assert [bool(each.tokens) for each in race("model", "works", "builds")] == [True, True, False]
    assert race.unjudged == {"builds"} and "because it was still building" in caplog.text
    assert not still_running(hung)
    (tmp_path / "built").touch()
    assert [each.problem for each in race("model", "works", "builds")] == ["", "", ""]
    race("model", "works", "builds")
    tried = "auto works builds", "auto builds", "auto works builds"
    assert (tmp_path / "tried").read_text().strip() == " ".join(tried)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_an_interrupted_race_leaves_nothing_running_and_keeps_its_curves(race, tmp_path, name):
    def tune():
        # A test run in the background or under `nohup` inherits these two signals as ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        stop_as_on_ctrl_c()
        with contextlib.suppress(KeyboardInterrupt):
            race("model", "works", "refused", "builds")

    process, noted = multiprocessing.get_context("fork").Process(target=tune), tmp_path / "pids"
    process.start()
    while process.is_alive() and not (noted.exists() and noted.read_text()):
        time.sleep(0.02)
    os.kill(process.pid, signal.Signals[name])
    process.join()
    deadline = Deadline.after(30)
    while still_running(noted) and not deadline.passed:
        time.sleep(0.02)
    assert not still_running(noted)
    assert not backend_races(read_cache(tmp_path / "cache")), "no server goes by half a race"

    (tmp_path / "built").touch()
    race("model", "works", "refused", "builds")
    assert (tmp_path / "tried").read_text().split()[4:] == ["auto", "builds"]
    (saved,) = backend_races(read_cache(tmp_path / "cache"))
    assert {*saved} == {*race.curves} and len(saved) == 4


def test_a_trial_that_cannot_write_its_outcome_costs_only_itself(race):
    _, lost, rival = race("model", "fills the disk", "works")
    assert "No space left on device" in lost.problem and not rival.problem


KILLED = "os.kill(os.getpid(), signal.SIGKILL)"
LONG_ERROR = f"OutOfMemoryError: {'many words ' * 60}and the cause"
RAISES = f"result = {LONG_ERROR!r}"


@pytest.mark.parametrize("fate", [KILLED, RAISES], ids=["killed", "raises"])
def test_a_failed_trial_erases_no_good_race_and_the_next_run_tries_only_it(
    race, monkeypatch, tmp_path, caplog, fate
):
    good = race("model", "works", "works too")
    monkeypatch.setenv("FATE", fate)
    assert race("model", "works", "works too") == good and race.unjudged == {"works"}
    assert [{*each} for each in backend_races(read_cache(tmp_path / "cache"))] == [{*good}]
    (named,) = re.findall(r"works has not raced.* its log is (.*)", caplog.text)
    assert "the first line of its log" in Path(named).read_text()
    assert (LONG_ERROR if fate == RAISES else "killed by signal 9") in caplog.text

    monkeypatch.delenv("FATE")
    (tmp_path / "tried").unlink()
    assert race("model", "works", "works too")[0].at > good[0].at and not race.unjudged
    assert (tmp_path / "tried").read_text().split() == ["auto", "works"]


def test_a_default_whose_tuning_was_cut_short_erases_no_good_race(race):
    good = race("model", "works")
    assert race("auto is cut short", "works") == good and race.unjudged == {"works"}


def test_tune_exits_with_1_after_a_kill_and_a_merge_keeps_the_good_race_either_way(
    run, cache, monkeypatch, tmp_path
):
    monkeypatch.setattr(trials, "COMMAND", [sys.executable, "-c", TRIAL, "works"])
    monkeypatch.setattr(installed, "choose_engine", lambda asked: known_engines()["vllm"])
    # The command would leave its handlers in this process, where later tests would meet them.
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    monkeypatch.setenv("FATE", KILLED)
    ended = run("tune", "--", "vllm", "serve", ROOT / "benchmarks/models/qwen3-30b-a3b")
    assert "is not complete" in ended.out and "run the same command to resume" in ended.error

    good = [curve(), curve("works", 0.5)]
    (backup := tmp_path / "backup").write_bytes(Cache(good).to_bytes())
    (killed := tmp_path / "killed").write_bytes(cache.read_bytes())
    for source, target in ((backup, cache), (killed, backup), (killed, cache)):
        assert not run("cache", "merge", source, "--cache", target).error
        (kept,) = backend_races(read_cache(target))
        assert [each.nanoseconds for each in kept] == [each.nanoseconds for each in good]


def test_a_log_that_cannot_be_kept_costs_no_race(race, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "cache.trials").touch()
    assert len(race("model", "refused")) == 2 and "its log could not be kept" in caplog.text


def test_a_trial_reports_every_line_of_an_error_and_logs_its_traceback(
    monkeypatch, tmp_path, capsys
):
    def building(job):
        raise ValueError("1 validation error\n  the cause")

    monkeypatch.setattr(ahead, "building", building)
    monkeypatch.setattr(trial.log, "logger", logging.Logger("of the trial"))
    monkeypatch.setattr(sys, "argv", ["trial", str(tmp_path)])
    (tmp_path / trial.TASK).write_bytes(pickle.dumps(trial.Task(None, [])))
    trial.main()
    result = pickle.loads((tmp_path / trial.OUTCOME).read_bytes())
    assert result == "ValueError: 1 validation error the cause"
    assert "in building" in capsys.readouterr().err


def test_a_new_race_replaces_one_from_a_clock_that_was_ahead(race, tmp_path):
    future = [curve(name, at=time.time() + 3600) for name in ("auto", "works")]
    update_cache(tmp_path / "cache", Cache(future))
    assert [race("model", "works")] == backend_races(read_cache(tmp_path / "cache"))


def test_the_long_build_of_cutlass_is_announced_before_it_begins(race, caplog):
    caplog.set_level(logging.INFO)
    race("model", "flashinfer_cutlass")
    assert caplog.text.index("flashinfer-jit-cache") < caplog.text.index("backend flashinfer_cut")


def test_a_race_whose_default_fails_is_an_error(race):
    with pytest.raises(UnsupportedError, match=r"be timed: it crashed.*its log is .*auto-"):
        race("broken", "works")


def test_a_backends_output_may_round_differently_but_not_differ():
    default = [torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).bfloat16()]
    assert why_wrong([default[0] * 1.01], default, "") == ""
    assert "differs" in why_wrong([default[0] * 1.1], default, "")
    assert [bool(why_wrong([default[0] * 1.14], default, w)) for w in ("fp8", "nvfp4")] == [1, 0]
    assert "cannot be checked" in why_wrong([default[0] * 0], [default[0] * 0], "")


def test_a_backends_output_is_checked_without_our_kernels_in_front_of_it():
    group, front = Simulated(), Front(winners={1: WINNER})
    group.layers, group.largest_batch = [SimpleNamespace(front=front)], 1
    contestant = SimpleNamespace(layers=[lambda *inputs: torch.tensor(len(front.winners))])
    assert outputs_of(group, contestant) == [0] and front.winners == {1: WINNER}


def layer(hidden=64, width=48, *, transposed=False, up_first=False, extra=False):
    module = torch.nn.Module()
    sizes = {"w13_weight": (3, 2 * width, hidden), "w2_weight": (3, hidden, width)}
    sizes |= {"w13_weight_scale": (3, 2), "w13_bias": (3, 2 * width), "w2_bias": (3, hidden)}
    for name, size in ({"w13_extra": (3, 5)} if extra else {}).items() | sizes.items():
        flipped = transposed and len(size) == 3
        weight = torch.nn.Parameter(torch.empty(size).mT if flipped else torch.empty(size), False)
        weight.is_transposed = flipped
        module.register_parameter(name, weight)
    fill(module, 64, torch.device("cpu"), layout=Layout(64, 96, up_first=up_first))
    return module


def test_every_backend_gets_the_same_checkpoint_in_its_own_layout():
    plain, other = layer(), layer(128, 64, transposed=True, up_first=True, extra=True)
    gate, up = plain.w13_weight.chunk(2, dim=1)
    assert gate.all() and not gate.equal(up)
    pad = torch.nn.functional.pad
    assert other.w13_weight.mT.equal(torch.cat([pad(h, (0, 64, 0, 16)) for h in (up, gate)], dim=1))
    assert other.w2_weight.mT.equal(pad(plain.w2_weight, (0, 16, 0, 64)))
    assert other.w13_bias[:, 64:112].equal(plain.w13_bias[:, :48])
    assert other.w2_bias.equal(pad(plain.w2_bias, (0, 64)))
    assert other.w13_weight_scale.equal(plain.w13_weight_scale.flip(1))


def test_padded_and_refined_fp8_blocks_get_the_same_scales():
    def scales(width, block):
        module, fp8 = torch.nn.Module(), {"dtype": torch.float8_e4m3fn}
        for name, size in (("w13_weight", (2, 2 * width, 128)), ("w2_weight", (2, 128, width))):
            blocks = torch.empty(2, size[1] // block, size[2] // block)
            setattr(module, name, torch.nn.Parameter(torch.empty(size, **fp8), False))
            setattr(module, f"{name}_scale_inv", torch.nn.Parameter(blocks, False))
        fill(module, 128, torch.device("cpu"), layout=Layout(128, 2 * 192))
        by_row = module.w13_weight_scale_inv[..., 0].repeat_interleave(block, dim=1)
        return by_row.unflatten(1, (2, width))[..., :192]

    assert scales(256, 128).equal(scales(192, 64)) and len(scales(192, 64).unique()) == 4


def test_flashinfer_tunes_the_observed_token_counts_first_and_then_the_largest():
    buckets, traffic = [1, 8, 256, 512, 4096], {7: Load(900, 7), 300: Load(5, 300)}
    assert by_urgency(buckets, MIXTRAL, traffic) == [8, 512, 4096, 256, 1]
    assert by_urgency(buckets, MIXTRAL, traffic, only=[200, 9000]) == [4096, 256]

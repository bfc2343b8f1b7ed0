"""How a backend race deals with its trials, and what it gives each of them."""

import sys
import time
from pathlib import Path

import pytest
import torch

from moe_autotune.backends import trials
from moe_autotune.backends.ahead import Job
from moe_autotune.backends.backend_curve import why_wrong
from moe_autotune.backends.rule import DEFAULT_UNTUNED
from moe_autotune.backends.tactic_tuning import by_urgency
from moe_autotune.errors import UnsupportedError
from moe_autotune.offline.plugin import Target
from moe_autotune.offline.random_weights import Layout, fill
from moe_autotune.policy.traffic import Load
from moe_autotune.server import unwatched
from moe_autotune.settings import Settings
from tests import ROOT
from tests.samples import MIXTRAL

TRIAL = f"""
import os, pickle, subprocess, sys, time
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
    os.kill(os.getpid(), 9)
if name == "hangs":
    open(job.target.model, "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)
pickle.dump("it is refused" if name == "refused" else result, open(OUTCOME, "wb"))
"""
"""A trial in which each backend does what its name says. The engine tests run the real one."""


def race(monkeypatch, model, *rivals):
    monkeypatch.setattr(trials, "COMMAND", [sys.executable, "-c", TRIAL, *rivals])
    job = Job("vllm", Target(str(model), 1, 1, "", "best", False), Settings(Path(), 0.01), (), None)
    return [outcome.curve for outcome in trials.race_backends(job, unwatched)]


def test_a_backend_that_crashes_or_is_refused_loses_and_the_others_go_on(monkeypatch):
    curves = race(monkeypatch, "model", "crashes", "refused", "twin", "works")
    assert {curve.backend: curve.problem for curve in curves} == {
        "auto": "",
        "crashes": "it crashed with signal 9; its last line was: an illegal instruction",
        "refused": "it is refused",
        "works": "",
    }
    assert len({(curve.at, curve.checkpoint, curve.libraries) for curve in curves}) == 1


@pytest.mark.parametrize(("cut_short", "is_trusted"), [("auto", False), ("works", True)])
def test_no_rival_beats_a_default_whose_tuning_was_cut_short(monkeypatch, cut_short, is_trusted):
    """The reason is stored as the rival's problem, which earlier releases obey too."""
    default, refused, rival = race(monkeypatch, f"{cut_short} is cut short", "refused", "works")
    assert (default.problem, refused.problem) == ("", "it is refused")
    assert rival.problem == ("" if is_trusted else DEFAULT_UNTUNED)


def test_a_backend_that_hangs_is_ended_with_all_that_it_started(monkeypatch, tmp_path):
    lines, noted = trials._lines, tmp_path / "pid"

    def until_it_hangs(process, output, deadline):
        """The time is up once the trial has hung, however slowly this host starts it."""
        while process.poll() is None and not (noted.exists() and noted.read_text()):
            time.sleep(0.02)
        return lines(process, output, deadline)

    monkeypatch.setattr(trials, "_lines", until_it_hangs)
    monkeypatch.setattr(trials, "LEAST_BUILD_S", 0)
    _, hung = race(monkeypatch, noted, "hangs")
    assert hung.problem.startswith("it did not finish in")
    state = Path(f"/proc/{noted.read_text()}/cmdline")
    time.sleep(0.2)
    assert not state.exists() or not state.read_text()


def test_a_race_whose_default_fails_is_an_error(monkeypatch):
    with pytest.raises(UnsupportedError, match="own backend could not be timed: it crashed"):
        race(monkeypatch, "broken", "works")


def test_a_backends_output_may_round_differently_but_not_differ():
    default = [torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).bfloat16()]
    assert why_wrong([default[0] * 1.01], default, "") == ""
    assert "differs" in why_wrong([default[0] * 1.1], default, "")
    assert [bool(why_wrong([default[0] * 1.14], default, w)) for w in ("fp8", "nvfp4")] == [1, 0]
    assert "cannot be checked" in why_wrong([default[0] * 0], [default[0] * 0], "")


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

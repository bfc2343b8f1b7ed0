"""That `show` and the log of a start explain themselves, and that `show` scales."""

import dataclasses
import json
import logging
import time

import pytest

from moe_autotune.records import (
    INTERPRETER_DEVICE,
    BackendCurve,
    ModelName,
    StepCount,
    Traffic,
    TunedTactic,
)
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.store import cache as contents
from moe_autotune.warmup import next_start
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from tests.core.simulated import SHAPE, Simulated, use_clock
from tests.samples import ENVIRONMENT, KERNELS, MIXTRAL, NOW, decision, measurement


def words(run, records):
    return " ".join(run("show", records=records).out.split())


def race(environment=ENVIRONMENT):
    def curve(backend, *nanoseconds, **others):
        times = {"tokens": (1, 16384)[: len(nanoseconds)], "nanoseconds": nanoseconds}
        others["kernel"] = KERNELS.get(backend, "")
        others |= {"memory_tokens": (1, 16384), "memory_kib": (0, 0), "own_kernels": True}
        return BackendCurve(environment, MIXTRAL, "model", "libs", backend, NOW, **times, **others)

    return [curve("auto", 200, 400), curve("triton", 100, 200), curve("x", problem="it crashed")]


def test_traffic_has_headings_and_its_models_name(run):
    counts = StepCount(1, 1, 30), StepCount(4, 4, 10)
    records = [Traffic(MIXTRAL, "default", "w", 1, counts, time.time())]
    out = words(run, [*records, ModelName(MIXTRAL, "mixtral", NOW)])
    assert f"on mixtral [{MIXTRAL}]" in out
    assert out.endswith("tokens steps % of steps 1 30 75.0 4 10 25.0")


def test_backend_races_are_listed_with_their_choice(run):
    out = words(run, race())
    assert "auto 1.00x 0 not chosen: triton is faster triton 2.00x 0 chosen; pass" in out
    assert "x n/a 0 not chosen: it crashed" in out
    (shown,) = json.loads(run("show", "--json").out)["backend_races"]
    assert shown["chosen"] == "triton" and shown["backends"][1]["gain"] == pytest.approx(2)


def test_a_backend_race_on_the_interpreter_shows_no_gain(run):
    assert "2.00x" not in words(
        run, race(dataclasses.replace(ENVIRONMENT, device=INTERPRETER_DEVICE))
    )
    assert json.loads(run("show", "--json").out)["backend_races"][0]["backends"][1]["gain"] is None


def test_tactics_are_counted(run):
    tactics = [TunedTactic(ENVIRONMENT, MIXTRAL, "{}", op, "[1]", NOW) for op in "ab"]
    assert "2 FlashInfer tactics" in words(run, tactics)
    assert json.loads(run("show", "--json").out)["tactics"] == 2


def test_show_decodes_a_record_once_and_lists_the_journal_once(run, monkeypatch):
    def counted(module, name):
        calls, real = [], getattr(module, name)
        monkeypatch.setattr(module, name, lambda *call: calls.append(call) or real(*call))
        return calls

    places = [dataclasses.replace(ENVIRONMENT, engine_version=str(n)) for n in range(50)]
    records = [make(environment=where) for where in places for make in (decision, measurement)]
    decoded, listed = counted(contents, "decode"), counted(next_start, "Deaths")
    assert words(run, records).count("1 latency rows") == 50
    assert (len(decoded), len(listed)) == (50 + 50 + 3, 1), "decisions and their shared values"


@pytest.mark.parametrize(
    ("engine", "place", "is_said"),
    [
        ("vllm", "elsewhere", True),
        ("vllm", "bundled", False),
        ("vllm", "own", False),
        ("sglang", "own/configs/triton_3_8_0", False),
    ],
)
def test_the_log_says_when_winners_replace_the_engines_default(
    cache, tmp_path, monkeypatch, caplog, engine, place, is_said
):
    use_clock(monkeypatch)
    caplog.set_level(logging.INFO)
    layer = Simulated(2)
    layer.environment = dataclasses.replace(layer.environment, engine=engine)
    layer.config_file = lambda: "E=16,block_shape=[128,128].json"
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / layer.config_file()).write_text("{}")
    for variable in ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "own"))
    server = Server(config_folders=[tmp_path / "bundled"])
    for mode, expected in ((Mode.USE, False), (Mode.TUNE, is_said)):
        warm_up(lambda: [layer], server, Settings(cache, mode=mode), Ranks())
        assert (f'MoE config" is out of date for [{SHAPE}]' in caplog.text) == expected

"""`ab -- COMMAND`, with a mock server in the engine's place."""

import dataclasses
import json
import stat
import sys
import time
from pathlib import Path

import pytest

from moe_autotune.backends.forecast import installed_libraries
from moe_autotune.commands import serving
from moe_autotune.families import own_families
from moe_autotune.families.base import H100
from moe_autotune.offline.flags import Flags
from moe_autotune.records import OWN_KERNELS, StepCount, Traffic
from moe_autotune.store.cache import Cache
from moe_autotune.store.journal import Journal
from moe_autotune_vllm.flags import OPTIONS
from tests import ROOT
from tests.core.ab_command import ab  # noqa: F401
from tests.samples import ENVIRONMENT, MIXTRAL, candidate, curve, decision

# ruff: noqa: F811

MODEL = ROOT / "benchmarks/models/mixtral-8x7b"
RIGHT = (0, 3, 4)
"""The exit codes for a right B. Two mocks that take no time may seem faster or slower."""
PROGRAM = f"""#!{sys.executable} -S
import pathlib, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import mock_server
mock_server.as_engine(pathlib.Path(__file__).parent)
"""


class Engines:
    """Both engines, as far as `ab` can tell, and a cache with a winner for each."""

    def __init__(self, folder, cache):
        self.folder, self.cache = folder, cache
        for name in ("vllm", "sglang"):
            (package := folder / "site" / name).mkdir(parents=True)
            (package / "__init__.py").touch()
            (about := package.with_name(f"{name}-0.35.0.dist-info")).mkdir()
            (about / "METADATA").write_text(f"Name: {name}\nVersion: 0.35.0\n")
            (folder / name).write_text(PROGRAM)
            (folder / name).chmod(0o700)
        self.vllm = ["--", folder / "vllm", "serve", MODEL]
        self.sglang = ["--", folder / "sglang", "serve", MODEL, "--tp", 1]
        self.plan()
        self.save()

    def save(self, *records):
        places = ENVIRONMENT, dataclasses.replace(ENVIRONMENT, engine="sglang")
        winners = [decision(environment=each) for each in places]
        self.cache.write_bytes(Cache([*winners, *records]).to_bytes())

    def plan(self, plans=None):
        """`plans` say how each start behaves, by its number from 1 or under "all"."""
        (self.folder / "plan.json").write_text(json.dumps(plans or {}))

    @property
    def starts(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("start-*.json"))]


@pytest.fixture
def engines(tmp_path, monkeypatch):
    made = Engines(tmp_path / "engines", tmp_path / "cache")
    monkeypatch.syspath_prepend(made.folder / "site")
    return made


def test_a_b_that_is_wrong_only_in_its_second_start_is_wrong(ab, engines):
    engines.plan({3: {"behaviour": {"fault": "!!!!"}}})
    ended = ab(*engines.vllm)
    assert ended.code == 5 and "in run 3," in ended.found["faults"][0]


@pytest.mark.parametrize("is_named_by_a_flag", [False, True])
def test_each_b_gets_a_fresh_copy_of_the_cache_and_its_journal(ab, engines, is_named_by_a_flag):
    journal = Journal(engines.cache, ENVIRONMENT, MIXTRAL)
    with journal.begin(candidate(n=32)) as dead:
        pass
    before = engines.cache.read_bytes()
    flags = ["--moe-autotune-cache", engines.cache] * is_named_by_a_flag
    with journal.on_record(candidate(n=256)):
        assert ab(*engines.sglang, *flags).code in RIGHT
    assert engines.cache.read_bytes() == before and not Path(f"{engines.cache}.traffic").exists()
    assert [each["variables"]["MOE_AUTOTUNE"] for each in engines.starts] == [*"0110"]
    for b in engines.starts[1:3]:
        assert b["cache"] == before.hex() and b["journal"] == [Path(dead.name).name]
        assert b["variables"]["MOE_AUTOTUNE_MODE"] == "use"


def test_the_concurrency_is_that_of_the_workloads_traffic(ab, engines):
    counts, now = (StepCount(2, 2, 5000), StepCount(4, 4, 5000)), time.time()
    engines.save(Traffic(MIXTRAL, "chat", "a writer", int(now // 86400), counts, now))
    found = ab("--workload", "chat", "--output-tokens", 2, *engines.vllm, concurrency=()).found
    assert [each["concurrency"] for each in found["loads"]] == [2, 4]


@pytest.mark.parametrize(
    ("plans", "cause"),
    [
        ({1: {"has_plugin": True}}, "A has the plugin on"),
        ({2: {"above_zero": []}}, "B serves exactly what A does"),
        ({2: {"layers": [{}, {"reason": "winners not installed"}]}}, "'winners not installed'"),
        ({2: {"layers": [{"mode": "tune"}]}}, "its mode is tune"),
        ({2: {"above_zero": ["buckets_tuned", "ranks_differing"]}}, "its ranks serve different"),
        ({3: {"digest": "4567"}}, "B serves other configs than before"),
        ({1: {"dies": True}}, "1-A-server.log ends with: CUDA is out of memory"),
        ({2: {"behaviour": {"fault": "cut off"}}}, "2-B-server.log"),
    ],
)
def test_a_side_that_is_not_what_it_should_be_is_an_error(ab, engines, plans, cause):
    engines.plan(plans)
    assert cause in ab(*engines.vllm).error


def test_b_may_leave_the_backend_untuned_if_our_kernels_serve(ab, engines):
    engines.plan({"all": {"layers": [{"reason": "unsupported"}, {"reason": "no decision"}, {}]}})
    assert ab(*engines.vllm).code in RIGHT


def test_our_kernels_count_though_the_default_backend_has_won_and_has_no_winner(ab, engines):
    ours = dataclasses.replace(ENVIRONMENT, kernel_hash=f"{ENVIRONMENT.kernel_hash}+{OWN_KERNELS}")
    winner = own_families(MIXTRAL, H100).members[0].widest()[0]
    race = [
        curve(libraries=installed_libraries()),
        curve("triton", 2, libraries=installed_libraries()),
    ]
    engines.plan({1: {"dies": True}})
    engines.cache.write_bytes(Cache(race).to_bytes())
    assert "B would serve exactly what A does" in ab(*engines.vllm).error
    engines.cache.write_bytes(
        Cache([*race, decision(1, environment=ours, winner=winner)]).to_bytes()
    )
    assert "the server did not start" in ab(*engines.vllm).error


def test_b_gets_the_flag_that_tune_prints_and_may_differ_in_nothing_else(ab, engines):
    race = [
        curve(name, ms, libraries=installed_libraries())
        for name, ms in (("auto", 1), ("triton", 0.5))
    ]
    engines.cache.write_bytes(Cache(race).to_bytes())
    engines.plan({"all": {"above_zero": []}, 3: {"dies": True}})
    assert "3-B-server.log" in ab(*engines.vllm).error
    a, b, _ = (" ".join(start["arguments"]) for start in engines.starts)
    assert "--moe-backend" not in a and "--moe-backend triton" in b
    assert "B would serve exactly" in ab(*engines.vllm, "--load-format", "sharded_state").error


def test_an_untuned_server_is_refused_with_a_line_that_has_no_secret(ab, engines):
    engines.cache.unlink()
    error = ab(*engines.vllm, "--api-key", "hush").error
    assert "B would serve exactly what A does" in error and error.endswith(':?}"')


def test_only_an_interrupted_comparison_goes_on_and_from_a_whole_pair(ab, engines, monkeypatch):
    engines.plan({4: {"dies": True}})
    assert ab(*engines.vllm).code == 1
    monkeypatch.setenv("SSH_TTY", "another terminal")
    ended = ab(*engines.vllm)
    assert "going on after 2 runs" in ended.err and len(engines.starts) == 6
    assert [run["side"] for run in ended.found["runs"]] == [*"ABBA"]
    engines.plan({7: {"dies": True}})
    ended = ab(*engines.vllm)
    assert "run 1 of 4" in ended.err and "earlier-1" in ended.err


@pytest.mark.parametrize(
    "change", ["CUDA_VISIBLE_DEVICES", "a file that the command names", "what B serves", "the load"]
)
def test_a_changed_comparison_begins_anew(ab, engines, monkeypatch, tmp_path, change):
    (config := tmp_path / "config.yaml").write_text("max-num-seqs: 8")
    engines.plan({3: {"dies": True}, 4: {"dies": True}})
    command = [*engines.vllm, "--config", config]
    ab(*command)
    {
        "CUDA_VISIBLE_DEVICES": lambda: monkeypatch.setenv(change, "7"),
        "a file that the command names": lambda: config.write_text("max-num-seqs: 9"),
        "what B serves": lambda: engines.save(decision(1, winner=candidate(n=32))),
        "the load": lambda: command.insert(0, "--requests=3"),
    }[change]()
    ended = ab(*command)
    assert f"because of a change in {change};" in ended.err and "run 1 of 4" in ended.err
    assert len(json.loads((tmp_path / "ab/earlier-1/runs.json").read_text())["runs"]) == 2


def test_a_started_server_gets_its_own_key_and_its_log_is_private(
    ab, engines, monkeypatch, tmp_path
):
    monkeypatch.setenv("OPENAI_API_KEY", "for another server")
    monkeypatch.setattr(serving, "PROGRESS_S", 0)
    (tmp_path / "ab").mkdir(mode=0o755)
    engines.plan({"all": {"behaviour": {"key": "hush"}, "start_s": 0.3}, 3: {"dies": True}})
    ended = ab(*engines.sglang, "--api-key", "hush")
    assert "run 3 of 4" in ended.err and "has been starting for" in ended.err
    assert "hush" not in ended.err + ended.error + (tmp_path / "ab/runs.json").read_text()
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "ab").iterdir()} == {0o600}


def test_a_secret_at_the_end_of_a_quoted_line_is_not_shown_in_part(ab, engines):
    engines.plan({1: {"dies": True, "last_words": f"{'.' * 290} hush-hush-hush"}})
    assert ab(*engines.vllm, "--hf-token", "hush-hush-hush").error.endswith(". ***")


def test_vllms_own_flag_for_our_settings_is_overridden_and_keeps_its_other_fields(ab, engines):
    config = {
        "other": 1,
        "moe_autotune": {"cache": str(engines.cache), "mode": "tune", "budget": 9},
    }
    engines.plan({2: {"dies": True}})
    ab(*engines.vllm, "--additional-config", json.dumps(config))
    b = engines.starts[1]
    ours = {"cache": b["variables"]["MOE_AUTOTUNE_CACHE"], "mode": "use", "budget": 9}
    added = Flags(b["arguments"][4:], OPTIONS).json("--additional-config")
    assert added == {"other": 1, "moe_autotune": ours} and ours["cache"] != str(engines.cache)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--uds server.sock"),
        ("vllm", "--ssl-certfile a.pem"),
        ("vllm", "--headless"),
        ("vllm", "--grpc"),
        ("vllm", "--skip-tokenizer-init"),
        ("vllm", "--max-logprobs 0"),
        ("vllm", "--nnodes 2"),
        ("vllm", "--data-parallel-size-local 1 -dp 2"),
        ("sglang", "--ssl-keyfile a.pem"),
        ("sglang", "--grpc-mode"),
        ("sglang", "--nnodes 2"),
        ("sglang", "--disaggregation-mode decode"),
    ],
)
def test_what_cannot_work_is_refused_before_a_start(ab, engines, engine, flags):
    error = ab(*getattr(engines, engine), *flags.split()).error
    assert f"cannot compare a server with {flags.split()[0]}," in error and not engines.starts


def test_a_wrapper_does_not_override_what_each_side_is_given(ab, engines):
    engines.plan({2: {"dies": True}})
    given = "MOE_AUTOTUNE=1", f"MOE_AUTOTUNE_CACHE={engines.cache}"
    ab("--", "nice", "/usr/bin/env", *given, *engines.vllm[1:])
    a, b = (start["variables"] for start in engines.starts)
    assert a["MOE_AUTOTUNE"] == "0" and b["MOE_AUTOTUNE_CACHE"] != str(engines.cache)

"""The cache, the settings and the metrics of commit c253738 still work in a server.

Every expectation here is written out from that commit, and additions are allowed.
"""

import argparse
import json
import logging
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import moe_autotune
from tests.core import inside
from tests.core.release import (  # noqa: F401
    CACHE,
    VLLM_FILE,
    WRITTEN_AT,
    assert_has,
    command,
    entry_point,
    folder,
    knobs,
    tables,
)
from tests.core.simulated import use_clock

# ruff: noqa: F811

RECORDS = {"decisions": 10, "rejections": 2, "measurements": 20, "workloads": 3, "routings": 3}
RECORDS |= {"tables": 3, "starts": 3, "models": 2, "stock_ranges": 3}
RECORDS |= {"imported_configs": 5, "imported_workloads": 1}
GIVEN = {"cache": "/a/cache", "budget": "5", "mode": "use", "workload": "decode", "routing": "1"}
CHOSEN = {"cache": Path("/a/cache"), "budget_s": 5, "mode": "use", "workload": "decode"}
CHOSEN |= {"routing": True}
YEAR_S = 365 * 86_400


@pytest.fixture(autouse=True)
def _simulate(monkeypatch, caplog):
    use_clock(monkeypatch)
    caplog.set_level(logging.INFO)


def test_every_record_of_the_released_cache_is_read_and_written_back_the_same():
    released = tables(CACHE)
    assert_has({name: len(table) for name, table in released.items()}, RECORDS)
    Path("again").write_bytes(inside.rewritten(CACHE.read_bytes()))
    assert_has(tables("again"), released)


@pytest.mark.parametrize("age_s", [3600, YEAR_S], ids=["fresh", "after its traffic has expired"])
def test_a_start_serves_the_released_winners_with_no_race(monkeypatch, caplog, age_s):
    monkeypatch.setattr(time, "time", lambda: WRITTEN_AT + age_s)
    inside.start(layer := inside.MarlinLayer(16))
    assert layer.timed == []
    served = {tokens: dict(winner.up) for tokens, winner in layer.winners.items()}
    assert served == {tokens: {"block_size_m": 8} for tokens in range(1, 17)}
    assert "91a7caea70b8" in caplog.text
    assert tables("cache.msgpack")["decisions"] == tables(CACHE)["decisions"]


def test_mode_use_serves_the_released_triton_winners_under_the_same_digest(monkeypatch, caplog):
    monkeypatch.setenv("MOE_AUTOTUNE_MODE", "use")
    inside.start(layer := inside.TritonLayer(128))
    assert layer.timed == []
    served = {tokens: (dict(w.up), dict(w.down)) for tokens, w in layer.winners.items()}
    assert served == {
        **dict.fromkeys(range(12, 23), (knobs(n=128), knobs(n=128))),
        **dict.fromkeys(range(46, 91), (knobs(m=64, n=256), knobs(m=64, n=32))),
    }
    assert "9be229169e1c" in caplog.text


def test_an_entry_of_the_released_crash_journal_still_bars_its_candidate(command):
    def exported():
        command("export --format vllm -o out")
        return json.loads(Path("out", VLLM_FILE).read_text()).values()

    assert knobs(n=128) | {"SPLIT_K": 1} in exported()
    suspect = {"family": "triton", "up": knobs(n=128), "down": knobs(n=128)}
    entry = Path("cache.msgpack.journal/f2689891e401d39a-77e7a0f5eabb64a0-0123456789ab.json")
    entry.parent.mkdir()
    entry.write_text(json.dumps({"candidate": suspect, "at": WRITTEN_AT, "device_fault": False}))
    assert knobs(n=128) | {"SPLIT_K": 1} not in exported()


def test_the_metrics_keep_their_names_and_labels(monkeypatch, tmp_path):
    published = {}

    class Gauge:
        def __init__(self, name, documentation, labelnames=(), **options):
            self.name, self.given = name, {}

        def labels(self, **labels):
            self.given = labels
            return self

        def set(self, value):
            published[self.name] = self.given | {"value": value}

        inc = set

    monkeypatch.setitem(
        sys.modules, "prometheus_client", SimpleNamespace(Gauge=Gauge, Counter=Gauge)
    )
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    monkeypatch.setenv("MOE_AUTOTUNE_MODE", "use")
    inside.report_metrics(inside.start(inside.TritonLayer(128)), [16, 16, 16, 1], time.time())
    layer = {"layer": "8 experts, top-2, hidden 4096, intermediate 14336, bfloat16, TP1 EP1"}
    expected = {
        "moe_autotune_table_info": layer | {"digest": "9be229169e1c", "value": 1},
        "moe_autotune_buckets_tuned": layer | {"value": 2},
        "moe_autotune_ranks_differing": layer | {"value": 0},
        "moe_autotune_tuned_step_ratio": layer | {"value": 0.75},
        "moe_autotune_layer_gain_ratio": layer | {"value": 1.4445},
        "moe_autotune_tuning_seconds": {"value": float},
    }
    assert_has(published, expected)


@pytest.fixture
def chosen(monkeypatch):
    """The settings that a plugin has arrived at. What it does to the process is undone."""
    monkeypatch.setattr(inside.LOGGER, "parent", inside.LOGGER.parent)
    monkeypatch.setattr(os, "register_at_fork", lambda **hooks: None)
    monkeypatch.setattr(sys, "argv", ["serve"])
    with mock.patch.dict(os.environ):
        yield inside.watch_settings(monkeypatch)


@pytest.fixture(params=["vllm.general_plugins", "sglang.srt.plugins"])
def register(request):
    return entry_point(request.param)


def test_the_variables_switch_a_plugin_on_and_set_it(register, chosen):
    register()
    assert not any(chosen)
    os.environ.update({f"MOE_AUTOTUNE_{name.upper()}": value for name, value in GIVEN.items()})
    os.environ["MOE_AUTOTUNE"] = "1"
    register()
    assert_has(chosen[-1], CHOSEN)


def test_the_plugin_list_switches_a_plugin_on_with_the_same_defaults(register, chosen, tmp_path):
    del os.environ["MOE_AUTOTUNE_CACHE"]
    os.environ["XDG_CACHE_HOME"] = str(tmp_path)
    os.environ["VLLM_PLUGINS"] = os.environ["SGLANG_PLUGINS"] = "another,moe_autotune"
    register()
    defaults = {"budget_s": 60, "mode": "tune", "workload": "default", "routing": False}
    assert_has(chosen[-1], defaults | {"cache": tmp_path / "moe-autotune/cache.msgpack"})


def test_the_switch_and_the_mode_take_the_same_words(register, chosen):
    def mode_with(**variables):
        os.environ.update(variables)
        register()
        return chosen[-1] and chosen[-1].mode

    os.environ["VLLM_PLUGINS"] = os.environ["SGLANG_PLUGINS"] = "moe_autotune"
    assert [mode_with(MOE_AUTOTUNE=word) for word in ("0", "false", "no", "off")] == [None] * 4
    assert [mode_with(MOE_AUTOTUNE=word) for word in ("1", "True", "yes", "on")] == ["tune"] * 4
    modes = [mode_with(MOE_AUTOTUNE_MODE=word) for word in ("tune", "use", "observe", "off")]
    assert modes == ["tune", "use", "observe", None]


def test_a_bad_variable_stops_the_start(register, chosen):
    os.environ.update(MOE_AUTOTUNE="1", MOE_AUTOTUNE_BUDGET="soon")
    with pytest.raises((moe_autotune.AutotuneError, SystemExit), match="MOE_AUTOTUNE_BUDGET"):
        register()


def test_the_commands_follow_the_workload_variable(command, monkeypatch):
    by_flag = command("export --format shapes --workload decode")
    monkeypatch.setenv("MOE_AUTOTUNE_WORKLOAD", "decode")
    assert command("export --format shapes") == by_flag


def load_in_vllm(value):
    """Call the plugin from a frame like vLLM's, which is where it finds `--additional-config`."""
    config = SimpleNamespace(additional_config={"moe_autotune": value})
    frame = {"__name__": "vllm.engine", "vllm_config": config}
    exec("register()", frame | {"register": entry_point("vllm.general_plugins")})


def test_vllms_additional_config_takes_the_same_keys(chosen):
    load_in_vllm(GIVEN | {"budget": 5, "routing": True})
    assert_has(chosen[-1], CHOSEN)


@pytest.mark.parametrize(("value", "is_on"), [({}, True), (True, True), (False, False)])
def test_vllms_additional_config_switches_the_plugin(chosen, value, is_on):
    load_in_vllm(value)
    assert bool(chosen[-1]) == is_on


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--moe-autotune"], {"mode": "tune"}),
        ([f"--moe-autotune-{name}={value}" for name, value in GIVEN.items()], CHOSEN),
    ],
)
def test_sglang_gets_the_same_flags(chosen, monkeypatch, flags, expected):
    class ServerArgs:
        add_cli_args = staticmethod(lambda parser: None)
        from_cli_args = classmethod(lambda cls, arguments: None)

    inside.stand_in_for_sglang(monkeypatch, ServerArgs)
    sys.argv += flags
    entry_point("sglang.srt.plugins")()
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
    ServerArgs.from_cli_args(parser.parse_args(flags))
    assert_has(chosen[-1], expected)

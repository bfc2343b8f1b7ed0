"""The flags, the modes, and what happens when something is wrong."""

import importlib
import sys
from importlib.metadata import distribution

import pytest

from moe_autotune.errors import CaptureError
from moe_autotune.formats.latency import latency_rows
from moe_autotune.records import Decision, Measurement, Traffic
from moe_autotune.warmup import profile
from tests.engine.engine import NAME, PLAIN_VARIABLES, driver, emulation
from tests.engine.forks import run
from tests.engine.harness import ON, SAVED_S, start

SMALL = {"max_tokens": 2, "prompts": [2]}


@pytest.fixture(scope="module")
def without_plugin(mixtral, tmp_path_factory):
    return start(mixtral, tmp_path_factory.mktemp("off"), {"MOE_AUTOTUNE": "0"}, **SMALL)


def test_off_patches_nothing(mixtral, tmp_path, without_plugin):
    started = start(mixtral, tmp_path, ON | {"MOE_AUTOTUNE_MODE": "off"}, **SMALL)
    assert started.patched == without_plugin.patched == []
    assert started.cache is None


def test_mode_observe_only_counts_and_measures(mixtral, tmp_path, without_plugin):
    variables = ON | {"MOE_AUTOTUNE_MODE": "observe", "MOE_AUTOTUNE_WORKLOAD": "decode"}
    started = start(mixtral, tmp_path, variables, linger_s=SAVED_S, **SMALL)
    assert started.launched() == without_plugin.launched() != {}
    assert started.cache.read(Decision) == []
    measured = {(m.tokens, m.tuned) for m in started.cache.read(Measurement)}
    assert measured == {(1, False), (2, False)}
    assert [w.name for w in started.cache.read(Traffic)] == ["decode"]


def test_bfloat16_is_tuned(mixtral, tmp_path):
    started = start(mixtral, tmp_path, dtype="bfloat16", **SMALL)
    started.assert_serves_its_winners()
    assert {d.shape.dtype for d in started.decisions.values()} == {"bfloat16"}


@pytest.mark.only("vllm")
@pytest.mark.parametrize("forked_late", [False, True])
def test_additional_config_enables_it(mixtral, tmp_path, forked_late):
    """Also in an engine that is forked after its parent loaded the plugins."""
    from vllm.plugins import load_general_plugins

    started = start(
        mixtral,
        tmp_path,
        {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(forked_late))},
        before=load_general_plugins if forked_late else lambda: None,
        additional_config={"moe_autotune": {"cache": str(tmp_path / "cache.msgpack")}},
        **SMALL,
    )
    started.assert_serves_its_winners()


def test_a_bad_variable_stops_the_start_and_is_named(mixtral, tmp_path):
    started = start(mixtral, tmp_path, ON | {"MOE_AUTOTUNE_BUDGET": "soon"}, dies=True)
    assert "MOE_AUTOTUNE_BUDGET='soon'" in started.output.splitlines()[-1]


@pytest.mark.only("vllm")
def test_a_bad_setting_in_additional_config_stops_the_start(mixtral, tmp_path):
    flag = {"moe_autotune": {"mode": "fast"}}
    started = start(mixtral, tmp_path, {}, additional_config=flag, dies=True)
    assert "moe_autotune.mode='fast'" in started.output.splitlines()[-1]


@pytest.mark.only("sglang")
def test_a_bad_flag_stops_the_start_and_is_named(mixtral):
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", mixtral]
    command += ["--host", "127.0.0.1", "--moe-autotune-mode", "fast"]
    exit_code, output = run(command, emulation.environment(PLAIN_VARIABLES))
    assert exit_code == 2
    assert "--moe-autotune-mode: 'fast' must be one of" in output.splitlines()[-1]


def call_it(version):
    importlib.import_module(NAME).__version__ = version
    # The plugin remembers the version, and an earlier test may have read it before this fork.
    vars(importlib.import_module(f"moe_autotune_{NAME}.symbols")).pop("version", None)


def lose_a_hook_point():
    call_it("99.0.0")
    delattr(importlib.import_module(driver.HOOK_POINT[0]), driver.HOOK_POINT[1])


def test_an_unknown_newer_version_is_tuned_if_its_hook_points_are_there(mixtral, tmp_path):
    started = start(mixtral, tmp_path, before=lambda: call_it("99.0.0"), **SMALL)
    started.assert_serves_its_winners()
    assert started.decisions[1].environment.engine_version == "99.0.0"


@pytest.mark.parametrize(
    ("variables", "before", "cause"),
    [
        (ON, lambda: call_it("0.5.9"), "0.5.9 is older than"),
        (ON, lose_a_hook_point, "has no " + ":".join(driver.HOOK_POINT)),
        (ON | {"MOE_AUTOTUNE_CACHE": "/dev/null/c"}, lambda: None, "cannot read the cache /dev/"),
    ],
    ids=["old version", "missing hook point", "unreadable cache"],
)
def test_any_other_problem_is_logged_once_and_serves_stock(
    mixtral, tmp_path, without_plugin, variables, before, cause
):
    started = start(mixtral, tmp_path, variables, before=before, **SMALL)
    (line,) = started.log
    assert line.startswith("not tuned") and cause in line
    assert started.launched() == without_plugin.launched() != {}


def test_another_backend_is_left_alone_but_counted_and_measured(mixtral, tmp_path, without_plugin):
    started = start(mixtral, tmp_path, before=driver.use_another_backend, linger_s=SAVED_S, **SMALL)
    (line,) = started.log
    assert line.startswith("not tuned") and f"`{driver.TRITON_FLAG}` selects" in line
    assert started.launched() == started.launched(serving=False) == without_plugin.launched()
    assert started.decisions == {}
    assert started.counted[0].keys() == {1, 2}
    rows = latency_rows(started.cache.read(Measurement))
    assert [(r.num_tokens, r.kernel_source) for r in rows] == [
        (tokens, driver.OTHER_SOURCE) for tokens in (1, 1, 2, 2)
    ]


@pytest.mark.parametrize(
    ("variables", "options", "cause"),
    [({}, driver.LORA, "LoRA"), (*driver.DETERMINISTIC, "one config for all token counts")],
    ids=["LoRA", "deterministic"],
)
def test_these_modes_stay_on_stock_even_with_a_full_cache(
    mixtral, tmp_path, variables, options, cause
):
    winners = {d.winner.up for d in start(mixtral, tmp_path, **SMALL).decisions.values()}
    started = start(mixtral, tmp_path, ON | variables, **options, **SMALL)
    (line,) = started.log
    assert line.startswith("not tuned") and cause in line
    assert winners and started.launched()
    assert not any(winners & configs for configs in started.launched().values())


def fail_to_capture_latency_rows():
    def fail(*call):
        raise CaptureError("capturing a graph failed")

    profile.profile_latency_ms = fail


def test_a_failed_capture_of_latency_rows_costs_no_winner_and_no_count(mixtral, tmp_path):
    before = fail_to_capture_latency_rows
    started = start(mixtral, tmp_path, before=before, linger_s=SAVED_S, **SMALL)
    started.assert_serves_its_winners()
    assert len(started.lines_with("no more latency rows")) == len(started.counted) == 1


def test_dummy_weights_promote_nothing_and_reject_nothing(mixtral, tmp_path, without_plugin):
    started = start(mixtral, tmp_path, load_format="dummy", **SMALL)
    assert len(started.lines_with("load real weights")) == 1
    assert started.launched() == without_plugin.launched()
    assert started.decisions == {}


def test_emulation_is_not_among_the_installed_entry_points():
    values = {entry.value for entry in distribution("moe-autotune").entry_points}
    assert f"moe_autotune_{NAME}:register" in values
    assert not any("emulation" in value for value in values)

"""A server's life on the engine's CUDA path: a cold start, a cached one, and one without us."""

import csv

import pytest

import moe_autotune
from moe_autotune.policy.buckets import TOKEN_GRID
from tests import ENGINE_NAME
from tests.dry.starts import MAX_TOKENS, PROMPTS, TOPK, start


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("starts")


@pytest.fixture(scope="module")
def cold(folder):
    return start(folder)


@pytest.fixture(scope="module")
def cached(folder, cold):
    return start(folder, {"MOE_AUTOTUNE_MODE": "use"})


@pytest.fixture(scope="module")
def off(folder, cached):
    return start(folder, {"MOE_AUTOTUNE": "0"})


@pytest.fixture(params=["cold", "cached"])
def each(request):
    return request.getfixturevalue(request.param)


def test_a_cold_start_decides_every_count_that_it_planned(cold):
    planned = cold.summary["planned"]
    assert {1, 2, 4, 8, 16, 32, 64, 128, 256} <= set(planned)
    assert cold.summary["decided"] == planned
    assert f"{len(planned)} of {len(planned)} planned token counts are decided" in cold.log


@pytest.mark.only("sglang")
def test_the_engines_first_use_builds_come_before_the_race(cold):
    assert cold.log.startswith("the engine took") and cold.log.count("the engine took") == 1
    assert cold.summary["engine_build_seconds"] > 0


def test_the_captured_graphs_hold_the_winners_kernels(each):
    each.assert_serves_its_decisions()


def test_the_flag_alone_serves_our_kernels_in_graphs_and_in_eager_prefill(each):
    in_graphs, served = each.kernels_served(replayed=True), each.summary["served"]
    assert in_graphs[1] == "decode" and "grouped" in in_graphs.values()
    ours = {t: f"moe_autotune_{name}" for t, name in in_graphs.items() if name != "triton"}
    assert ours.items() <= served.items()
    eager = each.kernels_served(replayed=False)
    assert any(eager[t] == "grouped" and each.decisions[t].tokens != t for t in eager), eager


def test_requests_are_served_with_nothing_compiled(each):
    assert any(note["in_moe_layer"] for note in each.notes.of("compiled")), "it sees compilations"
    assert each.summary["compiled_while_serving"] == 0


def test_no_capture_rule_is_broken(each):
    assert each.notes.of("broke_rule") == []
    assert each.notes.of("ran"), "the device was being read"


def test_a_cached_start_times_nothing(cold, cached):
    assert cached.summary["timings"] == 0 < cold.summary["timings"]
    assert cached.decisions == cold.decisions != {}


def test_the_requests_token_counts_lead_the_next_plan(cold, cached):
    served = {run["rows"] // TOPK for run in cold.gemms_served()}
    assert len(served) == len(PROMPTS) + 1, "a count for each prefill, and one for decoding"
    assert not served <= set(cold.summary["planned"])
    assert set(cached.summary["planned"][: len(served)]) == served


def test_the_kv_cache_is_the_same_size_with_the_plugin_on_and_off(folder, cold, cached, off):
    # vLLM's KV cache is smaller whenever it has just run torch.compile, with or without us.
    raced = start(folder, {"MOE_AUTOTUNE_BUDGET": "25"}) if ENGINE_NAME == "vllm" else cold
    assert raced.summary["timings"] > 0 and off.log == "" and off.summary["planned"] == []
    assert raced.summary["kv_tokens"] == cached.summary["kv_tokens"] == off.summary["kv_tokens"]


def test_tuning_returns_the_memory_that_it_took(each):
    """SGLang sizes its KV cache before we run, and captures graphs in the memory that we leave."""
    assert max(note["kept_bytes"] for note in each.notes.of("warmed_up")) <= 0


def test_the_latency_rows_are_exported(cold, folder):
    moe_autotune.export(folder / "moe_perf.csv", cache=folder / "cache.msgpack")
    rows = list(csv.DictReader((folder / "moe_perf.csv").read_text().splitlines()))
    assert {int(row["num_tokens"]) for row in rows} >= {t for t in TOKEN_GRID if t <= MAX_TOKENS}
    assert all(row["device"].startswith("Dry H100") and float(row["latency"]) > 0 for row in rows)

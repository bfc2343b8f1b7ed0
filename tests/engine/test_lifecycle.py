"""A server's life on the real engine, for Mixtral and for DeepSeek."""

import dataclasses
import shlex
import shutil
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from moe_autotune.commands.export import export_selection
from moe_autotune.commands.selection import Selection
from moe_autotune.formats.latency import latency_rows
from moe_autotune.records import Candidate, Decision, Measurement, Rejection, Traffic
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache
from tests.engine.engine import NAME, driver
from tests.engine.harness import ON, SAVED_S, prompt_of, start
from tests.samples import config

PROMPTS = (8, 16)
LADDER = [1, 2, 4, 8, 16]
ONLY_IN_TRAFFIC = 11


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("mixtral", marks=pytest.mark.xdist_group("mixtral")),
        pytest.param("deepseek", marks=[pytest.mark.xdist_group("deepseek"), pytest.mark.full]),
    ],
)
def model(request, models):
    return models(request.param)


@pytest.fixture(scope="module")
def without_plugin(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("off")
    return start(model, folder, {}, prompts=(*PROMPTS, ONLY_IN_TRAFFIC))


@pytest.fixture(scope="module")
def first_folder(model, tmp_path_factory):
    return tmp_path_factory.mktemp("first")


@pytest.fixture(scope="module")
def first(model, first_folder):
    return start(model, first_folder, prompts=PROMPTS, linger_s=SAVED_S)


@pytest.fixture(scope="module")
def second_folder(first, first_folder, tmp_path_factory):
    return shutil.copytree(first_folder, tmp_path_factory.mktemp("second"), dirs_exist_ok=True)


@pytest.fixture(scope="module")
def second(model, second_folder):
    return start(model, second_folder, prompts=(*PROMPTS, ONLY_IN_TRAFFIC), linger_s=SAVED_S)


def test_installed_but_not_enabled_patches_nothing(without_plugin, first):
    assert without_plugin.patched == []
    assert without_plugin.log == []
    assert without_plugin.cache is None
    assert set(first.patched) >= driver.PATCHED


def test_the_emulated_engine_computes_what_transformers_does(model, without_plugin):
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for length, ours in zip(PROMPTS, without_plugin.logprobs[::3], strict=False):
        theirs = reference(torch.tensor([prompt_of(length)])).logits[0, -1].log_softmax(-1)
        assert ours == pytest.approx(theirs.tolist(), abs=0.02)


def test_a_winner_is_what_reaches_the_launch(first, without_plugin):
    served, stock = first.launched(), without_plugin.launched()
    assert sorted(first.decisions) == LADDER
    assert {tokens for tokens, _ in served} == {1, *PROMPTS}
    for (tokens, gemm), configs in served.items():
        decision = first.decisions[tokens]
        assert configs == {getattr(decision.winner, gemm)}
        assert stock[tokens, gemm] == {getattr(decision.stock, gemm)}
    assert any(configs != stock[key] for key, configs in served.items())
    assert len(first.lines_with("tuned [")) == 1


def test_log_probabilities_match_a_run_without_the_plugin(first, second, without_plugin):
    first.assert_answers_as(without_plugin)
    second.assert_answers_as(without_plugin)


def test_a_second_start_serves_the_same_winners_and_times_nothing(first, second):
    assert second.launched().items() >= first.launched().items()
    assert second.decisions == first.decisions
    assert second.cache.read(Measurement) == first.cache.read(Measurement)
    assert "0 timings and 0 latency rows" in second.lines_with("cached [")[0]
    # All that it launches is one check of each winner against stock, and the engine's own warmup.
    for (tokens, gemm), configs in second.launched(serving=False).items():
        assert configs <= {
            getattr(c, gemm) for d in first.decisions.values() for c in (d.winner, d.stock)
        }, tokens
    assert len(second.launches) < len(first.launches) / 3


def test_steps_are_counted_from_the_end_of_warmup_and_survive_a_kill(first, second):
    (counts,) = first.counted
    assert (counts.keys(), counts[8], counts[16]) == ({1, 8, 16}, 1, 1)
    assert 2 <= counts[1] <= 4  # steps of a count that is already known are saved once a minute
    assert any(ONLY_IN_TRAFFIC in counts for counts in second.counted)


def test_a_count_seen_only_in_traffic_is_tuned_next_and_idling_adds_none(
    model, second, second_folder, tmp_path
):
    shutil.copytree(second_folder, tmp_path, dirs_exist_ok=True)
    third = start(model, tmp_path, linger_s=SAVED_S)
    assert ONLY_IN_TRAFFIC not in second.decisions
    assert third.decisions.keys() - second.decisions.keys() == {ONLY_IN_TRAFFIC}
    assert third.lines_with("tuning [")[0].endswith(f"at tokens {ONLY_IN_TRAFFIC}")
    assert third.cache.read(Traffic) == second.cache.read(Traffic)


def test_latency_rows_cover_both_power_laws_with_what_is_served(first):
    measurements = first.cache.read(Measurement)
    rows = latency_rows(measurements)
    laws = ("power_law_1.01", "power_law_1.2")
    assert [(r.num_tokens, r.distribution) for r in rows] == [(t, d) for t in LADDER for d in laws]
    assert all("interpreter" in row.device and row.latency > 0 for row in rows)
    assert all(m.candidate == first.decisions[m.tokens].winner for m in measurements)


def test_a_fast_wrong_candidate_is_rejected_and_one_that_raises_costs_only_itself(
    model, first, without_plugin, tmp_path
):
    """Every other candidate launches nothing at all, so each is faster than a right one can be."""
    faults = [(decision.stock.up, None) for decision in first.decisions.values()]
    faults += [(first.decisions[1].winner.up, "raise"), ({}, "nothing")]
    run = start(model, tmp_path, prompts=PROMPTS, faults=faults)
    assert {r.reason for r in run.cache.read(Rejection)} == {"its output differs from stock's"}
    # One bucket's stock is right at the others too, and may win there.
    right = {decision.stock for decision in first.decisions.values()}
    assert {decision.winner for decision in run.decisions.values()} <= right
    assert all(each in without_plugin.launched().values() for each in run.launched().values())
    assert len(run.lines_with("its output differs")) == 1
    assert len(run.lines_with("this config is made to fail")) == 1
    run.assert_answers_as(without_plugin)


def test_a_candidate_that_kills_the_process_is_skipped_at_the_next_start(model, first, tmp_path):
    killer = next(d.winner.up for d in first.decisions.values() if not d.stock_won)
    faults = [(killer, "kill")]
    start(model, tmp_path, faults=faults, dies=True)
    run = start(model, tmp_path, prompts=PROMPTS, faults=faults)
    assert sorted(run.decisions) == LADDER
    assert len(run.lines_with("was running when a process died")) == 1
    assert not any(killer in configs for configs in run.launched(serving=False).values())


def test_the_operators_own_config_folder_counts_as_stock(model, first, first_folder, tmp_path):
    shutil.copytree(first_folder, tmp_path, dirs_exist_ok=True)
    shape, theirs = first.decisions[1].shape, config(m=32, n=128, k=128, group=8, stages=2)
    name = f"E={shape.num_experts},N={shape.inter_size},device_name=Triton_interpreter_(CPU).json"
    table = {"1": first.decisions[1].stock.up.to_dict(), "8": theirs.to_dict()}
    variables = ON | driver.own_config_folder(tmp_path, name, table)
    run = start(model, tmp_path, variables, prompts=PROMPTS)
    raced = {d.tokens: d for d in run.cache.read(Decision) if d not in first.decisions.values()}
    assert {tokens: d.stock.up for tokens, d in raced.items()} == {8: theirs, 16: theirs}
    for tokens, decision in raced.items():
        assert run.launched()[tokens, "up"] == {decision.winner.up}


def test_without_the_plugin_the_engine_launches_the_exported_configs(
    model, first, without_plugin, tmp_path
):
    """Stock won at 16 tokens here, where the nearest key of a naive file would be a winner's."""
    cache, path = Cache.from_bytes(first.cache.to_bytes()), tmp_path / "tuned.msgpack"
    lost = first.decisions[16]
    cache.add([dataclasses.replace(lost, winner=lost.stock, at=time.time())])
    notes = export_selection(Selection(path, cache), NAME, tmp_path / "configs of ours", None, "")
    (setting,) = (shlex.split(note)[-1] for note in notes if note.startswith("serve with"))
    run = start(model, tmp_path, dict([setting.split("=", 1)]), prompts=PROMPTS)
    assert run.patched == []
    for gemm in ("up", "down"):
        for tokens in (1, 8):
            decision = first.decisions[tokens]
            winner = decision.winner
            if NAME == "vllm" and winner.up != winner.down:
                winner = decision.unsplit
            assert run.launched()[tokens, gemm] == {getattr(winner, gemm)} != {decision.stock.up}
        assert run.launched()[16, gemm] == without_plugin.launched()[16, gemm]
    run.assert_answers_as(without_plugin)


def test_mode_use_checks_what_the_cache_holds_and_times_nothing(
    model, first, without_plugin, tmp_path
):
    split = Candidate("triton", config(n=128, k=64), config(n=32, k=32, stages=2))
    wrong, nonsense = config(n=32, group=64), config(n=48)
    edited = {
        8: split,
        16: Candidate("triton", wrong, wrong),
        1: Candidate("triton", nonsense, nonsense),
    }
    changes = [
        dataclasses.replace(first.decisions[tokens], winner=winner, at=time.time())
        for tokens, winner in edited.items()
    ]
    update_cache(tmp_path / "cache.msgpack", Cache(changes))
    variables = {driver.PLUGIN_LIST: "moe_autotune", "MOE_AUTOTUNE_MODE": "use"}
    faults = [(wrong, "nothing")]
    run = start(model, tmp_path, variables, prompts=PROMPTS, faults=faults)
    served, stock = run.launched(), without_plugin.launched()
    assert (served[8, "up"], served[8, "down"]) == ({split.up}, {split.down})
    assert (served[1, "up"], served[16, "up"]) == (stock[1, "up"], stock[16, "up"])
    assert not any(nonsense in configs for configs in run.launched(serving=False).values())
    assert set(run.cache.read(Decision)) == set(changes)
    assert run.cache.read(Measurement) == []
    run.assert_answers_as(without_plugin)

"""Ranks, shared experts, draft models and quantized checkpoints, on the real engine."""

import pytest

from moe_autotune.commands.demo.model import write_model
from moe_autotune.formats.latency import latency_rows
from moe_autotune.records import Decision, Measurement
from tests.engine.checkpoints import write_with_fp8_experts
from tests.engine.engine import driver
from tests.engine.harness import SAVED_S, start

SMALL = {"max_tokens": 2, "prompts": [2], "linger_s": SAVED_S}


@pytest.fixture(scope="module")
def deepseek(models):
    return models("deepseek")


@pytest.fixture(scope="module")
def one_rank(deepseek, tmp_path_factory):
    return start(deepseek, tmp_path_factory.mktemp("one"), **SMALL)


def exported(started, *columns):
    rows = latency_rows(started.cache.read(Measurement))
    return {tuple(getattr(row, column) for column in columns) for row in rows}


def global_shape(started):
    return exported(started, "num_experts", "topk", "hidden_size", "inter_size", "moe_dtype")


@pytest.mark.parametrize(
    ("ep", "layout"),
    [(False, (2, 1)), pytest.param(True, (1, 2), marks=pytest.mark.full)],
    ids=["TP", "EP"],
)
def test_two_ranks_serve_the_same_winners_and_export_global_sizes(
    deepseek, one_rank, tmp_path, ep, layout
):
    started = start(deepseek, tmp_path, ranks=2, ep=ep, **SMALL)
    for rank in (0, 1):
        started.assert_serves_its_winners(rank)
        raced = started.launched(serving=False, rank=rank, timed=True, profiled=False)
        assert {tokens for tokens, _ in raced} == {1 + rank}, "each rank races one of two buckets"
    started.assert_answers_as(one_rank)
    assert global_shape(started) == global_shape(one_rank) == {(12, 3, 128, 64, "float16")}
    assert exported(started, "moe_tp_size", "moe_ep_size") == {layout}
    assert len(started.lines_with("tuned [")) == len(started.counted) == 1


def test_dp_attention_counts_and_tunes_the_gathered_tokens(deepseek, one_rank, tmp_path):
    started = start(deepseek, tmp_path, ranks=2, ep=True, dp=True, **SMALL)
    assert max(started.decisions) == 4, "two ranks of two tokens each"
    (counts,) = started.counted
    assert counts.keys() == {tokens for tokens, _ in started.launched()}
    for rank in (0, 1):
        stock = {d.stock.up for d in started.decisions.values()}
        assert not any(stock & configs for configs in started.launched(rank=rank).values())
    started.assert_answers_as(one_rank)
    assert global_shape(started) == global_shape(one_rank)


@pytest.mark.only("sglang")
def test_fused_shared_experts_are_tuned_and_left_out_of_the_exported_shape(
    deepseek, one_rank, tmp_path
):
    started = start(deepseek, tmp_path, enforce_shared_experts_fusion=True, **SMALL)
    assert {launch["experts"] for launch in started.launches} == {13}
    started.assert_serves_its_winners()
    started.assert_answers_as(one_rank)
    assert global_shape(started) == global_shape(one_rank)
    assert exported(started, "kernel_source") == {("sglang_fused_moe_triton_with_shared",)}


def test_a_draft_model_of_another_shape_has_winners_of_its_own(deepseek, mixtral, tmp_path):
    # One step runs both models. SGLang's later ones need a compiled op for the draft's tree.
    started = start(deepseek, tmp_path, max_tokens=8, prompts=[4], steps=1, **driver.draft(mixtral))
    for experts in (12, 8):
        decisions = [d for d in started.cache.read(Decision) if d.shape.num_experts == experts]
        served = started.launched(experts=experts)
        assert served
        for (tokens, gemm), configs in served.items():
            (decision,) = (d for d in decisions if d.low <= tokens <= d.high)
            assert configs == {getattr(decision.winner, gemm)} != {decision.stock.up}


@pytest.mark.full
def test_deepseek_in_fp8_blocks_is_served(tmp_path):
    write_model("deepseek", tmp_path / "plain", moe_intermediate_size=128)
    model = write_with_fp8_experts(tmp_path / "plain", tmp_path / "fp8")
    started = start(model, tmp_path / "on", **SMALL)
    started.assert_serves_its_winners()
    assert exported(started, "moe_dtype") == {("fp8_block",)}
    started.assert_answers_as(start(model, tmp_path / "off", {}, **SMALL))
    started.assert_answers_as(start(tmp_path / "plain", tmp_path / "off", {}, **SMALL), 0.3)

"""What a warmup leaves on a real device, for the engine's real layer at published sizes."""

from types import SimpleNamespace

import pytest
import torch

import gpu_compare
import gpu_layers
import gpu_report
from tests import ENGINE_NAME

TOKENS, MAX_TOKENS, BUDGET_S = (1, 48, 1024), 1024, 30


@pytest.fixture(scope="module", params=["mixtral-tp2", "deepseek-v3-tp8", "qwen3-30b-a3b"])
def tuned(request, tmp_path_factory):
    group = gpu_layers.build(ENGINE_NAME, gpu_layers.SHAPES[request.param], MAX_TOKENS)
    gpu_layers.free_mib()
    allocated = torch.cuda.memory_allocated()
    report = gpu_compare.tune(group, TOKENS, BUDGET_S, tmp_path_factory.mktemp("tuned") / "cache")
    assert report["decided"], "nothing was tuned, so there is nothing to test"
    kept_bytes = torch.cuda.memory_allocated() - allocated
    return SimpleNamespace(group=group, report=report, kept_bytes=kept_bytes)


def test_tuning_returns_the_memory_that_it_took(tuned):
    assert tuned.kept_bytes < 1 << 20
    assert not gpu_report.kept_too_much(tuned.report)


def test_no_candidate_that_fits_the_gpu_is_rejected(tuned):
    """Otherwise the other tests could pass with stock serving everywhere."""
    assert not gpu_report.unexpected_rejections(tuned.report), tuned.report["rejected"]


def test_every_winner_computes_what_float32_does(tuned, end_of_rehearsal):
    """At both ends of the range that it serves, and where it was raced."""
    group, layer = tuned.group, tuned.group.layers[0]
    winners = {**layer.slot.winners, **layer.front.winners}
    ends = (t for t in winners if not winners.get(t - 1) == winners[t] == winners.get(t + 1))
    errors = {
        tokens: gpu_layers.error_against_float32(group, gpu_layers.served_at(group, tokens), tokens)
        for tokens in sorted({*TOKENS, *ends})
    }
    end_of_rehearsal()
    assert max(errors.values()) <= gpu_layers.MAX_ERROR[group.shape.quantization], errors

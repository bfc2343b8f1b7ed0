"""FlashInfer's real tuner, with a small runner in place of its MoE kernels."""

import json
import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from flashinfer import autotune_v2
from flashinfer.autotuner import AutoTuner, DynamicTensorSpec, TunableRunner, TuningConfig, autotune
from flashinfer.fused_moe.utils import get_hybrid_num_tokens_buckets, map_to_hybrid_bucket

import moe_autotune
from moe_autotune.offline.tactics import tune_tactics
from moe_autotune.records import TunedTactic
from moe_autotune.settings import BackendPolicy, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup import probation, tactics
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.server import unwatched
from tests.dry import device
from tests.samples import ENVIRONMENT, MIXTRAL

LARGEST, UNTUNED = 512, -1
CONFIG = TuningConfig(
    dynamic_tensor_specs=(
        DynamicTensorSpec(
            (0,), (0,), get_hybrid_num_tokens_buckets, lambda t: map_to_hybrid_bucket(t, LARGEST)
        ),
    )
)


class SmallRunner(TunableRunner):
    """Tactic 1 is the fastest up to 16 tokens, and 2 above, by more than a busy host adds."""

    launches = 0

    def get_valid_tactics(self, inputs, profile):
        return [0, 1, 2]

    def forward(self, inputs, tactic=UNTUNED, do_preparation=False, **kwargs):
        SmallRunner.launches += 1
        with device.launches_take(0.1 if tactic == 1 + (len(inputs[0]) > 16) else 10):
            return inputs[0].add_(1)


def tactic_at(tokens, op="test::fused_moe"):
    rows = torch.zeros((tokens, 8), device="cuda")
    return AutoTuner.get().choose_one(op, [SmallRunner()], CONFIG, [rows])[1]


def restart():
    AutoTuner._instance, SmallRunner.launches = None, 0


@pytest.fixture
def best(tmp_path, caplog):
    restart()
    caplog.set_level(logging.INFO, "moe_autotune")
    return Settings(tmp_path / "cache", backend=BackendPolicy.BEST)


def record(settings):
    new = tactics.tuned_by_engine(settings, ENVIRONMENT, MIXTRAL)
    update_cache(settings.cache, Cache(new))
    return new


def restore(settings):
    restart()
    return tactics.restore(settings, ENVIRONMENT.engine, ENVIRONMENT.device, Ranks())


def tune_as_the_engine(settings):
    with autotune(True):
        tactic_at(64)
    record(settings)


@pytest.mark.parametrize("managed", [False, True])
def test_what_one_start_has_tuned_spares_the_next_host_its_tuning(best, tmp_path, managed):
    def tuning(host):
        return autotune_v2(mode="tune", cache_root=tmp_path / host) if managed else autotune(True)

    with tuning("first"):
        tactic_at(64)
    assert len(record(best)) == 7 and record(best) == []
    probation.end(restore(best))
    with tuning("second"):
        tactic_at(64)
    assert SmallRunner.launches == 0
    assert [tactic_at(tokens) for tokens in (3, 50, 300)] == [1, 2, UNTUNED]
    assert record(best) == []


def test_keep_restores_nothing(best):
    tune_as_the_engine(best)
    assert restore(replace(best, backend=BackendPolicy.KEEP)) == ""
    assert tactic_at(3) == UNTUNED


def test_only_the_tactics_of_moe_ops_are_restored(best):
    with autotune(True):
        tactic_at(4), tactic_at(4, "test::gemm")
    assert len(record(best)) == 6
    restore(best)
    assert (tactic_at(4), tactic_at(4, "test::gemm")) == (1, UNTUNED)


def test_tactics_of_other_library_versions_are_not_restored(best, tmp_path, caplog):
    tune_as_the_engine(best)
    stored = read_cache(best.cache).read(TunedTactic)
    older = json.dumps(json.loads(stored[0].libraries) | {"flashinfer_version": "0.0.1"})
    other = replace(best, cache=tmp_path / "other")
    update_cache(other.cache, Cache(replace(tactic, libraries=older) for tactic in stored))
    assert restore(other) == "" and tactic_at(3) == UNTUNED
    assert caplog.text.count("tuned with other library versions") == 1


def test_after_a_start_has_failed_with_them_the_tactics_are_left_out(best, caplog):
    tune_as_the_engine(best)
    probation.end(restore(best), passed=False)
    assert restore(best) == "" and tactic_at(3) == UNTUNED
    assert "an earlier start with them did not finish" in caplog.text


def test_tune_adds_the_counts_that_the_engine_left_out_and_export_gives_them_all(best, tmp_path):
    tune_as_the_engine(best)
    restart()
    tuned_at = []

    def run(stock, layer, hidden, *routing):
        before = SmallRunner.launches
        tactic_at(len(hidden))
        tuned_at.extend([len(hidden)] * (SmallRunner.launches > before))

    group = SimpleNamespace(
        environment=ENVIRONMENT, shape=MIXTRAL, device=torch.device("cuda"), max_tokens=LARGEST,
        local_expert_ids=range(8), skips_padding=False, stock=lambda tokens: None, run=run,
        select=lambda hidden, logits: (logits, logits), kernel_source="flashinfer", runs_alone=True,
    )  # fmt: skip
    writer = CacheWriter(best.cache)
    assert tune_tactics(group, best, writer, (), unwatched) == 0 and writer.flush(60)
    assert tuned_at == [512, 256, 128]
    restore(best)
    assert tactic_at(300) == 2

    moe_autotune.export(tmp_path / "tactics.json", format="flashinfer", cache=best.cache)
    restart()
    assert AutoTuner.get().load_configs(str(tmp_path / "tactics.json"))
    assert [tactic_at(tokens) for tokens in (3, 50, 300)] == [1, 2, 2]

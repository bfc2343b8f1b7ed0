"""FlashInfer's real tuner, with a small runner in place of its MoE kernels."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from flashinfer import autotune_v2
from flashinfer.autotuner import AutoTuner, DynamicTensorSpec, TunableRunner, TuningConfig, autotune
from flashinfer.fused_moe.utils import get_hybrid_num_tokens_buckets, map_to_hybrid_bucket
from torch.distributed import HashStore

import moe_autotune
from moe_autotune.backends import tactics
from moe_autotune.backends.tactic_tuning import tune_tactics
from moe_autotune.families import untuned
from moe_autotune.records import TunedTactic
from moe_autotune.server import unwatched
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.writer import CacheWriter
from moe_autotune.tuner import Tuner
from moe_autotune.warmup.ranks import Ranks
from tests.core.simulated import Simulated
from tests.dry import device
from tests.forecasts import die_during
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

    launches, compiled, broken = 0, frozenset(), frozenset()
    """As in FlashInfer, a tactic's kernel is compiled at its first launch, which may fail."""

    def get_valid_tactics(self, inputs, profile):
        return [0, 1, 2]

    def forward(self, inputs, tactic=UNTUNED, do_preparation=False, **kwargs):
        if tactic in SmallRunner.broken:
            raise RuntimeError("ninja failed")
        SmallRunner.launches += 1
        SmallRunner.compiled |= {tactic}
        with device.launches_take(0.1 if tactic == 1 + (len(inputs[0]) > 16) else 10):
            return inputs[0].add_(1)


def tactic_at(tokens, op="test::fused_moe"):
    rows = torch.zeros((tokens, 8), device="cuda")
    return AutoTuner.get().choose_one(op, [SmallRunner()], CONFIG, [rows])[1]


def restart():
    AutoTuner._instance, SmallRunner.launches = None, 0
    SmallRunner.compiled = SmallRunner.broken = frozenset()


@pytest.fixture
def settings(tmp_path, caplog):
    restart()
    caplog.set_level(logging.INFO, "moe_autotune")
    return Settings(tmp_path / "cache")


def record(settings):
    new = tactics.tuned_by_engine(settings, ENVIRONMENT, MIXTRAL)
    update_cache(settings.cache, Cache(new))
    return new


def restore(settings, ranks=None, groups=()):
    restart()
    return tactics.restore(settings, ranks or Ranks(), lambda: groups or [OnFlashInfer()])


def tune_as_the_engine(settings, tokens=64):
    with autotune(True):
        tactic_at(tokens)
    record(settings)


class OnFlashInfer(Simulated):
    """A layer group that launches whichever tactic the tuner gives it."""

    environment, device, family = ENVIRONMENT, torch.device("cuda"), untuned.UntunedFamily()
    kernel_source, why_untuned = "vllm_flash_infer_experts", "it runs on FlashInfer"

    def __init__(self, max_tokens=LARGEST):
        super().__init__(max_tokens)
        self.ran = []

    def stock(self, tokens):
        return untuned.AS_IT_IS

    def select(self, hidden, logits):
        return logits, logits

    def run(self, candidate, layer, hidden, weights, ids):
        self.ran.append(len(hidden))
        return SmallRunner().forward([hidden], tactic_at(len(hidden)))

    def serve(self, settings, ranks=lambda step: Ranks(), engines_tuning=lambda: None):
        """Mode `use` measures no latency rows, which would run some of the tactics too."""
        tuner, model = Tuner(replace(settings, mode=Mode.USE)), self.as_model(ranks)
        tuner.before_capture(model, engines_tuning)
        tuner.after_capture(model)
        tuner.stop_counting()
        return self


@pytest.mark.parametrize("managed", [False, True])
def test_what_one_start_has_tuned_spares_the_next_host_its_tuning(settings, tmp_path, managed):
    def tuning(host):
        return autotune_v2(mode="tune", cache_root=tmp_path / host) if managed else autotune(True)

    with tuning("first"):
        tactic_at(64)
    assert len(record(settings)) == 7 and record(settings) == []
    restore(settings).probation.withdraw()
    with tuning("second"):
        tactic_at(64)
    assert SmallRunner.launches == 0
    assert [tactic_at(tokens) for tokens in (3, 50, 300)] == [1, 2, UNTUNED]
    assert record(settings) == []


BUCKETS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]


def test_each_restored_tactic_has_run_before_the_first_request(settings):
    tune_as_the_engine(settings, LARGEST)
    restart()

    def engines_tuning():
        with autotune(True):
            tactic_at(LARGEST)
        assert not SmallRunner.compiled, "the engine's own tuning launches nothing"

    assert OnFlashInfer(300).serve(settings, engines_tuning=engines_tuning).ran == [
        *BUCKETS[:-1],
        300,
    ]
    assert SmallRunner.compiled == {tactic_at(tokens) for tokens in range(1, 301)} == {1, 2}
    assert device.take_broken_rules() == []


def test_every_rank_runs_the_restored_tactics_even_one_without_a_cache(settings, tmp_path):
    tune_as_the_engine(settings, LARGEST)
    hosts, layers = (
        [settings, replace(settings, cache=tmp_path / "other")],
        [OnFlashInfer(), OnFlashInfer()],
    )
    stores = {"tactics": HashStore(), "": HashStore()}
    restart()

    def serve(rank):
        layers[rank].serve(hosts[rank], lambda step: Ranks(stores[step], rank, 2))

    with ThreadPoolExecutor() as pool:
        list(pool.map(serve, (0, 1)))
    assert [layer.ran for layer in layers] == [BUCKETS, BUCKETS]


def test_nothing_is_run_on_another_backend_or_without_restored_tactics(settings):
    tune_as_the_engine(settings)
    restart()
    other = OnFlashInfer()
    other.kernel_source = "vllm_deep_gemm_experts"
    assert other.serve(settings).ran == [] and tactic_at(3) == UNTUNED
    assert (
        OnFlashInfer().serve(replace(settings, cache=settings.cache.with_name("empty"))).ran == []
    )


def test_layers_that_cannot_run_alone_are_left_to_the_engines_own_tuning(settings, caplog):
    tune_as_the_engine(settings)
    layer = OnFlashInfer()
    layer.runs_alone = False
    assert restore(settings, groups=[layer]) is None and tactic_at(3) == UNTUNED
    assert (
        layer.serve(settings).ran == [] and "cannot be run before the first request" in caplog.text
    )


def test_a_restored_tactic_that_does_not_compile_reaches_no_request_and_no_later_start(
    settings, caplog
):
    tune_as_the_engine(settings, LARGEST)
    restart()
    SmallRunner.broken = {2}
    OnFlashInfer().serve(settings)
    assert tactic_at(300) == UNTUNED in SmallRunner.compiled and "ninja failed" in caplog.text
    assert restore(settings) is None and tactic_at(3) == UNTUNED


def test_the_tactics_stay_if_the_layer_does_not_run_without_them_either(settings, caplog):
    tune_as_the_engine(settings, LARGEST)
    restart()
    SmallRunner.broken = {UNTUNED, 1, 2}
    OnFlashInfer().serve(settings)
    assert tactic_at(300) == 2 and "a request may have to compile" in caplog.text
    assert restore(settings) is None, "the next start leaves them to the engine"


def test_mode_observe_restores_nothing(settings):
    tune_as_the_engine(settings)
    assert restore(replace(settings, mode=Mode.OBSERVE)) is None
    assert tactic_at(3) == UNTUNED


def test_only_the_tactics_of_moe_ops_are_restored(settings):
    with autotune(True):
        tactic_at(4), tactic_at(4, "test::gemm")
    assert len(record(settings)) == 6
    restore(settings)
    assert (tactic_at(4), tactic_at(4, "test::gemm")) == (1, UNTUNED)


def test_tactics_of_other_library_versions_are_not_restored(settings, tmp_path, caplog):
    tune_as_the_engine(settings)
    stored = read_cache(settings.cache).read(TunedTactic)
    older = json.dumps(json.loads(stored[0].libraries) | {"flashinfer_version": "0.0.1"})
    other = replace(settings, cache=tmp_path / "other")
    update_cache(other.cache, Cache(replace(tactic, libraries=older) for tactic in stored))
    assert restore(other) is None and tactic_at(3) == UNTUNED
    assert caplog.text.count("tuned with other library versions") == 1


def test_after_a_start_has_failed_with_them_the_tactics_are_left_out(settings, caplog):
    tune_as_the_engine(settings)
    die_during(restore(settings).probation)
    assert restore(settings) is None and tactic_at(3) == UNTUNED
    assert "an earlier start with them did not finish" in caplog.text


def test_one_models_failed_start_leaves_another_models_tactics_alone(settings):
    tune_as_the_engine(settings)
    die_during(restore(settings).probation)
    other = OnFlashInfer()
    other.shape = replace(other.shape, num_experts=128)
    assert restore(settings, groups=[other]) and tactic_at(3) == 1


def test_tune_adds_the_counts_that_the_engine_left_out_and_export_gives_them_all(
    settings, tmp_path
):
    tune_as_the_engine(settings)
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
    writer = CacheWriter(settings.cache)
    assert tune_tactics(group, settings, writer, (), unwatched) == 0 and writer.flush(60)
    assert tuned_at == [512, 256, 128]
    restore(settings)
    assert tactic_at(300) == 2

    moe_autotune.export(tmp_path / "tactics.json", format="flashinfer", cache=settings.cache)
    restart()
    assert AutoTuner.get().load_configs(str(tmp_path / "tactics.json"))
    assert [tactic_at(tokens) for tokens in (3, 50, 300)] == [1, 2, 2]

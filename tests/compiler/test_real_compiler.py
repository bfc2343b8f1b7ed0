"""The GPU path with Triton's real compiler for sm_90, an empty Triton cache and no GPU."""

import os
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

import offline
from moe_autotune.deadline import Deadline
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.records import Candidate, Decision, LayerShape, Rejection
from moe_autotune.search.bench import State
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from tests.samples import candidate, config, decision

SHAPE = LayerShape(24, 3, 256, 128, "bfloat16")
MAX_TOKENS = 400
PATIENT_S = 600

pytestmark = pytest.mark.only("vllm")


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    import torch
    import triton

    from lone_layers.in_vllm import standalone_adapter
    from moe_autotune.measure.timers import Timer
    from moe_autotune_vllm import symbols
    from tests.compiler.standin_device import Launcher

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    launcher, cache_hits = Launcher(symbols.kernel), []
    offline.aim_at(90, launcher)
    monkeypatch.setattr(Timer, "prepare", lambda _, work: lambda: launcher.time_ms(work))
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: cache_hits.append(cache_hit)
    adapter = standalone_adapter(SHAPE, torch.device("cpu"), MAX_TOKENS, num_layers=2)
    return SimpleNamespace(adapter=adapter, launches=launcher.launches, cache_hits=cache_hits)


@pytest.fixture
def runners(gpu):
    from moe_autotune.measure.runner import Runner

    pools = []

    def make(exchange=None, save=lambda records: None):
        pools.append(CompilerPool(2, exchange))
        return Runner(gpu.adapter, pools[-1], None, save)

    yield make
    for pool in pools:
        pool.close()


def build(runner, what, tokens):
    from moe_autotune.measure.builder import Priority
    from moe_autotune.warmup.install import wait_until_built

    assert runner.prepare(what, tokens, Priority.RACE)
    return wait_until_built(runner, what, tokens, Deadline.after(PATIENT_S))


def warm_up(gpu, path, mode=Mode.USE, budget_s=PATIENT_S, **server):
    from moe_autotune.server import Server
    from moe_autotune.warmup.ranks import Ranks
    from moe_autotune.warmup.start import warm_up

    warm_up(lambda: [gpu.adapter], Server(**server), Settings(path, budget_s, mode), Ranks())


def cache_winner(gpu, path, winner, counts):
    adapter = gpu.adapter
    scope = {"environment": adapter.environment, "shape": SHAPE, "winner": winner}
    update_cache(path, Cache(decision(t, stock=adapter.stock(t), **scope) for t in counts))


def serve(gpu, tokens):
    """As the model does: through the experts' own kernel, with no candidate named."""
    import torch

    from moe_autotune_vllm import symbols

    layer, hidden = gpu.adapter.layers[0], torch.randn(tokens, 256, dtype=torch.bfloat16)
    weights, ids = gpu.adapter.select(hidden, torch.randn(tokens, SHAPE.num_experts))
    kernel = symbols.FusedMoEKernel(symbols.NoCommunication(), layer.experts)
    activation = layer.experts.moe_config.activation
    with torch.inference_mode():
        kernel.apply(hidden, layer.w1, layer.w2, weights, ids, activation, 24, None, False)
    return gpu.launches[-2:]


def test_install_builds_every_variant_that_any_count_can_reach(gpu, tmp_path):
    winner = Candidate("triton", config(32, 32, 64, stages=2), config(32, 64, 32, stages=2))
    cache_winner(gpu, tmp_path / "cache", winner, [1, 2, 4, 8, 16, 32, 64, 300])
    warm_up(gpu, tmp_path / "cache")
    assert len(gpu.cache_hits) >= 16
    assert all(gpu.cache_hits), "the parent compiled a kernel itself"

    gpu.cache_hits.clear()
    tuned = [t for t in range(1, MAX_TOKENS + 1) if serve(gpu, t) == [(32, 32, 64), (32, 64, 32)]]
    # Stock changes after 32 and 64 tokens, and a winner replaces only the stock that it beat.
    assert tuned == [*range(1, 33), *range(46, 65), *range(213, MAX_TOKENS + 1)]
    assert gpu.cache_hits == [], "serving had to compile or load a kernel"


def test_a_winner_that_is_not_built_in_time_is_not_installed(gpu, tmp_path):
    cache_winner(gpu, tmp_path / "cache", candidate(32, 32, 64), [16])
    warm_up(gpu, tmp_path / "cache", budget_s=0.2)  # less than a compiler takes to start
    assert gpu.launches == []
    assert serve(gpu, 16) == [(16, 64, 128)] * 2


def test_a_whole_race_compiles_in_children_and_unloads_the_losers(gpu, tmp_path):
    from moe_autotune_vllm import symbols

    gpu.adapter.max_tokens = 16
    warm_up(gpu, tmp_path / "cache", Mode.TUNE, token_counts=[16])
    (decided,) = read_cache(tmp_path / "cache").read(Decision)
    assert decided.final
    assert len(set(gpu.launches)) > 4
    assert all(gpu.cache_hits), "the parent compiled a kernel itself"
    assert len(symbols.kernel.device_caches[0][0]) < len(gpu.cache_hits) / 2


@pytest.mark.parametrize(
    ("flawed", "reason"),
    [
        (candidate(128, 256, 128, warps=8, stages=4), "shared memory"),
        (candidate(128, 256, 32, warps=2, stages=2), "spills registers"),
    ],
)
def test_a_candidate_that_overflows_or_spills_is_never_launched(gpu, runners, flawed, reason):
    saved = []
    runner = runners(save=saved.extend)
    assert not build(runner, flawed, 64)
    assert not runner.check(flawed, 64, 64)
    assert gpu.launches == []
    (rejection,) = saved
    assert isinstance(rejection, Rejection) and reason in rejection.reason


def test_a_candidate_that_does_not_compile_costs_only_itself(gpu, runners, monkeypatch, caplog):
    monkeypatch.setattr(gpu.adapter.family, "is_valid", lambda candidate: True)
    runner = runners()
    assert not build(runner, candidate(n=48), 64)
    assert "does not compile" in caplog.text and "power of 2" in caplog.text
    assert build(runner, candidate(n=32), 64)


def test_a_compiler_crash_costs_one_candidate(gpu, runners):
    from moe_autotune.measure.builder import Priority

    runner, victim = runners(), candidate(n=32)
    runner.prepare(victim, 64, Priority.RACE)
    while not runner.pool._children:
        time.sleep(0.01)
    os.kill(next(iter(runner.pool._children)).pid, signal.SIGABRT)
    assert not build(runner, victim, 64)
    assert build(runner, candidate(n=16), 64)
    assert runner.state(victim, 64) is State.REJECTED


def test_ranks_with_their_own_triton_caches_compile_a_kernel_once(
    gpu, runners, tmp_path, monkeypatch
):
    ranks = []
    for rank in range(2):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / f"rank-{rank}"))
        ranks.append(runners(exchange=tmp_path))
        assert build(ranks[-1], candidate(n=32), 64)
    assert [[b.compiled for b in r.pool.builds.values()] for r in ranks] == [
        [True] * 2,
        [False] * 2,
    ]
    ranks[1].builder.load(frozenset(ranks[1].pool.builds))
    assert gpu.cache_hits == [True, True]


def test_a_kernel_in_tritons_cache_needs_no_compiler_process_until_it_is_removed(
    gpu, runners, tmp_path
):
    first, second, third = runners(), runners(), runners()
    flawed = candidate(128, 256, 32, warps=2, stages=2)
    for runner in (first, second):
        assert build(runner, candidate(n=32), 64) and not build(runner, flawed, 64)
        # The first flawed variant rejects a candidate, while its other one may still be compiling.
        patience = Deadline.after(PATIENT_S)
        while (runner.pool._queue or runner.pool._running) and not patience.passed:
            runner.pool.wait(1)
    assert first.pool._threads and not second.pool._threads

    for binary in list((tmp_path / "triton").rglob("*.cubin")):
        shutil.rmtree(binary.parent)
    assert build(third, candidate(n=32), 64)
    third.builder.load(frozenset(third.pool.builds))
    assert gpu.cache_hits == [True, True], "the parent compiled a kernel itself"


def test_closing_the_pool_ends_its_processes(gpu, runners):
    runner = runners()
    assert build(runner, candidate(n=32), 64)
    children = list(runner.pool._children)
    runner.pool.close()
    assert children and all(child.wait(PATIENT_S) == -signal.SIGKILL for child in children)


def test_the_replays_stock_is_vllms_default(gpu):
    from sweep import default_config

    for tokens in (1, 32, 33, 64, 65, 96, 97, 128, 129, 512, 513, 3000, 3200):
        assert default_config(SHAPE, tokens) == gpu.adapter.stock(tokens).up

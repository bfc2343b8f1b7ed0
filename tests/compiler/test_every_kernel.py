"""Each engine's kernels, for each kind of weights, built for sm_90 by the compiler processes."""

import dataclasses
import importlib
import os

import pytest
import triton

import offline
from moe_autotune.deadline import Deadline
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Candidate
from moe_autotune.warmup.install import request_variants, wait_until_built
from tests import ENGINE_NAME
from tests.engine.checkpoints import CONFIGS
from tests.engine.forks import forked
from tests.samples import candidate, config

Model = importlib.import_module(f"tests.engine.layers_{ENGINE_NAME}").Model
PATIENT_S = 600


def runner_of(folder, quantization, max_tokens):
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    offline.stand_in_for(90)
    model = Model(folder)
    model.add(quantization, experts=6, topk=3, hidden=256)
    (group,) = model.groups(max_tokens)
    return Runner(group, CompilerPool(2), None, lambda records: None)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=pytest.mark.only("sglang")) if n == "int8 blocks" else n
        for n in CONFIGS
    ],
)
@forked
def test_a_quantized_candidate_is_built_outside_the_server(tmp_path, name):
    runner, ours = runner_of(tmp_path, CONFIGS[name], 64), candidate(64, 64, 64, stages=3)
    variants = runner.prepare(ours, 64, Priority.RACE)
    assert len(variants) == 2
    assert wait_until_built(runner, ours, 64, Deadline.after(PATIENT_S))
    cache_hits = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: cache_hits.append(cache_hit)
    runner.builder.load(variants)
    assert cache_hits == [True, True]
    # What pruning takes for the least that a config needs is no more than it does need.
    needed = max(runner.pool.builds[key].shared_bytes for key in variants)
    family = type(runner.group.family)
    limits = dataclasses.replace(runner.group.limits, shared_bytes=needed)
    assert not family(runner.group.shape, limits).overflows([ours.up])[0]


@pytest.mark.only("sglang")
@pytest.mark.parametrize("use_tma", [False, True])
@forked
def test_install_asks_for_every_variant_that_any_count_can_reach(tmp_path, use_tma):
    from sglang.kernels.ops.moe import fused_moe_triton_kernels as kernels

    kernels.is_arch_support_pdl = lambda: True  # which makes a variant of batches over 512 rows
    runner, counts = runner_of(tmp_path, None, 600), range(1, 601)
    down = config(32, 64, 32, stages=2, **{"USE_TMA": True} if use_tma else {})
    winner = Candidate("triton", config(32, 32, 64, stages=2), down)
    reached = request_variants(runner, winner, list(counts), Deadline.after(PATIENT_S))
    assert all(
        wait_until_built(runner, winner, t, Deadline.after(PATIENT_S)) for t in reached.values()
    )
    assert len(runner.pool.builds) >= 8
    assert {runner.prepare(winner, tokens, Priority.RACE) for tokens in counts} == reached.keys()

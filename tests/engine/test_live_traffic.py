"""Routing that is learnt while serving, and a cache that misbehaves, on the real engine."""

import dataclasses
import os
import time

import numpy as np
import pytest
import torch

from moe_autotune.formats.latency import latency_rows
from moe_autotune.measure.runner import Runner
from moe_autotune.policy.observed import Observed
from moe_autotune.records import Measurement, Routing
from moe_autotune.search.bench import State
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache
from moe_autotune.warmup.budget import GRACE_S
from tests.engine import harness
from tests.engine.forks import forked
from tests.engine.harness import ON, SAVED_S, start
from tests.samples import candidate

SMALL = {"max_tokens": 2, "prompts": [2]}


def repeat_one_token():
    harness.prompt_of = lambda length: [5] * length


def skew_of(launches):
    loads = np.array([launch["loads"] for launch in launches])
    return (loads > 0).sum(axis=1).mean(), loads.max(axis=1).mean()


def test_skewed_traffic_changes_the_routing_that_the_next_start_races_on(mixtral, tmp_path):
    first = start(
        mixtral,
        tmp_path,
        ON | {"MOE_AUTOTUNE_ROUTING": "1"},
        before=repeat_one_token,
        prompts=[8] * 14,
        steps=1,
        max_tokens=8,
        linger_s=SAVED_S,
    )
    second = start(mixtral, tmp_path, max_tokens=8)

    def at_eight(started, **only):
        wanted = {"tokens": 8, "gemm": "up", **only}.items()
        return [launch for launch in started.launches if launch.items() >= wanted]

    true = skew_of(at_eight(first, serving=True))
    assert true == (2, 8), "every token goes to the same two experts"
    assert skew_of(at_eight(first, timed=True))[0] > 5
    raced = [launch for launch in at_eight(second, timed=True) if not launch["profiled"]]
    assert skew_of(raced) == pytest.approx(true, rel=0.1)
    assert second.lines_with("tuning [")[0].endswith("at tokens 8")
    assert (first.decisions[8].routing, second.decisions[8].routing) == (
        "power_law_1.01",
        "observed",
    )
    rows = latency_rows(second.cache.read(Measurement))
    assert [row.num_tokens for row in rows if row.distribution == "observed"] == [8]
    shape = first.decisions[8].shape
    assert Observed(shape, first.cache.read(Routing), time.time()).at(8).active == 2


def never_finish_compiling_on_rank_one():
    state = Runner.state

    def stalled(runner, candidate, tokens):
        stuck = torch.distributed.get_rank() == 1 and not runner.rules.is_stock(candidate, tokens)
        return State.COMPILING if stuck else state(runner, candidate, tokens)

    Runner.state = stalled


def fail_on_rank_one():
    prepare = Runner.prepare
    Runner.prepare = lambda *call: 1 / 0 if torch.distributed.get_rank() else prepare(*call)


@pytest.mark.parametrize(
    "before",
    [pytest.param(never_finish_compiling_on_rank_one, marks=pytest.mark.full), fail_on_rank_one],
)
def test_the_server_starts_although_one_ranks_tuning_does_not_end(mixtral, tmp_path, before):
    budget_s = 20
    variables = ON | {"MOE_AUTOTUNE_BUDGET": str(budget_s)}
    started = start(mixtral, tmp_path, variables, before=before, ranks=2, **SMALL)
    assert started.logprobs and started.launched(rank=1)
    assert not started.decisions[1].stock_won
    assert 2 not in started.decisions or started.decisions[2].stock_won
    assert not started.lines_with("going on without it"), f"it took over {budget_s + GRACE_S} s"


def test_a_cache_with_a_nonsense_winner_gives_one_warning_and_the_same_answers(mixtral, tmp_path):
    """The other faults of a cache need no engine, and are in `tests/core/test_bad_cache.py`."""
    first = start(mixtral, tmp_path, **SMALL)
    edited = (
        dataclasses.replace(d, winner=candidate(n=48), at=d.at + 1)
        for d in first.decisions.values()
    )
    update_cache(tmp_path / "cache.msgpack", Cache(edited))
    started = start(mixtral, tmp_path, **SMALL)
    (only,) = started.warnings
    assert "not a valid config" in only and started.lines_with("tuning [")
    assert all(launch["config"]["BLOCK_SIZE_N"] != 48 for launch in started.launches)
    started.assert_serves_its_winners()
    started.assert_answers_as(first)


@pytest.mark.only("vllm")
@forked
def test_settings_are_among_the_variables_that_vllm_sends_to_ray_workers(tmp_path, monkeypatch):
    from vllm.plugins import load_general_plugins
    from vllm.ray.ray_env import get_env_vars_to_copy

    (tmp_path / "ray.py").touch()  # it is only looked for
    monkeypatch.syspath_prepend(tmp_path)
    os.environ.update(ON, MOE_AUTOTUNE_BUDGET="9", VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY="MY_")
    os.environ["MY_OWN"] = "1"
    load_general_plugins()
    assert {"MOE_AUTOTUNE", "MOE_AUTOTUNE_BUDGET", "MY_OWN"} <= get_env_vars_to_copy()

"""Routing that is sampled, summed and drawn again."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.engine.front import Slot
from moe_autotune.measure.routing import ids_of
from moe_autotune.monitor.sampler import RoutingSampler
from moe_autotune.policy.observed import Observed, band_of, step_sums
from moe_autotune.policy.traffic import DAY_S
from moe_autotune.records import LayerShape, Routing
from tests.samples import MIXTRAL, NOW


def route(shape, tokens, skew, rng):
    """A router with favourites: Zipf's law over the experts, in a fixed random order."""
    taste = -skew * np.log(1 + np.random.default_rng(1).permutation(shape.num_experts))
    scores = taste + rng.gumbel(size=(tokens, shape.num_experts))
    return np.argsort(-scores, axis=1)[:, : shape.topk]


def local_loads(shape, ids):
    return np.bincount(ids.flatten(), minlength=shape.num_experts)[: shape.local_experts]


def record(shape, tokens, steps, at=NOW):
    sums = sum(step_sums(tokens, local_loads(shape, ids)) for ids in steps)
    return Routing(shape, "default", "writer", 1, band_of(tokens), tuple(sums.tolist()), at)


def active_and_busiest(shape, steps):
    loads = np.array([local_loads(shape, ids) for ids in steps])
    return (loads > 0).sum(axis=1).mean(), loads.max(axis=1).mean()


@pytest.mark.parametrize(("experts", "topk", "ep"), [(8, 2, 1), (256, 8, 1), (128, 8, 4)])
@pytest.mark.parametrize("skew", [0, 1, 2.5])
@pytest.mark.parametrize(("seen", "tokens"), [(1, 1), (6, 6), (64, 64), (56, 64), (700, 700)])
def test_draws_match_the_true_active_experts_and_busiest_load(
    experts, topk, ep, skew, seen, tokens
):
    shape, rng = LayerShape(experts, topk, 64, 64, "float16", ep_size=ep), np.random.default_rng(0)
    steps = 2000 // tokens + 40
    sampled = [route(shape, seen, skew, rng) for _ in range(steps)]
    observed = Observed(shape, [record(shape, seen, sampled)], NOW)
    drawn = [ids_of(observed.counts(tokens, rng), tokens) for _ in range(min(steps, 1000))]
    true = sampled if seen == tokens else [route(shape, tokens, skew, rng) for _ in range(steps)]
    assert active_and_busiest(shape, drawn) == pytest.approx(
        active_and_busiest(shape, true), rel=0.1
    )


@given(st.integers(1, 40), st.lists(st.integers(0, 5000), min_size=10, max_size=10), st.booleans())
def test_any_record_gives_a_possible_routing(tokens, sums, ep):
    shape = LayerShape(12, 3, 64, 64, "float16", ep_size=1 + ep)
    nonsense = Routing(shape, "default", "w", 1, band_of(tokens), (10, 10 * tokens, *sums), NOW)
    ids = ids_of(Observed(shape, [nonsense], NOW).counts(tokens, np.random.default_rng(0)), tokens)
    assert ids.shape == (tokens, 3)
    assert all(len(set(row)) == 3 for row in ids.tolist())


def test_too_few_too_far_or_too_old_steps_say_nothing():
    steps = [route(MIXTRAL, 16, 1, np.random.default_rng(0))] * 8
    assert Observed(MIXTRAL, [record(MIXTRAL, 16, steps)], NOW).at(16)
    assert not Observed(MIXTRAL, [record(MIXTRAL, 16, steps)], NOW).at(32)
    assert not Observed(MIXTRAL, [record(MIXTRAL, 16, steps[:7])], NOW).at(16)
    assert not Observed(MIXTRAL, [record(MIXTRAL, 16, steps * 99)], NOW + 29 * DAY_S).at(16)


def sampler_of(*, local):
    shape = LayerShape(8, 2, 64, 64, "float16", ep_size=2)
    layer = SimpleNamespace(shape=shape, device=torch.device("cpu"), slot=Slot())
    layer.local_expert_ids, layer.ids_are_local = range(4, 8), local
    return RoutingSampler(layer, max_tokens=8), lambda ids: layer.slot.observe(torch.tensor(ids))


@pytest.mark.parametrize(
    ("local", "ids", "real_tokens"),
    [
        (False, [[4, 5], [4, 0], [1, 0], [-1, -1]], 4),
        (True, [[0, 1, 4], [0, -1, 4], [-1, -1, 4], [3, 2, 4]], 3),  # with a fused shared expert
    ],
)
def test_padding_and_other_ranks_experts_are_left_out(local, ids, real_tokens):
    sampler, run = sampler_of(local=local)
    run([[7, 6]] * 8)  # a step that was not watched leaves nothing behind
    sampler.between_steps(8)
    run(ids)
    sampler.between_steps(real_tokens)
    sampler.add_up()
    assert {band: sums.tolist() for band, sums in sampler.sums.items()} == {
        band_of(3): step_sums(3, np.array([2, 1])).tolist()
    }


def test_the_serving_path_never_waits_for_a_copy():
    sampler, run = sampler_of(local=False)
    done = []  # an event that has nothing to wait with
    sampler._new_event = lambda: SimpleNamespace(record=lambda: None, query=lambda: bool(done))
    for _ in range(100):
        run([[4, 5]])
        sampler.between_steps(1)
    sampler.add_up()
    assert sampler.sums == {}
    done.append(True)
    sampler.between_steps(1)
    sampler.add_up()
    assert sampler.sums[1][0] == 8

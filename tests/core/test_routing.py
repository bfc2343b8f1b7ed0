import csv
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.measure.routing import POWER_LAWS, draw_routing
from moe_autotune.records import LayerShape
from tests import SAMPLES

REFERENCE = SAMPLES / "routing/reference-statistics.csv"


def loads(shape, tokens, distribution, draws):
    rng = np.random.default_rng(0)
    ids = (draw_routing(shape, tokens, distribution, rng) for _ in range(draws))
    return np.array([np.bincount(i.flatten(), minlength=shape.num_experts) for i in ids])


@given(
    st.integers(8, 70),
    st.integers(1, 8),
    st.integers(1, 200),
    st.sampled_from([1, 2, 3, 8]),
    st.sampled_from(list(POWER_LAWS)),
)
def test_every_token_gets_topk_different_experts(experts, topk, tokens, ep_size, distribution):
    shape = LayerShape(experts, topk, 64, 64, "float16", ep_size=ep_size)
    ids = draw_routing(shape, tokens, distribution, np.random.default_rng(tokens))
    assert ids.shape == (tokens, topk)
    assert all(len(set(row)) == topk for row in ids.tolist())
    assert 0 <= ids.min() <= ids.max() < experts


def test_balanced_routing_strides_over_the_experts():
    shape, rng = LayerShape(8, 2, 64, 64, "float16"), np.random.default_rng(0)
    assert draw_routing(shape, 2, "balanced", rng).tolist() == [[0, 4], [2, 6]]
    assert draw_routing(shape, 5, "balanced", rng)[-2:].tolist() == [[3, 7], [4, 0]]


def test_the_first_rank_is_the_busiest():
    shape = LayerShape(64, 6, 64, 64, "float16", ep_size=4)
    by_rank = loads(shape, 100, "power_law_1.2", 20).reshape(20, 4, 16).sum(axis=2)
    assert (by_rank[:, 0] == by_rank.max(axis=1)).all()


def test_the_higher_power_is_more_skewed_and_both_are_far_from_uniform():
    shape = LayerShape(256, 8, 64, 64, "float16")
    mild, steep = (loads(shape, 1024, law, 20).max(axis=1).mean() for law in POWER_LAWS)
    assert 4 * (1024 * 8 / 256) < mild < steep


@pytest.mark.skipif(not REFERENCE.exists(), reason="needs AIConfigurator's routing statistics")
def test_draws_match_aiconfigurators_within_sampling_error():
    with REFERENCE.open() as file:
        rows = list(csv.DictReader(file))
    assert {row["distribution"] for row in rows} == {*POWER_LAWS, "balanced"}
    for row in rows:
        shape = LayerShape(int(row["num_experts"]), int(row["topk"]), 64, 64, "float16")
        drawn = loads(shape, int(row["num_tokens"]), row["distribution"], 100)
        for name, ours in (("active", (drawn > 0).sum(axis=1)), ("max_load", drawn.max(axis=1))):
            error = math.sqrt(ours.var() / 100 + float(row[f"sd_{name}"]) ** 2 / int(row["draws"]))
            assert ours.mean() == pytest.approx(float(row[f"mean_{name}"]), abs=4 * error), row

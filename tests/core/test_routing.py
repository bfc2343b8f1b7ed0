import csv
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.records import LayerShape
from moe_autotune.workload.routing import POWER_LAWS, draw_routing

REFERENCE = Path(__file__).parents[3] / "shared/data/routing/reference-statistics.csv"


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
        rows = [row for row in csv.DictReader(file) if row["distribution"] in POWER_LAWS]
    assert rows
    for row in rows:
        shape = LayerShape(int(row["num_experts"]), int(row["topk"]), 64, 64, "float16")
        drawn = loads(shape, int(row["num_tokens"]), row["distribution"], 100)
        for name, ours in (("active", (drawn > 0).sum(axis=1)), ("max_load", drawn.max(axis=1))):
            error = math.sqrt(ours.var() / 100 + float(row[f"sd_{name}"]) ** 2 / int(row["draws"]))
            assert ours.mean() == pytest.approx(float(row[f"mean_{name}"]), abs=4 * error), row

"""Which token counts are raced, when, and which counts a result is served at."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.policy.buckets import MAX_BUCKETS, plan_buckets, token_range
from moe_autotune.policy.observed import Observed
from moe_autotune.policy.served import Rules, what_is_served
from moe_autotune.policy.settling import buckets_to_race, outdated_counts
from moe_autotune.policy.traffic import Load
from moe_autotune.records import Bucket
from tests.samples import MIXTRAL, NOW, STOCK, WINNER, candidate, decision

CAPTURE_SIZES = [1, 2, 4, *range(8, 513, 8)]


def plan(steps, capture_sizes=(), max_tokens=64, decided=()):
    traffic = {tokens: Load(count, tokens) for tokens, count in steps.items()}
    buckets = plan_buckets(MIXTRAL, traffic, capture_sizes, max_tokens, lambda t: STOCK, decided)
    return [bucket.tokens for bucket in buckets]


def served(decisions, barred=(), stock=lambda tokens: STOCK):
    rules = Rules(stock, TritonFamily(MIXTRAL, H100), set(barred))
    return what_is_served(decisions, rules, "default")


def to_race(decisions, buckets, starts, barred=(), released=None):
    usable = served(decisions, barred).decisions
    outdated = outdated_counts(decisions, usable, released or {})
    return [b.tokens for b in buckets_to_race(buckets, usable, outdated, starts, Observed(MIXTRAL))]


def test_traffic_comes_first_by_time_then_capture_sizes_then_the_ladder():
    # One step of 40 tokens reads all eight experts, and one of 1 token reads two.
    assert plan({1: 100, 40: 50}, [1, 2, 8, 24]) == [40, 1, 2, 8, 24, 4, 16, 32, 64]


@given(
    st.dictionaries(st.integers(1, 20_000), st.integers(1, 10_000), max_size=60),
    st.integers(1, 16_384),
)
def test_a_plan_is_short_has_no_repeats_and_stays_within_the_largest_batch(steps, max_tokens):
    counts = plan(steps, CAPTURE_SIZES, max_tokens)
    assert 1 <= len(counts) == len(set(counts)) <= MAX_BUCKETS
    assert max(counts) <= max_tokens


@pytest.mark.parametrize("max_tokens", [1, 3, 100, 2048, 8192, 12_000])
def test_without_traffic_every_count_is_in_some_buckets_range(max_tokens):
    ranges = map(token_range, plan({}, CAPTURE_SIZES, max_tokens))
    assert {t for low, high in ranges for t in range(low, high + 1)} >= {*range(1, max_tokens + 1)}


def test_a_rare_count_joins_a_near_bucket_and_a_frequent_one_gets_its_own():
    assert 33 not in plan({1: 1000, 33: 2}, decided=[32])
    assert 33 in plan({1: 1000, 33: 200}, decided=[32])


def test_a_bucket_is_raced_with_the_padding_that_was_seen():
    buckets = plan_buckets(MIXTRAL, {16: Load(5, 12.2)}, (), 64, lambda tokens: STOCK)
    assert buckets[0] == Bucket(16, real_tokens=12, share=1.0)


def test_undecided_buckets_are_raced_before_unfinished_ones():
    buckets = [Bucket(t, t, 1 / 3) for t in (1, 2, 4)]
    assert to_race([decision(1, final=False), decision(2)], buckets, starts=2) == [4, 1]


@pytest.mark.parametrize(("share", "raced"), [(0.04, []), (0.06, [4])])
def test_after_three_starts_only_much_untuned_time_reopens_the_search(share, raced):
    buckets = [Bucket(1, 1, 1 - share), Bucket(4, 4, share), Bucket(8, 8, 0)]
    assert to_race([decision(1, final=False)], buckets, starts=3) == raced


@pytest.mark.parametrize(
    ("known", "barred", "released", "served_meanwhile"),
    [
        (decision(stock=candidate(32)), [], {}, False),
        (decision(), [WINNER], {}, False),
        (decision(), [], {WINNER: NOW + 1}, True),
    ],
    ids=["stock changed", "its winner is barred", "a crash suspect was released"],
)
def test_an_outdated_decision_is_raced_again_even_when_settled(
    known, barred, released, served_meanwhile
):
    assert to_race([known], [Bucket(16, 16, 0)], 9, barred, released) == [16]
    assert bool(served([known], barred).decisions) == served_meanwhile


def test_each_count_is_served_by_the_nearest_decision_and_far_ones_by_none():
    table = served([decision(16), decision(24), decision(100)]).winners(range(1, 81))
    assert {tokens: d.tokens for tokens, d in table.items()} == (
        dict.fromkeys(range(12, 20), 16)
        | dict.fromkeys(range(20, 34), 24)
        | dict.fromkeys(range(71, 81), 100)
    )


def test_a_winner_replaces_only_the_stock_that_it_beat():
    table = served([decision(16)], stock=lambda t: STOCK if t <= 17 else candidate(32))
    assert list(table.winners(range(1, 65))) == list(range(12, 18))

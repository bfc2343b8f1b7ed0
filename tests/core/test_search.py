"""What the search promotes, and what it does not."""

import functools
import itertools
import random

import pytest

from moe_autotune.records import Bucket
from moe_autotune.search.bench import HEATS
from moe_autotune.search.stats import Noise, judge
from promotion import promotion_rate
from sweep import search
from tests.core.search_bench import (
    FAMILY,
    ONE,
    ONE_ALLOWANCE,
    PRIOR,
    START,
    Bench,
    results,
    scattered,
)
from tests.samples import STOCK, candidate


def test_it_ends_with_the_fastest_that_it_timed():
    bench = Bench(noise=0.002)
    result = results(bench)[ONE]
    fastest = min(scattered(candidate) for _, candidate in bench.sampled)
    assert result.final
    assert scattered(result.winner) < 1.01 * fastest < 0.9
    assert result.winner_ms / result.stock_ms == pytest.approx(scattered(result.winner), rel=0.01)


@pytest.mark.parametrize("ticks", range(0, 60, 3))
def test_stopped_at_any_moment_it_has_a_safe_answer(ticks):
    bench = Bench(ticks=ticks)
    for result in results(bench, [ONE, Bucket(32, 32)]).values():
        assert not result.final
        assert result.winner == STOCK or (
            result.winner in bench.checked and scattered(result.winner) < 0.99
        )
    assert bench.clock <= ticks


def test_a_wrong_candidate_is_never_promoted_however_fast():
    wrong, right = candidate(n=32), candidate(n=128)
    bench = Bench(lambda c: {wrong: 0.01, right: 0.8}.get(c, 1.0), wrong=[wrong])
    found = search(bench, FAMILY, PRIOR, {ONE: STOCK}, {ONE: [wrong, right]})
    assert {result.winner for result in found} == {right}


@pytest.mark.parametrize(("time", "promoted"), [(0.985, False), (0.97, True)])
def test_a_winner_must_be_two_percent_faster(time, promoted):
    bench = Bench(lambda c: 1.0 if c == STOCK else time, noise=0)
    assert (results(bench, [Bucket(t, t) for t in (16, 24, 32)])[ONE].winner != STOCK) == promoted


def test_one_lucky_timing_promotes_nothing():
    luck = [0.5]
    bench = Bench(lambda c: luck.pop() if luck and c != STOCK else 1.0)
    assert results(bench)[ONE].winner == STOCK


def test_a_winner_that_later_fails_is_withdrawn():
    flaky, lives = candidate(n=32), [0.5] * 5
    bench = Bench(lambda c: (lives.pop() if lives else None) if c == flaky else 1.0)
    found = [r.winner for r in search(bench, FAMILY, PRIOR, {ONE: STOCK}, {ONE: [flaky]})]
    assert (found[0], found[-1]) == (flaky, STOCK)


def test_nothing_is_decided_where_stock_cannot_be_timed():
    assert results(Bench(lambda c: None if c == STOCK else 0.5)) == {}


def test_an_invalid_seed_never_reaches_the_bench():
    bench = Bench()
    results(bench, seeds=[candidate(n=48)])
    assert candidate(n=48) not in bench._ready_at


def test_equal_candidates_are_rarely_promoted_and_a_faster_one_nearly_always():
    """A quick form of `benchmarks/promotion.py`."""
    assert promotion_rate(100, 1.0, noise=0.05, seed=1, effort=ONE_ALLOWANCE) <= 0.02
    assert promotion_rate(100, 1.1, noise=0.05, seed=1, effort=ONE_ALLOWANCE) >= 0.95


@pytest.mark.parametrize("stalled", range(24))
def test_no_single_stalled_timing_changes_the_result(stalled):
    fast, timings = candidate(n=128), itertools.count()
    times = {STOCK: 1.0, fast: 0.9}
    bench = Bench(lambda c: times.get(c, 1.1) * (4 if next(timings) == stalled else 1), noise=0.002)
    result = results(bench, seeds=[fast])[ONE]
    assert result.winner == fast
    assert (result.stock_ms, result.winner_ms) == pytest.approx((1.0, 0.9), rel=0.01)


def test_stalls_promote_nothing_that_is_no_faster():
    rate = functools.partial(promotion_rate, noise=0.02, seed=2, stalls=0.1, effort=ONE_ALLOWANCE)
    assert rate(100, 1.0) <= 0.02
    assert rate(100, 1.1) >= 0.9


def test_a_winner_is_never_replaced_by_a_slower_candidate_that_also_beats_stock():
    best = candidate(n=128)
    bench = Bench(lambda c: {STOCK: 1.0, best: 0.8}.get(c, 0.83))
    found = search(bench, FAMILY, PRIOR, {ONE: STOCK}, {ONE: [best]}, START)
    assert {result.winner for result in found} == {best}


class LuckyInTheHeats(Bench):
    """The heats' routing happens to fill the tiles of 32 rows, and no other routing does."""

    def sample(self, bucket, candidate, routing):
        is_lucky = routing == HEATS and candidate.up["BLOCK_SIZE_M"] == 32
        return super().sample(bucket, candidate, routing) * (0.93 if is_lucky else 1)


def test_the_luck_of_the_heats_routing_promotes_nothing():
    bench = LuckyInTheHeats(lambda c: 1.0, noise=0.003)
    found = search(bench, FAMILY, PRIOR, {ONE: STOCK}, {ONE: [candidate(32)]}, START)
    assert {result.winner for result in found} == {STOCK}


def test_a_candidate_that_is_lucky_in_the_heats_does_not_keep_a_faster_one_from_its_final():
    lucky, fast = candidate(32), candidate(n=128)
    times = {STOCK: 1.0, lucky: 1.0, fast: 0.965}
    bench = LuckyInTheHeats(lambda c: times.get(c, 1.2), noise=0.003)
    assert results(bench, seeds=[lucky, fast], effort=START)[ONE].winner == fast


def test_a_routing_that_is_heavy_for_both_changes_no_gain_and_is_not_taken_for_a_stall():
    class Heavy(Bench):
        def sample(self, bucket, candidate, routing):
            timed.append((candidate, routing))
            return super().sample(bucket, candidate, routing) * (1 + routing % 3 / 2)

    fast, timed = candidate(n=128), []
    bench = Heavy(lambda c: {STOCK: 1.0, fast: 0.9}.get(c, 0.95), noise=0.002)
    result = results(bench, seeds=[fast])[ONE]
    assert result.winner == fast
    assert result.winner_ms / result.stock_ms == pytest.approx(0.9, rel=0.01)
    in_finals = [timing for timing in timed if timing[1] != HEATS]
    assert len(set(in_finals)) == len(in_finals) == 2 * len({routing for _, routing in in_finals})


def test_the_bar_keeps_up_with_any_number_of_finals():
    """A candidate that equals stock has a hundred finals, and hardly ever wins one of them."""
    rng, noise, false_wins = random.Random(0), Noise(), 0
    for _ in range(2000):
        noise.add_deviation(rng.gauss(0, 0.05))
    for _ in range(100):
        for lost_finals in range(100):
            gains, verdict = [], None
            while verdict is None and len(gains) < 12:
                gains.append(rng.gauss(0, 0.05) - rng.gauss(0, 0.05))
                verdict = judge(gains, noise, lost_finals)
            false_wins += bool(verdict)
    assert false_wins <= 1


def test_three_lucky_routings_on_a_quiet_device_are_no_proof():
    noise = Noise()
    for _ in range(2000):
        noise.add_deviation(0.002)
    assert judge([0.021, 0.025, 0.023], noise, 0) is None
    assert judge([0.021, 0.025, 0.023] * 3, noise, 0)

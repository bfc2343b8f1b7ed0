"""The search, on benches whose truth is known."""

import functools
import itertools
import math
import random
import zlib

import pytest

from moe_autotune.families import own_families
from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.families.triton_knobs import USE_TMA
from moe_autotune.records import Bucket
from moe_autotune.search.bench import HEATS, State
from moe_autotune.search.field import Field
from moe_autotune.search.prior import Prior
from moe_autotune.search.schedule import Search
from moe_autotune.search.shortlist import Shortlist
from moe_autotune.search.stats import Noise, judge
from promotion import promotion_rate
from sweep import search
from tests.samples import ENVIRONMENT, MIXTRAL, STOCK, candidate

FAMILY = TritonFamily(MIXTRAL, H100)
PRIOR = Prior(FAMILY, MIXTRAL, ENVIRONMENT.device, [])
ONE = Bucket(16, 16)
ONE_ALLOWANCE, START, TUNE = range(3)
"""The efforts that `search` takes."""


def scattered(candidate):
    """From 0.8 to 1.2, with stock at 1."""
    return 1.0 if candidate == STOCK else 0.8 + 0.4 * zlib.crc32(repr(candidate).encode()) / 2**32


class Bench:
    """Its clock advances by one for each sample, check and wait."""

    def __init__(
        self,
        truth=scattered,
        *,
        noise=0.01,
        ticks=math.inf,
        wrong=(),
        compile_ticks=None,
        family=FAMILY,
    ):
        self.sampled, self.checked, self.clock = [], set(), 0
        self._truth, self._noise, self._ticks, self._wrong = truth, noise, ticks, wrong
        self._compile_ticks, self._ready_at = compile_ticks or (lambda candidate: 0), {}
        self._random, self._family = random.Random(0), family

    def prepare(self, bucket, candidate):
        self._ready_at.setdefault(candidate, self.clock + self._compile_ticks(candidate))
        return True

    def state(self, bucket, candidate):
        return State.READY if self.clock >= self._ready_at[candidate] else State.COMPILING

    def wait(self):
        self.clock += 1

    def sample(self, bucket, candidate, routing):
        assert self.state(bucket, candidate) is State.READY
        assert self._family.is_valid(candidate)
        self.clock += 1
        self.sampled.append((bucket, candidate))
        truth = self._truth(candidate)
        return truth and truth * self._random.lognormvariate(0, self._noise)

    def check(self, bucket, candidate):
        self.clock += 1
        self.checked.add(candidate)
        return candidate not in self._wrong

    def time_left_s(self):
        return max(0, self._ticks - self.clock)


def results(bench, buckets=(ONE,), seeds=(), effort=ONE_ALLOWANCE, compilers=1):
    stocks = dict.fromkeys(buckets, STOCK)
    found = search(bench, FAMILY, PRIOR, stocks, dict.fromkeys(buckets, seeds), effort, compilers)
    return {result.bucket: result for result in found}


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


def test_the_two_gemms_get_the_configs_that_suit_each():
    def truth(pair):
        up, down = (math.log2(c["BLOCK_SIZE_N"]) for c in (pair.up, pair.down))
        return 1 + 0.15 * abs(up - 7) + 0.1 * abs(down - 8)

    winner = results(Bench(truth), seeds=[candidate(n=128)], effort=START)[ONE].winner
    assert (winner.up["BLOCK_SIZE_N"], winner.down["BLOCK_SIZE_N"]) == (128, 256)


def test_a_path_that_only_the_down_gemm_has_is_found():
    """No file and no estimate knows of it, as with vLLM's TMA path."""
    family = TritonFamily(MIXTRAL, H100, tma=True, down_tma=True)

    def truth(pair):
        return 1 - 0.08 * pair.down.get(USE_TMA, False)

    stocks = dict.fromkeys(LADDER[8:], STOCK)
    prior = Prior(family, MIXTRAL, ENVIRONMENT.device, [])
    found = search(Bench(truth, family=family), family, prior, stocks, compilers=8)
    winners = {result.bucket: result.winner for result in found}
    assert {truth(winner) for winner in winners.values()} == {0.92}


def test_samples_go_where_the_serving_time_is():
    busy, quiet, unused = Bucket(16, 16, 0.95), Bucket(24, 24, 0.05), Bucket(8, 8, 0)
    bench = Bench(lambda c: 1.0, noise=0.02)
    results(bench, [unused, quiet, busy])
    order = [bucket for bucket, _ in bench.sampled]
    assert order.count(busy) > order.count(quiet)
    first_timed = {}
    for at, (_, entrant) in enumerate(bench.sampled):
        first_timed = {entrant.up: at, entrant.down: at} | first_timed
    while_compiling = bench.sampled[: max(first_timed.values())]
    met = {bucket: len(rivals) for bucket, rivals in rivals_by_bucket(while_compiling).items()}
    assert 2 < met[unused] < met[busy] / 3, "a start may end here, and the traffic may move"
    assert len(rivals_by_bucket(bench.sampled)[unused]) > 2


def test_a_compilation_that_never_ends_does_not_hold_up_the_result():
    stuck, fast = candidate(n=32), candidate(n=128)
    bench = Bench(
        lambda c: 0.5 if c == fast else 1.0,
        ticks=300,
        compile_ticks=lambda c: math.inf if c == stuck else 5,
    )
    result = results(bench, seeds=[stuck, fast])[ONE]
    assert (result.winner, result.final) == (fast, False)


def test_a_search_that_a_passing_load_has_slowed_down_uses_its_time_and_finishes():
    bench = Bench(ticks=600, compile_ticks=lambda candidate: 300 * (bench.clock < 100))
    assert results(bench)[ONE].final


def test_equal_candidates_are_rarely_promoted_and_a_faster_one_nearly_always():
    """A quick form of `benchmarks/promotion.py`."""
    assert promotion_rate(100, 1.0, noise=0.05, seed=1, effort=ONE_ALLOWANCE) <= 0.02
    assert promotion_rate(100, 1.1, noise=0.05, seed=1, effort=ONE_ALLOWANCE) >= 0.95


LADDER = [Bucket(1 << power, 1 << power, 1 / 13) for power in range(13)]


def rivals_by_bucket(sampled):
    rivals = {}
    for bucket, entrant in sampled:
        rivals.setdefault(bucket, set()).update({entrant} - {STOCK})
    return rivals


def test_every_bucket_meets_two_rivals_before_any_meets_a_third():
    """Even the buckets without traffic, and although large tiles are slow to compile."""
    buckets = [Bucket(b.tokens, b.tokens, b.share * (b.tokens < 64)) for b in LADDER]
    bench = Bench(compile_ticks=lambda c: c.up["BLOCK_SIZE_M"])
    results(bench, buckets)
    third = next(
        end
        for end in range(len(bench.sampled))
        if any(len(met) > 2 for met in rivals_by_bucket(bench.sampled[: end + 1]).values())
    )
    opening = rivals_by_bucket(bench.sampled[:third])
    assert {bucket: len(met) for bucket, met in opening.items()} == dict.fromkeys(buckets, 2)
    assert len(set.union(*opening.values())) <= 8, "the buckets share their rivals"


@pytest.mark.parametrize(("failures", "decided"), [(3, True), (math.inf, False)])
def test_a_bucket_is_decided_only_once_two_rivals_have_run(failures, decided):
    entered = {}

    def truth(entrant):
        """The first rival runs, and then as many fail as `failures` says."""
        place = entered.setdefault(entrant, len(entered))
        return None if 1 < place <= 1 + failures else 1.0

    assert bool(results(Bench(truth))) == decided


def test_later_rounds_go_first_to_the_bucket_that_is_furthest_from_the_roofline():
    """At 64 and at 128 tokens, Mixtral's roofline is the same: it reads every expert."""

    class Uneven(Bench):
        def sample(self, bucket, candidate, routing):
            return super().sample(bucket, candidate, routing) * (3 if bucket == far else 1)

    for near, far in itertools.permutations([Bucket(64, 64, 0.5), Bucket(128, 128, 0.5)]):
        bench, rivals = Uneven(), {near: set(), far: set()}
        results(bench, sorted([near, far], key=lambda bucket: bucket.tokens))
        for bucket, entrant in bench.sampled:
            rivals[bucket].add(entrant)
            if len(rivals[bucket]) > 3:
                break
        assert bucket == far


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


def test_a_bucket_is_decided_even_when_the_others_have_used_every_timing():
    bench, rivals = Bench(), [candidate(n=32), candidate(n=128)]
    field = Field(bench, MIXTRAL, {ONE: STOCK})
    (race,) = field.races
    bench.prepare(ONE, STOCK)
    race.samples = 1000
    assert list(field.run_heats({race: field.admit(race, rivals)})) and race.rivals == set(rivals)


def configs_of(bench):
    return {config for entrant in bench._ready_at for config in (entrant.up, entrant.down)}


def test_further_rounds_go_on_while_they_find_something_and_end_long_before_the_time_does():
    def ever_better(entrant):
        """Each new candidate is a little faster than the last, up to the 150th."""
        return 0.998 ** min(places.setdefault(entrant, len(places)), 150)

    places, bench = {STOCK: 0}, Bench(ever_better, noise=0.001, ticks=100_000)
    result = results(bench, effort=START)[ONE]
    assert places[result.winner] >= 145 and result.final
    assert len(places) < 300 and bench.clock < 10_000


def test_winners_that_replace_each_other_by_luck_do_not_keep_the_search_going():
    bench = Bench(lambda c: 1.0 if c == STOCK else 0.8, noise=0.02, ticks=20_000)
    results(bench, effort=START)
    assert bench.clock < 5000


def test_tune_goes_on_longer_than_a_start_and_a_start_longer_than_the_course():
    benches = [Bench(lambda c: 1.0) for _ in range(3)]
    for bench, effort in zip(benches, (ONE_ALLOWANCE, START, TUNE), strict=True):
        assert results(bench, effort=effort)[ONE].winner == STOCK
    course, start, tune = (len(configs_of(bench)) for bench in benches)
    assert 1.5 * course < start < tune / 1.5


def test_a_round_takes_more_configs_with_more_compilers_or_if_they_are_compiled_already():
    def rounds(compilers, ticks):
        results(bench := Bench(compile_ticks=lambda c: ticks), LADDER[:6], compilers=compilers)
        first_seen = {}
        for entrant, at in bench._ready_at.items():
            first_seen = {entrant.up: at, entrant.down: at} | first_seen
        return len(set(first_seen.values()))

    assert rounds(2, ticks=3) > 2 * max(rounds(32, ticks=3), rounds(2, ticks=0))


class TurnsAway(Bench):
    """At one bucket only stock can be compiled, as when memory runs out there."""

    turned_away = 0

    def prepare(self, bucket, candidate):
        is_refused = bucket == LADDER[-1] and candidate != STOCK
        self.turned_away += is_refused
        return not is_refused and super().prepare(bucket, candidate)


def test_what_one_bucket_turns_away_is_still_raced_at_the_others():
    bench, fast = TurnsAway(lambda c: 1.0 if c == STOCK else 0.8), candidate(n=128)
    buckets = [LADDER[-1], LADDER[-2]]

    class OneRival(Shortlist):
        def candidates(self, standings, *, may_pair):
            return [fast]

    space, stocks = OneRival(FAMILY, PRIOR, 2), dict.fromkeys(buckets, STOCK)
    opened = Search(bench, [space], MIXTRAL, stocks, {}).open(buckets)
    assert {r.bucket: r.winner for r in opened} == {LADDER[-1]: STOCK, LADDER[-2]: fast}


def test_a_bucket_that_turns_everything_away_is_not_offered_every_pair_of_configs():
    bench, bucket = TurnsAway(), LADDER[-1]
    grouped = own_families(MIXTRAL, H100).members[-1]
    list(Search(bench, [grouped], MIXTRAL, {bucket: STOCK}, {}).finish())
    assert 0 < bench.turned_away <= sum(map(len, grouped.spaces.values()))


def test_a_bucket_where_no_rival_can_be_timed_does_not_use_up_the_others_configs():
    class Failing(Bench):
        def sample(self, bucket, candidate, routing):
            latency = super().sample(bucket, candidate, routing)
            return latency if bucket == ONE or candidate == STOCK else None

    results(bench := Failing(), [LADDER[-1], ONE])
    rivals = rivals_by_bucket(bench.sampled)
    assert len(rivals[LADDER[-1]]) <= 7 < len(rivals[ONE])


def test_nothing_more_is_compiled_once_the_time_is_over():
    class Slow(Bench):
        def prepare(self, bucket, candidate):
            self.clock += 1
            return super().prepare(bucket, candidate)

    results(bench := Slow(ticks=5), LADDER, seeds=[candidate(n=32), candidate(n=128)])
    assert bench.clock < 10


@pytest.mark.parametrize("ticks", [0, 1])
def test_a_seed_that_one_deadline_cuts_off_is_raced_under_the_next(ticks):
    seed = candidate(32, 32, 32, stages=2)
    bench = Bench(lambda c: 0.5 if c == seed else 1.0, ticks=ticks)
    whole = Search(bench, [Shortlist(FAMILY, PRIOR, 1)], MIXTRAL, {ONE: STOCK}, {ONE: [seed]})
    assert not list(whole.open([ONE]))
    bench._ticks = math.inf
    assert list(whole.finish())[-1].winner == seed


@pytest.mark.parametrize("further", range(1, 13, 2))
def test_stopped_in_a_further_round_it_is_finished_and_has_a_safe_answer(further):
    results(one_allowance := Bench())
    bench = Bench(ticks=(ticks := one_allowance.clock + further))
    result = results(bench, effort=START)[ONE]
    assert bench.clock == ticks and result.final
    assert result.winner in bench.checked and scattered(result.winner) < 0.9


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

"""Where the search's rounds spend their configs, timings and time."""

import itertools
import math

import pytest

from moe_autotune.families import own_families
from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.families.triton_knobs import USE_TMA
from moe_autotune.records import Bucket
from moe_autotune.search.field import Field
from moe_autotune.search.prior import Prior
from moe_autotune.search.schedule import Search
from moe_autotune.search.shortlist import Shortlist
from sweep import search
from tests.core.search_bench import (
    FAMILY,
    ONE,
    ONE_ALLOWANCE,
    PRIOR,
    START,
    TUNE,
    Bench,
    results,
    scattered,
)
from tests.samples import ENVIRONMENT, MIXTRAL, STOCK, candidate


def test_the_two_gemms_get_the_configs_that_suit_each():
    def truth(pair):
        up, down = (math.log2(c["BLOCK_SIZE_N"]) for c in (pair.up, pair.down))
        return 1 + 0.15 * abs(up - 7) + 0.1 * abs(down - 8)

    winner = results(Bench(truth), seeds=[candidate(n=128)])[ONE].winner
    assert (winner.up["BLOCK_SIZE_N"], winner.down["BLOCK_SIZE_N"]) == (128, 256)


def test_a_path_that_only_the_down_gemm_has_is_found():
    """No config file and no cost model knows of vLLM's TMA path."""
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
    assert len(places) < 250 and bench.clock < 10_000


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

"""What a first start covers, what it leaves out of its budget, and what its verdict admits."""

import dataclasses
import itertools
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from moe_autotune.measure.live import LiveBench
from moe_autotune.records import Decision, Measurement, Start
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from moe_autotune.warmup.team import Team
from tests.core.simulated import CLOCK, SHAPE, Simulated, use_clock
from tests.samples import ENVIRONMENT


@pytest.fixture
def cache(tmp_path, monkeypatch, caplog):
    use_clock(monkeypatch)
    caplog.set_level(logging.INFO)
    return tmp_path / "cache"


@pytest.fixture
def pass_time(monkeypatch):
    """A function that moves the clock of every deadline forward."""
    monotonic, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped))
    return skipped.append


class OnGpu(Simulated):
    """It gets the full search. `before_run` is given each call's candidate and token count."""

    environment = ENVIRONMENT

    def __init__(self, max_tokens=8, before_run=lambda candidate, tokens: None, **options):
        super().__init__(max_tokens, **options)
        self.before_run = before_run

    def run(self, candidate, layer, hidden, weights, ids):
        self.before_run(candidate, len(hidden))
        return super().run(candidate, layer, hidden, weights, ids)


def once(action):
    """A `before_run` that acts the first time that a count is run, as a first-use build does."""
    seen = set()
    return lambda candidate, tokens: tokens in seen or (seen.add(tokens), action())


def test_the_engines_builds_do_not_use_up_the_budget(cache, pass_time, caplog):
    (summary,) = OnGpu(before_run=once(lambda: pass_time(100))).start(cache).led
    assert summary.decided == summary.planned == [1, 2, 4, 8]
    assert caplog.text.count("the engine took 400.") == 1


def test_a_start_with_nothing_to_build_does_not_mention_builds(cache, caplog, monkeypatch):
    monkeypatch.setattr("moe_autotune.warmup.budget._LEAST_BUILD_S", 30)
    assert OnGpu().start(cache).winners
    assert "the engine took" not in caplog.text


@pytest.mark.parametrize("failing_call", [1, 20])
def test_a_failed_build_is_not_tried_again_and_ends_only_its_own_group(cache, caplog, failing_call):
    calls, failures = itertools.count(1), []

    def build(candidate, tokens):
        if next(calls) >= failing_call and candidate == broken.stock(tokens):
            failures.append(tokens)
            raise RuntimeError("ninja failed")

    broken, sound = OnGpu(before_run=build), OnGpu()
    sound.shape = dataclasses.replace(SHAPE, inter_size=32)
    warm_up(lambda: [broken, sound], Server(), Settings(cache), Ranks())
    assert len(failures) == 1 and caplog.text.count("ninja failed") == 1
    assert broken.winners == {} != sound.winners


def test_a_rank_waits_for_the_builds_of_another_before_its_budget_starts(cache, monkeypatch):
    """The wait for a rank that has not even begun is over long before these builds are."""
    monkeypatch.setattr("moe_autotune.warmup.budget._LATE_SHARE", 0.005)
    quick, slow = OnGpu(), OnGpu(before_run=once(lambda: time.sleep(0.5)))
    store = HashStore()
    with ThreadPoolExecutor() as pool:
        starts = [
            pool.submit(adapter.start, cache, Ranks(store, rank, 2), 100)
            for rank, adapter in enumerate((quick, slow))
        ]
    assert not any(start.exception() for start in starts)
    assert set(slow.timed) == {4, 8}, "it was given its share of the buckets"
    assert quick.winners == slow.winners != {}


def test_every_group_is_decided_before_any_has_a_second_round(cache):
    met = []
    groups = [OnGpu(128), OnGpu(128)]
    groups[1].shape = dataclasses.replace(SHAPE, inter_size=32)
    for group in groups:
        group.noise = lambda: met.append(CLOCK.last) or 1
    warm_up(lambda: groups, Server(token_counts=[64, 128]), Settings(cache), Ranks())
    met = [timing for timing in met if timing[1] in (64, 128)]  # others are of latency rows
    races = [(group, tokens) for group, tokens, _ in met]
    last_opened = max(races.index(race) for race in set(races))
    opened = {race: {ms for *of, ms in met[:last_opened] if tuple(of) == race} for race in races}
    assert len(opened) == 4 and all(len(times) <= 3 for times in opened.values())
    assert len({ms for *_, ms in met}) > 3, "later rounds brought more rivals"


def test_a_start_that_gets_no_result_does_not_count_towards_settling(cache, pass_time, caplog):
    for _ in range(4):
        assert Simulated(noise=lambda: pass_time(100) or 1).start(cache).winners == {}
    assert read_cache(cache).read(Start) == []
    assert "not decided at 1, 2, 4, 8 tokens; restart" in caplog.text
    assert Simulated().start(cache).winners


def test_the_verdict_counts_what_was_planned_and_names_what_is_left(cache, pass_time, caplog):
    slow_at_four = Simulated(noise=lambda: (CLOCK.last[1] == 4 and pass_time(50)) or 1)
    (summary,) = slow_at_four.start(cache).led
    assert (summary.planned, summary.decided) == ([1, 2, 4, 8], [1, 2])
    assert "2 of 4 planned token counts are decided, and 2 of 4 buckets serve" in caplog.text
    assert "not decided at 4, 8 tokens; restart" in caplog.text
    assert "a longer search may find more at 1, 2 tokens" in caplog.text

    Simulated().start(cache, mode=Mode.USE)
    assert "not decided at 4, 8 tokens; a start in mode tune" in caplog.text
    resumed = Simulated().start(cache)
    assert list(dict.fromkeys(resumed.timed))[:2] == [4, 8]
    assert caplog.messages[-1].endswith("says nothing about a GPU)"), "nothing is left"


def test_one_unstable_bucket_costs_only_itself(cache, caplog):
    """Stock, which takes 10 ms, is unsteady at one token."""
    jitter = itertools.cycle([1, 9, 2, 30, 1, 14, 5])
    adapter = Simulated(noise=lambda: next(jitter) if CLOCK.last[1:] == (1, 10) else 1).start(cache)
    assert 1 not in adapter.winners
    for kind in (Decision, Measurement):
        assert {record.tokens for record in read_cache(cache).read(kind)} == {2, 4, 8}
    assert "unstable at 1 tokens" in caplog.text


def test_a_few_stalled_timings_do_not_make_a_bucket_unstable(cache):
    stalls = itertools.cycle([1, 1, 1, 8, 1, 1, 1, 1, 5])
    (summary,) = OnGpu(noise=lambda: next(stalls)).start(cache).led
    assert summary.decided == [1, 2, 4, 8]


def test_a_winner_from_unstable_timings_must_win_again_once_they_are_steady(cache, monkeypatch):
    """Every rival takes 11 ms. Stock takes 10 ms, but far longer at 128 tokens at first."""
    slowdowns, is_steady, verdicts = itertools.cycle([1.4, 2, 1.7]), LiveBench.is_steady, []

    def is_noisy():
        return CLOCK.last[1] == 128 and False not in verdicts

    def noise():
        usual = CLOCK.last[2]
        return 11 / usual if usual != 10 else next(slowdowns) if is_noisy() else 1

    def judged(bench, bucket):
        verdicts.append(is_steady(bench, bucket))
        return verdicts[-1]

    monkeypatch.setattr(LiveBench, "is_steady", judged)
    layer = OnGpu(128, noise=noise)
    warm_up(lambda: [layer], Server(token_counts=[128, 64]), Settings(cache), Ranks())
    assert False in verdicts and layer.winners == {}
    assert [decision.stock_won for decision in read_cache(cache).read(Decision)] == [True, True]


def test_the_time_that_one_rank_spends_before_they_meet_is_not_in_its_budget(cache, pass_time):
    store, budget = HashStore(), Budget(60)
    Ranks(store, 1, 2).publish("present/1", {})
    Ranks(store, 1, 2).publish("entered/1", True)
    pass_time(9)
    Team(Ranks(store, 0, 2), budget).meet([])
    assert budget.spent_s < 1

"""Counting steps, and what later starts make of the counts."""

import pytest

from moe_autotune.monitor.counter import PERIOD_S, StepCounter
from moe_autotune.policy.traffic import Load, summarize
from moe_autotune.records import DAY_S, StepCount, Traffic
from moe_autotune.store.cache import Cache
from moe_autotune.store.spool import EXACT_COUNTS, compact
from tests.samples import MIXTRAL

NOON = 20_000.5 * DAY_S


@pytest.fixture
def saves():
    return []


@pytest.fixture
def counter(saves):
    return StepCounter([MIXTRAL], "default", "writer", saves.extend)


def test_an_idle_server_saves_nothing(counter, saves):
    for second in range(200):
        counter.tick(NOON + second)
    counter.stop()
    assert saves == []


def test_a_new_count_is_saved_at_once_and_a_known_one_every_minute(counter, saves):
    for second, tokens in enumerate([1, 1, 8, 1]):
        counter.count(tokens, tokens)
        counter.tick(NOON + second)
    assert [w.counts for w in saves] == [((1, 1, 1),), ((1, 1, 2), (8, 8, 1))]
    counter.tick(NOON + 2 + PERIOD_S)
    assert saves[-1].counts == ((1, 1, 3), (8, 8, 1))


def test_an_endless_stream_of_new_counts_does_not_save_every_second(counter, saves):
    for second in range(3600):
        counter.count(second + 1, second + 1)
        counter.tick(NOON + second)
    assert 60 <= len(saves) <= 81


def test_no_step_is_lost_or_counted_twice_across_saves_and_days(counter, saves):
    for hour in range(30):
        counter.count(3, 4)
        counter.tick(NOON + 3600 * hour)
    days = Cache(saves + saves).read(Traffic)
    assert [w.counts for w in days] == [((3, 4, 12),), ((3, 4, 18),)]


def test_traffic_adds_up_over_writers_and_halves_in_a_week():
    workloads = [
        Traffic(MIXTRAL, "default", "a", 0, (StepCount(2, 4, 10),), NOON),
        Traffic(MIXTRAL, "default", "b", 0, (StepCount(4, 4, 20),), NOON - 7 * DAY_S),
        Traffic(MIXTRAL, "default", "c", 0, (StepCount(9, 9, 99),), NOON - 29 * DAY_S),
    ]
    assert summarize(workloads, NOON) == {4: Load(steps=20, real_tokens=3)}


def test_a_saved_record_stays_small_and_keeps_frequent_counts_exact():
    counts = compact({(t, t): 1 for t in range(1, 8193)} | {(4099, 4099): 50})
    assert len(counts) < EXACT_COUNTS + 64
    assert StepCount(4099, 4099, 50) in counts
    assert sum(count.steps for count in counts) == 8191 + 50

"""A fleet in which one host's clock is ahead."""

import time
from unittest import mock

import pytest

from moe_autotune.commands.cache import bans
from moe_autotune.policy.recorded import RecordedGroup
from moe_autotune.records import DAY_S, Decision, Measurement, StepCount, StockRange, Traffic
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import read_cache, update_cache
from tests.core.simulated import SHAPE, Simulated, use_clock
from tests.samples import STOCK


@pytest.fixture(autouse=True)
def _simulate(monkeypatch):
    use_clock(monkeypatch)


def shifted(seconds):
    real = time.time
    return mock.patch("time.time", lambda: real() + seconds)


def count(cache, writer):
    now = time.time()
    traffic = Traffic(SHAPE, "default", writer, int(now // DAY_S), (StepCount(1, 1, 1),), now)
    return {each.writer for each in update_cache(cache, Cache([traffic])).read(Traffic)}


def test_saves_from_a_clock_a_month_ahead_erase_nobodys_traffic(cache):
    count(cache, "right")
    with shifted(30 * DAY_S):
        count(cache, "ahead")
        assert count(cache, "also ahead") == {"right", "ahead", "also ahead"}


def test_a_fleet_that_serves_every_day_keeps_four_weeks(cache):
    for day in range(40):
        with shifted(day * DAY_S):
            kept = count(cache, f"{day:02}")
    assert min(kept) in ("11", "12") and max(kept) == "39"


def test_the_records_that_replace_a_banned_winners_win_over_a_clock_that_was_ahead(cache):
    with shifted(3600):
        banned = Simulated(2).start(cache).winners[1]
    update_cache(cache, Cache(bans(read_cache(cache), short_id(banned))))
    served = Simulated(2).start(cache).winners
    held = read_cache(cache)
    assert {d.tokens: d.winner for d in held.read(Decision)} == served
    assert {m.tokens: m.candidate for m in held.read(Measurement) if m.latency_ms} == served
    assert banned not in served.values() and Simulated(2).start(cache).timed == []


def test_the_last_start_says_what_stock_is_whatever_the_clock_of_an_earlier_one(cache):
    layer, scope = Simulated(2), (Simulated.environment, SHAPE)
    layer.config_file = lambda: "E=16.json"
    update_cache(cache, Cache([StockRange(*scope, "E=16.json", 2, 9, STOCK, time.time() + 3600)]))
    layer.start(cache)
    assert [each.stock for each in RecordedGroup(read_cache(cache), *scope).ranges] == [
        layer.stock(1)
    ]

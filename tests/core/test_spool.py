"""Traffic's way from many servers into one cache."""

import multiprocessing
import os
import time
from dataclasses import replace

import pytest

from moe_autotune.records import DAY_S, Routing, StepCount, Traffic
from moe_autotune.store import file, spool
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache
from moe_autotune.store.spool import Spool
from moe_autotune.store.writer import CacheWriter
from tests.core.saving import in_saver
from tests.samples import MIXTRAL

WRITERS, SAVES = (32, 50) if os.environ.get("STRESS") else (4, 5)


def traffic(writer, steps, days_ago=0):
    at = time.time() - days_ago * DAY_S
    return Traffic(MIXTRAL, "default", writer, int(at // DAY_S), (StepCount(1, 1, steps),), at)


def steps_in(cache):
    held = cache if isinstance(cache, Cache) else read_cache(cache)
    return sum(count.steps for record in held.read(Traffic) for count in record.counts)


def becomes(cache, steps):
    for _ in range(1200):
        if steps_in(cache) == steps:
            return True
        time.sleep(0.05)
    return False


@pytest.fixture
def no_rest(monkeypatch):
    monkeypatch.setattr(spool, "REST", 0)


def test_a_fleet_keeps_four_weeks_in_one_record_a_day(cache, no_rest):
    for day in range(30):
        Spool(cache).write([traffic(f"pod {day} {pod}", 2, day + 0.001) for pod in range(20)])
    Spool(cache).fold_if_due()
    assert (len(read_cache(cache).read(Traffic)), steps_in(cache)) == (28, 28 * 20 * 2)


def test_a_writers_totals_count_once_whichever_process_saves_and_however_often(cache, no_rest):
    sampled = Routing(MIXTRAL, "default", "a", traffic("a", 1).day, 1, (1, 2), time.time())
    Spool(cache).write([sampled, replace(sampled, writer="b")])
    for steps in (5, 7, 7):
        Spool(cache).write([traffic("a", steps), traffic("b", 1)])
        Spool(cache).fold_if_due()
    assert steps_in(cache) == 8
    assert [each.sums for each in read_cache(cache).read(Routing)] == [(2, 4)]


def test_a_writer_whose_clock_is_ahead_hides_no_later_steps(cache, no_rest):
    Spool(cache).write([replace(traffic("ahead", 1), at=time.time() + 600)])
    for steps in (255, 300, 70_000):
        Spool(cache).write([traffic("b", steps)])
        Spool(cache).fold_if_due()
        assert steps_in(cache) == 1 + steps


def test_two_fleets_add_up_when_their_caches_are_merged(cache, tmp_path):
    merged = Cache()
    for path in (cache, tmp_path / "other", cache):
        Spool(path).write([traffic("a", 3)])
        Spool(path).fold_if_due()
        merged.merge(read_cache(path))
    assert steps_in(merged) == 6


def test_the_lock_is_taken_once_a_rest_however_many_servers_save(cache, monkeypatch):
    taken, locked = [], file.locked
    monkeypatch.setattr(file, "locked", lambda *call: taken.append(call) or locked(*call))
    monkeypatch.setattr(spool, "REST", 1e6)
    for pod in range(50):
        Spool(cache).write([traffic(str(pod), 1)])
        assert bool(Spool(cache).fold_if_due()) == bool(pod)
    assert len(taken) == 1


def test_what_was_saved_in_a_rest_reaches_the_cache_after_it_with_no_further_save(
    cache, monkeypatch
):
    in_saver(
        monkeypatch,
        "from moe_autotune.store import spool; spool.REST = 1e6; spool._MOST_REST_S = 2",
    )
    writer = CacheWriter(cache)
    for steps in (1, 9):
        writer.add([traffic(writer.id, steps)])
        assert writer.flush(60)
    assert becomes(cache, 9)


def test_a_damaged_file_costs_only_itself_and_old_days_are_cleared(cache, no_rest, monkeypatch):
    Spool(cache).write([traffic("a", 1), traffic("b", 1)])
    next(cache.parent.glob("*.traffic/*/*.msgpack")).write_bytes(b"torn")
    Spool(cache).fold_if_due()
    later = time.time() + 3 * DAY_S
    monkeypatch.setattr(time, "time", lambda: later)
    Spool(cache).fold_if_due()
    assert steps_in(cache) == 1 and not [*cache.parent.glob("*.traffic/*/*")]


def test_many_writers_lose_no_step(cache):
    def serve():
        writer = CacheWriter(cache)
        for steps in range(1, SAVES + 1):
            writer.add([traffic(writer.id, steps)])
            writer.flush(600)

    servers = [multiprocessing.get_context("fork").Process(target=serve) for _ in range(WRITERS)]
    for server in servers:
        server.start()
    for server in servers:
        server.join()
    while wait_s := Spool(cache).fold_if_due():
        time.sleep(wait_s)
    assert steps_in(cache) == WRITERS * SAVES

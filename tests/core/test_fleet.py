"""Whole starts: one after another, side by side as replicas, and together as ranks."""

import dataclasses
import itertools
import logging
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from torch.distributed import HashStore

from moe_autotune.commands.cache import bans
from moe_autotune.deadline import Deadline
from moe_autotune.monitor.reporter import Reporter
from moe_autotune.monitor.summary import Summary
from moe_autotune.policy.forecast import Forecast
from moe_autotune.policy.observed import band_of, step_sums
from moe_autotune.policy.served import weighted_gain
from moe_autotune.records import Decision, Measurement, Routing, Start, Table, Traffic
from moe_autotune.settings import Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.journal import Journal
from moe_autotune.store.spool import compact
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.ranks import Ranks
from tests.core.saving import in_saver
from tests.core.simulated import CLOCK, SHAPE, Simulated, use_clock
from tests.samples import ENVIRONMENT, decision

_writers = itertools.count()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    use_clock(monkeypatch)
    return tmp_path / "cache"


def serve(cache, steps, name="default"):
    counts = compact({(tokens, tokens): count for tokens, count in Counter(steps).items()})
    update_cache(cache, Cache([Traffic(SHAPE, name, f"w{next(_writers)}", 1, counts, time.time())]))


def observe(cache, tokens, loads, steps=100, name="default"):
    sums = tuple((steps * step_sums(tokens, np.array(loads))).tolist())
    owner = name, f"w{next(_writers)}", 1
    update_cache(cache, Cache([Routing(SHAPE, *owner, band_of(tokens), sums, time.time())]))


def steady_traffic(rng):
    decode = [max(1, round(rng.gauss(20, 5))) for _ in range(1500)]
    return decode + [min(256, 1 + int(rng.lognormvariate(4.5, 0.6))) for _ in range(150)]


def raced_by(start, cache):
    before = set(read_cache(cache).read(Decision))
    start()
    return {d.tokens for d in set(read_cache(cache).read(Decision)) - before}


@pytest.mark.parametrize("seed", range(3))
def test_steady_traffic_settles_in_three_starts_and_a_shift_reopens_only_its_buckets(cache, seed):
    rng, timings = random.Random(seed), []
    for _ in range(10):
        timings.append(len(Simulated(256).start(cache).timed))
        serve(cache, steady_traffic(rng))
    assert min(timings[:2]) > 0
    assert timings[3:] == [0] * 7

    decided = {d.tokens for d in read_cache(cache).read(Decision)}
    new = next(tokens for tokens in range(180, 256) if tokens not in decided)
    serve(cache, [new] * 5000)
    assert raced_by(lambda: Simulated(256).start(cache), cache) == {new}
    assert Simulated(256).start(cache).timed == []


def test_a_drift_in_routing_reopens_its_bucket_with_the_old_winner_as_a_candidate(cache):
    serve(cache, [2] * 100 + [16] * 100)
    observe(cache, 16, [2] * 16)
    Simulated(16).start(cache)
    update_cache(cache, Cache(Start(Simulated.environment, SHAPE, w, time.time()) for w in "ab"))
    observe(cache, 16, [3, 1] + [2] * 14)
    assert Simulated(16).start(cache).timed == []

    old = next(d for d in read_cache(cache).read(Decision) if d.tokens == 16)
    observe(cache, 16, [16, 12, 4], steps=1000)
    adapter, seen = Simulated(16), []
    adapter.run = lambda c, layer, h, w, ids: (
        seen.append((c, len(ids.unique()))) or Simulated.run(adapter, c, layer, h, w, ids)
    )
    assert raced_by(lambda: adapter.start(cache), cache) == {16}
    assert next(active for candidate, active in seen if candidate == old.winner) in (5, 6)
    assert {
        m.tokens for m in read_cache(cache).read(Measurement) if m.distribution == "observed"
    } == {16}


def test_two_pools_on_one_cache_settle_and_keep_their_own_winners_and_rows(cache):
    def start(name):
        adapter = Simulated(16)
        if name == "skewed":  # here another config is fastest
            adapter.noise = lambda: 0.1 if CLOCK.last[2] not in (10, fastest) else 1
        return adapter.start(cache, workload=name)

    for name, loads in (("even", [2] * 16), ("skewed", [16, 12, 4])):
        serve(cache, [16] * 100, name)
        observe(cache, 16, loads, name=name)
    even = start("even")
    fastest = next(round(d.winner_ms) for d in read_cache(cache).read(Decision) if d.tokens == 16)
    skewed = start("skewed")
    assert skewed.winners[16] != even.winners[16]
    start("even"), start("skewed")
    for name, first in (("even", even), ("skewed", skewed)) * 2:
        again = start(name)
        assert (again.timed, again.winners[16]) == ([], first.winners[16])
    assert all(row.latency_ms for row in read_cache(cache).read(Measurement))


def test_a_read_only_file_in_a_writable_folder_is_served_and_left_alone(cache, caplog):
    tuned = Simulated().start(cache)
    cache.chmod(0o444)
    before, larger = cache.read_bytes(), Simulated(32).start(cache)
    assert larger.timed == [] and tuned.winners.items() <= larger.winners.items()
    assert cache.read_bytes() == before
    assert caplog.text.count("it is read-only") == 1


def test_a_slow_save_leaves_time_to_install(cache, monkeypatch):
    in_saver(monkeypatch, "import time; time.sleep(10); raise SystemExit")
    adapter = Simulated()

    def install(winners):
        Simulated.install(adapter, winners)
        monkeypatch.setattr(CacheWriter.flush, "__defaults__", (0,))

    adapter.install = install
    assert adapter.start(cache, budget_s=5).winners
    assert not cache.exists()


def test_a_busy_device_promotes_nothing_and_the_next_start_tries_again(cache, caplog):
    # Each candidate has a jitter of its own, so that no order of timings makes stock look steady.
    jitter = defaultdict(lambda: itertools.cycle([1, 9, 2, 30, 1, 14, 5]))
    for _ in range(4):
        assert Simulated(noise=lambda: next(jitter[CLOCK.last])).start(cache).winners == {}
    assert caplog.text.count("timings are unstable") == 1
    assert read_cache(cache).size() == 0
    assert Simulated().start(cache).winners


def test_replicas_that_start_at_once_share_the_work(cache, tmp_path):
    alone = Simulated().start(tmp_path / "other")
    with ThreadPoolExecutor() as pool:
        replicas = list(pool.map(lambda _: Simulated().start(cache), range(4)))
    assert all(replica.winners == alone.winners for replica in replicas)
    assert len(read_cache(cache).read(Start)) == 1
    assert sum(len(replica.timed) for replica in replicas) < 2 * len(alone.timed)


def test_a_replica_does_not_wait_past_its_budget_for_one_that_hangs(cache, caplog):
    journal = Journal(cache, Simulated.environment, SHAPE)
    journal.verify_writable()
    with journal.turn(Deadline.after(0)):
        assert Simulated().start(cache, budget_s=0.5).winners == {}
    assert "another replica is still tuning" in caplog.text


def start_ranks(adapters, caches, budget_s=60):
    store = HashStore()
    with ThreadPoolExecutor() as pool:
        return [
            pool.submit(adapter.start, cache, Ranks(store, rank, len(adapters)), budget_s)
            for rank, (adapter, cache) in enumerate(zip(adapters, caches, strict=True))
        ]


def test_ranks_that_share_no_disk_split_the_buckets_and_agree(cache, tmp_path):
    ranks, caches = [Simulated(32) for _ in range(3)], [cache, tmp_path / "b", tmp_path / "c"]
    for future in start_ranks(ranks, caches):
        future.result()
    assert [set(rank.timed) for rank in ranks[1:]] == [{4, 8}, {16, 32}]
    assert ranks[0].winners == ranks[1].winners == ranks[2].winners != {}
    assert ranks[0].led[0].ranks_differing == 0
    assert len({tuple(read_cache(path).read(Decision)) for path in caches}) == 1


def test_a_rank_that_fails_costs_only_its_buckets_and_is_named(cache, caplog):
    ranks = [Simulated(), Simulated()]
    ranks[1].family = None
    leader, helper = start_ranks(ranks, [cache, cache])
    assert helper.exception() and not leader.exception()
    assert ranks[0].winners.keys() == {1, 2}
    assert ranks[0].led[0].ranks_differing == 1
    assert "ranks [1] do not serve this rank's table" in caplog.text
    assert raced_by(lambda: Simulated().start(cache), cache) == {4, 8}


@pytest.mark.parametrize("stalled", [0, 1])
def test_no_rank_waits_for_a_stalled_one_past_the_grace(cache, monkeypatch, stalled):
    monkeypatch.setattr("moe_autotune.warmup.budget.GRACE_S", 0.2)
    ranks, other_is_done = [Simulated(), Simulated()], threading.Event()
    ranks[stalled].noise = lambda: float(other_is_done.wait(60))
    start = ranks[1 - stalled].start
    ranks[1 - stalled].start = lambda *call: (start(*call), other_is_done.set())
    assert not any(future.exception() for future in start_ranks(ranks, [cache, cache], budget_s=2))
    assert other_is_done.is_set()


def test_a_copy_in_mode_use_pins_the_digest_until_its_winner_is_banned(cache, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    tuned = Simulated().start(cache)
    (table,) = read_cache(cache).read(Table)
    (tmp_path / "copy").write_bytes(cache.read_bytes())
    serve(tmp_path / "copy", [7] * 1000)
    assert Simulated().start(tmp_path / "copy", mode=Mode.USE).timed == []
    assert caplog.text.count(f"table {table.digest}") == 2

    banned = tuned.winners[8]
    update_cache(cache, Cache(bans(read_cache(cache), short_id(banned))))
    upgraded = Simulated()
    upgraded.environment = dataclasses.replace(tuned.environment, engine_version="9")
    for adapter in (Simulated(), upgraded):
        assert adapter.start(cache).winners and banned not in adapter.winners.values()
    assert len(read_cache(cache).read(Table)) == 3


def test_the_gain_is_weighted_by_time_and_counts_on_stock_gain_nothing():
    winners = {1: decision(1, shape=SHAPE, stock_ms=2.0, winner_ms=1.0)}
    assert (weighted_gain(SHAPE, {1: 3}, winners), weighted_gain(SHAPE, {8: 5}, winners)) == (2, 1)
    mixed = weighted_gain(SHAPE, {1: 1, 8: 1}, winners)
    assert 1 < mixed < 4 / 3, "a step of 8 tokens takes longer than one of 1"


def test_the_metrics_give_the_share_of_steps_that_winners_served():
    summary = Summary(
        ENVIRONMENT, SHAPE, Mode.TUNE, "", 8, {}, Forecast(), winners={1: decision(1)}
    )
    reporter = Reporter("default", CacheWriter(Path("unused")))
    reporter.add(summary, Simulated(), sample_routing=False)
    values = {name: value for name, _, value in reporter._samples({1: 3, 8: 1})}
    assert values["tuned_step_ratio"] == 0.75 and 1 < values["layer_gain_ratio"] < 1.5

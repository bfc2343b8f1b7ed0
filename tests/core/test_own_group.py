"""Our kernels' group where it meets routing samples, pins, bans, crashes, upgrades and ranks."""

import csv
import dataclasses
import logging
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import HashStore

from moe_autotune.families.own_names import DECODE, GROUPED
from moe_autotune.measure.inputs import Inputs
from moe_autotune.measure.routing import RACE_ROUTING
from moe_autotune.monitor.summary import Reason
from moe_autotune.policy import forecast
from moe_autotune.policy.roofline import Roofline, roofline_of
from moe_autotune.records import Bucket, Decision, Measurement, Rejection
from moe_autotune.settings import Kernels, Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.deaths import Ending
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.journal import Journal
from moe_autotune.warmup import race
from moe_autotune.warmup.ranks import Ranks
from tests.core.simulated import use_clock
from tests.core.simulated_own import SAFE, SHAPE, Backend, Ours, sample_routing
from tests.samples import ENVIRONMENT, MIXTRAL

WITH_SPREAD = SAFE | {3: DECODE, 4: DECODE}
ENGINE_ONLY = {"kernels": Kernels.ENGINE}


@pytest.fixture(autouse=True)
def clock(monkeypatch, caplog):
    use_clock(monkeypatch)
    caplog.set_level(logging.INFO)


def test_a_kernel_that_loses_on_shared_experts_is_not_served_without_samples(cache, caplog):
    ours = Ours().start(cache)
    assert ours.served() == SAFE and "a faster one loses when tokens share" in caplog.text
    assert {3, 4, 16} <= ours.backend.winners.keys()
    assert ours.led[1].raced == {4, 16}
    again = Ours().start(cache)
    assert (again.winners, again.timed, again.backend.timed) == (ours.winners, [], [])


def test_samples_of_spread_tokens_let_it_serve_that_workload_only(cache):
    Ours().start(cache)
    sample_routing(cache, active=8)
    assert Ours().start(cache).served() == WITH_SPREAD
    assert Ours().start(cache, workload="drafts", mode=Mode.USE).served() == SAFE


def test_it_stops_serving_once_the_samples_show_shared_experts(cache):
    sample_routing(cache, active=8)
    assert Ours().start(cache).served() == WITH_SPREAD
    sample_routing(cache, active=2)
    assert Ours().start(cache, mode=Mode.USE).served() == SAFE


def test_a_win_with_padding_rows_does_not_serve_a_full_batch_that_it_loses(cache, monkeypatch):
    monkeypatch.setattr(forecast, "plan_buckets", lambda *given, **named: [Bucket(4, 3)])
    sample_routing(cache, active=8)
    ours = Ours()

    def run(candidate, layer, hidden, weights, ids, **options):
        ours.ms = lambda family, tokens: 1 if (ids < 0).any() else 100
        return Ours.run(ours, candidate, layer, hidden, weights, ids)

    ours.run = run
    assert ours.start(cache).winners == {} and ours.launched


def test_a_rank_whose_own_journal_has_a_crash_of_theirs_is_given_no_buckets(cache, tmp_path):
    leader, other, store = Ours(), Ours(), HashStore()
    crashed = other.family.members[1].widest()[0]
    Journal(tmp_path / "other", other.environment, SHAPE).record_failure(
        crashed, Ending.DEVICE_FAULT
    )
    with ThreadPoolExecutor() as pool:
        leading = pool.submit(leader.start, cache, Ranks(store, 0, 2))
        other.start(tmp_path / "other", Ranks(store, 1, 2))
    assert leading.result().served() == SAFE and other.timed == []
    assert {candidate.family for candidate in other.launched} == {DECODE}


def test_the_decode_kernel_serves_no_count_above_one_at_which_it_won(cache):
    ours = Ours()
    ours.ms = lambda family, tokens: 1 if family == DECODE and tokens <= 4 else 100
    assert ours.start(cache).served() == dict.fromkeys((1, 2, 3, 4), DECODE)


def test_a_winner_that_the_backend_already_has_must_be_beaten_too(cache):
    before = Ours()
    before.backend.gain = 2
    before.start(cache, **ENGINE_ONLY)
    assert before.winners == {} and 8 in before.backend.winners
    assert Ours().start(cache).served() == {1: DECODE}


def test_turned_off_they_serve_nothing_and_the_backend_is_searched_again(cache):
    Ours().start(cache)
    without = Ours().start(cache, **ENGINE_ONLY)
    assert without.launched == set() and {1, 2, 8} <= without.backend.winners.keys()


def test_a_pin_from_before_our_kernels_keeps_them_out_and_is_no_fault(cache, caplog):
    (old,) = Ours().start(cache, **ENGINE_ONLY).led
    Ours().start(cache)
    caplog.clear()
    pinned = Ours().start(cache, pin=(old.digest,))
    assert pinned.launched == set() and pinned.led[0].verdict[1] is Reason.NOT_PINNED
    assert pinned.led[1].digest == old.digest and "WARNING" not in caplog.text


def test_a_pin_of_theirs_obeys_a_ban_and_an_upgrade(cache, run):
    first = Ours().start(cache)
    pin = tuple(summary.digest for summary in first.led)
    assert Ours().start(cache, pin=pin).winners == first.winners
    upgraded = Ours(source="2").start(cache, pin=pin)
    assert upgraded.winners == {} and upgraded.backend.winners == first.backend.winners
    assert not run("cache", "ban", short_id(first.winners[8])).error
    assert Ours().start(cache, pin=pin).served() == {1: DECODE, 2: DECODE}


def test_a_banned_winner_never_runs_again_and_another_takes_its_place(cache, run):
    banned = Ours().start(cache).winners[1]
    assert not run("cache", "ban", short_id(banned)).error
    after = Ours().start(cache)
    assert after.served() == SAFE and banned not in after.launched


def test_a_new_release_of_our_kernels_races_before_it_serves(cache, caplog):
    Ours().start(cache)
    assert Ours(source="2").start(cache, mode=Mode.USE).winners == {}
    assert Ours(source="2").start(cache).served() == SAFE
    assert "racing the winners from" in caplog.text


def test_after_a_kill_in_one_of_them_no_other_is_tried_and_the_backend_is_tuned(cache, caplog):
    def die():
        ours = Ours()
        ours.ms = lambda *call: os.kill(os.getpid(), signal.SIGKILL) if ours.timed else 1
        ours.start(cache)

    (process := multiprocessing.get_context("fork").Process(target=die)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    after = Ours().start(cache)
    assert after.timed == [] and "racing no candidates" in caplog.text
    assert {1, 8} <= after.winners.keys() | after.backend.winners.keys()


def test_a_device_fault_bars_every_winner_of_that_kernel(cache):
    first = Ours().start(cache)
    (other,) = {c for c in first.launched if c.family == GROUPED} - {first.winners[8]}
    Journal(cache, first.environment, SHAPE).record_failure(other, Ending.DEVICE_FAULT)
    assert Ours().start(cache).served() == {1: DECODE, 2: DECODE}


def test_one_wrong_output_stops_them_all(cache):
    ours = Ours()
    ours.run = lambda c, *call, **_: Ours.run(ours, c, *call) * (2 if c.family == GROUPED else 1)
    assert ours.start(cache).winners == {} and len(read_cache(cache).read(Rejection)) == 1
    assert {1, 8} <= ours.backend.winners.keys()


def test_no_count_is_served_whose_scratch_does_not_fit(cache):
    Ours().start(cache)
    tight = Ours()
    tight.fits = lambda candidate, tokens: candidate.family != GROUPED or tokens != 7
    assert tight.start(cache, mode=Mode.USE).winners.keys() == SAFE.keys() - {7}


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_second_rank_serves_the_leaders_kernels_if_they_pass_its_check(cache, tmp_path, is_wrong):
    leader, other, store = Ours(), Ours(), HashStore()
    if is_wrong:
        other.run = lambda c, *call, **_: Backend.run(other, c, *call) * (1 + ("BN" in c.up))
    with ThreadPoolExecutor() as pool:
        leading = pool.submit(leader.start, cache, Ranks(store, 0, 2))
        other.start(tmp_path / "other", Ranks(store, 1, 2))
    assert leading.result().winners and other.winners == ({} if is_wrong else leader.winners)
    assert is_wrong or leader.served() == SAFE


def test_a_bucket_at_its_roofline_is_searched_no_further(cache, monkeypatch):
    monkeypatch.setattr(race, "roofline_of", lambda *scope: Roofline(1000, 1000))
    assert {candidate.family for candidate in Ours().start(cache).launched} == {DECODE}
    roofline = roofline_of(ENVIRONMENT.device, MIXTRAL)
    read_ms = 2 * 3 * 4096 * 14336 * 2 / 3.15e9
    assert [roofline.is_reached(f * read_ms, 1, 2) for f in (1.04, 1.06)] == [True, False]


def test_races_draw_other_experts_each_time_and_latency_rows_keep_the_schemas_draws():
    def drawn(**options):
        inputs, hidden = Inputs(Backend(), **options), torch.zeros(1, 64)
        return {int(e) for _ in range(20) for e in inputs.routing(hidden, RACE_ROUTING, 1).ids[0]}

    assert len(drawn()) > 20 and len(drawn(permuted=False)) < 5


@pytest.fixture
def on_a_gpu(cache):
    """The same results, as if a GPU had made them."""
    Ours().start(cache)
    records = [each for kind in (Decision, Measurement) for each in read_cache(cache).read(kind)]
    cache.unlink()
    device = {"device": ENVIRONMENT.device}
    moved = (
        dataclasses.replace(each, environment=dataclasses.replace(each.environment, **device))
        for each in records
    )
    update_cache(cache, Cache(moved))


def test_the_csv_has_rows_for_each_kernel_where_it_serves(on_a_gpu, run, tmp_path):
    assert not run("export", "--format", "csv", "--output", tmp_path / "rows.csv").error
    counts = {}
    for row in csv.DictReader((tmp_path / "rows.csv").open()):
        counts.setdefault(row["kernel_source"], set()).add(int(row["num_tokens"]))
    assert counts == {
        "moe_autotune_decode": {1, 2},
        "moe_autotune_grouped": {8},
        "simulated": {1, 2, 4, 8, 16},
    }


def test_show_has_them_as_a_group_of_their_own(on_a_gpu, run):
    text = run("show").out
    assert "our kernels" in text and "decode n" in text and "grouped m" in text

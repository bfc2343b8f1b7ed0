"""A kill is not a crash: what a fleet's stops and deaths do to proven tactics and winners."""

import importlib.util
import json
import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed import HashStore

import moe_autotune
from moe_autotune.backends import flashinfer, probation, tactics
from moe_autotune.errors import CandidateFaultError, DeviceLostError
from moe_autotune.offline.server_command import read_command
from moe_autotune.policy.bans import measurements
from moe_autotune.records import Decision, Rejection, Table, Traffic, TunedTactic
from moe_autotune.settings import Mode, Settings
from moe_autotune.store import launcher, writer
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.launcher import flags_digest
from moe_autotune.tuner import Tuner
from moe_autotune.warmup.ranks import Ranks
from tests.core.launches import HOUR_S, Calendar, kill, launch, stop
from tests.core.simulated import Simulated, use_clock
from tests.forecasts import die_during

USUAL, OTHER = ("--tp", "2"), ("--tp", "2", "--max-num-seqs", "4096")


@pytest.fixture
def calendar(monkeypatch):
    return Calendar(monkeypatch)


class OnFlashInfer(Simulated):
    kernel_source = "flashinfer"


@pytest.fixture
def new(cache, monkeypatch):
    """The settings for a cache with a tactic. `tests/dry/test_tactics.py` has the real tuner."""
    tactic = TunedTactic(Simulated.environment, Simulated.shape, "{}", "moe", "1", time.time())
    update_cache(cache, Cache([tactic]))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: n == "flashinfer" or find_spec(n))
    monkeypatch.setattr(tactics, "usable", lambda *where: [tactic])
    monkeypatch.setattr(flashinfer, "buckets_up_to", lambda tokens: ())
    monkeypatch.setattr(flashinfer, "load", lambda file: not cache.with_name("taken").touch())
    return Settings(cache, mode=Mode.USE)


def restore(settings):
    return tactics.restore(settings, Ranks(), lambda: [OnFlashInfer()])


def restores(settings, while_loading=lambda: None, flags=USUAL):
    """Makes a start, which calls `while_loading` if it has restored the tactics."""
    noted = settings.cache.with_name("taken")
    noted.unlink(missing_ok=True)

    def start():
        tuner, model = Tuner(settings), OnFlashInfer(1).as_model()
        with tuner.watching():
            tuner.before_capture(model, lambda: noted.exists() and while_loading())
        tuner.after_capture(model)

    launch(settings.cache, start, flags)
    return noted.exists()


def raising(error):
    def load():
        raise error

    return load


@pytest.fixture
def proven(new):
    assert restores(new) and [*new.cache.parent.glob("*.journal/*.proven")]
    return new


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_while_loading_is_no_failure_of_proven_tactics(proven, number):
    for _ in range(3):
        assert restores(proven, lambda: stop(number))
    assert restores(proven) and not [*proven.cache.parent.glob("*.journal/*.json")]


def test_the_signal_still_ends_the_launcher(proven):
    assert launch(proven.cache, stop) == -signal.SIGTERM


def test_a_sigterm_that_only_a_worker_gets_is_no_stop(proven):
    restores(proven, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert not restores(proven)


@pytest.mark.parametrize("end", [stop, kill, raising(RuntimeError())])
def test_what_has_never_run_is_set_aside_for_a_week_and_then_for_good(new, calendar, end):
    assert restores(new, end)
    calendar.wait(7 * 24 - 1)
    assert not restores(new, flags=OTHER)
    calendar.wait(2)
    assert restores(new, end)
    calendar.wait(10_000)
    assert not restores(new)


def test_an_unexplained_death_costs_an_hour_which_doubles_until_a_success(proven, calendar):
    for hours in (1, 2, 4):
        assert restores(proven, kill)
        calendar.wait(hours - 0.1)
        assert not restores(proven)
        assert restores(proven, flags=OTHER), "nor does this success clear the count"
        calendar.wait(0.2)
    assert restores(proven) and restores(proven, kill)
    calendar.wait(1.1)
    assert restores(proven)


def test_deaths_that_overlap_count_once(proven, calendar):
    for restored in [restore(proven) for _ in range(5)]:
        die_during(restored.probation)
    assert not restores(proven)
    calendar.wait(1.1)
    assert restores(proven)


def test_a_success_that_began_before_a_death_does_not_clear_it(proven):
    living, dying = restore(proven), restore(proven)
    die_during(dying.probation)
    living.probation.succeed()
    assert restore(proven) is None


def test_the_hour_begins_at_the_death_and_not_at_the_start(proven, calendar, monkeypatch):
    monkeypatch.setattr(probation, "BEAT_S", 0.001)
    loading = restore(proven).probation
    while Path(loading.entry).read_text().count("\n") < 2 * HOUR_S / 60:
        time.sleep(0.01)
    die_during(loading)
    calendar.wait(2.5)
    assert restore(proven) is None


@pytest.mark.parametrize("error", [RuntimeError("no kernel image"), DeviceLostError()])
def test_proven_tactics_that_crash_one_configuration_cost_it_one_start(proven, calendar, error):
    assert restores(proven, raising(error), OTHER)
    for _ in range(3):
        assert restores(proven) and not restores(proven, flags=OTHER)
        calendar.wait(1000)


@pytest.mark.parametrize("cause", [lambda: Path("/no/such/shard").read_bytes(), dist.barrier])
def test_a_failed_read_or_collective_costs_only_an_hour(proven, calendar, cause):
    def load():
        try:
            cause()
        except (OSError, ValueError):
            raise RuntimeError("other ranks have not finished loading") from None

    assert restores(proven, load) and not restores(proven)
    calendar.wait(1.1)
    assert restores(proven)


def test_a_rank_without_a_launcher_blames_only_its_own_configuration(proven, monkeypatch):
    with monkeypatch.context() as launched:
        launched.setenv(launcher.VARIABLE, f"0 id {flags_digest(OTHER)}")
        leaders = restore(proven).probation
    leaders.on_another_rank(proven.cache).fail()
    leaders.withdraw()
    assert restores(proven) and not restores(proven, flags=OTHER)
    assert read_command(["vllm", "serve", "M", "--port", "1"]).digest == flags_digest(
        ["serve", "M"]
    )


def test_a_candidates_fault_is_not_held_against_the_tactics(proven):
    assert restores(proven, raising(CandidateFaultError())) and restores(proven)


def test_show_and_doctor_list_what_is_set_aside_and_retry_clears_it(proven, run):
    restores(proven, raising(RuntimeError()))
    shown = json.loads(run("show", "--json").out)
    (aside,) = shown["set_aside"]
    assert (aside["name"], aside["ending"], aside["until"]) == ("tactics", "raised", None)
    assert aside["flags"] == flags_digest(USUAL)
    (finding,) = [f for f in moe_autotune.doctor().findings if f.topic == "journal"]
    assert "failed with an exception" in finding.text and finding.text in run("show").out
    assert "nothing is set aside under 'marlin'" in run("cache", "retry", "marlin").error
    assert run("cache", "retry", "Tactics").out == "cleared tactics\n"
    assert restores(proven) and run("cache", "retry").out == "nothing is set aside\n"


def test_a_backends_entry_from_an_earlier_release_sets_nothing_aside(proven):
    entry = Path(restore(proven).probation.entry)
    older = entry.with_name(entry.name.replace(".json", "0.json"))
    older.write_text(entry.read_text().replace("tactics {}", "backend triton 1790000000.0"))
    assert moe_autotune.show()["set_aside"] == [] and restores(proven) and older.exists()


def test_replicas_of_one_configuration_have_the_same_flags():
    one = "serve M --port 1 --tp-size=2 --dist-init-addr a:1 --node-rank 0 --moe-autotune"
    other = "serve M --host :: --tp_size 2 --port=2 --api-key k1 k2"
    assert flags_digest(one.split()) == flags_digest(other.split())
    assert flags_digest(one.split()) != flags_digest(one.replace("=2", "=4").split())


class Ends(Simulated):
    """A layer whose start ends while it checks a winner."""

    def __init__(self, end):
        super().__init__()
        self._end = end

    def run(self, candidate, layer, hidden, *routing):
        if candidate != self.stock(0) and hidden.any():
            self._end()
        return super().run(candidate, layer, hidden, *routing)


@pytest.fixture
def served(cache, monkeypatch):
    use_clock(monkeypatch)
    return [Simulated().start(cache) for _ in range(3)][-1]


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_stop_while_checking_a_proven_winner_changes_nothing(served, cache, is_pinned):
    pin = (served.led[0].digest,) if is_pinned else ()
    assert launch(cache, lambda: Ends(stop).start(cache, pin=pin)) == -signal.SIGTERM
    assert [*cache.parent.glob("*.journal/*.json")]
    assert Simulated().start(cache, pin=pin).winners == served.winners


def test_a_proven_winner_is_not_replaced_while_it_is_paused(served, cache, calendar):
    before = read_cache(cache)
    launch(cache, lambda: Ends(kill).start(cache))
    paused = Simulated().start(cache)
    assert paused.winners != served.winners and not paused.timed
    calendar.wait(1.1)
    assert Simulated().start(cache).winners == served.winners
    after = read_cache(cache)
    assert (after.read(Decision), measurements(after)) == (
        before.read(Decision),
        measurements(before),
    )


def test_a_device_fault_under_a_proven_winner_costs_one_start(served, cache, calendar, run):
    assert launch(cache, lambda: Ends(raising(DeviceLostError())).start(cache)) == 1
    calendar.wait(1000)
    (aside,) = moe_autotune.show()["set_aside"]
    assert aside["name"] not in map(short_id, Simulated().start(cache).winners.values())


def test_a_start_in_which_another_rank_died_proves_nothing(served, cache, monkeypatch):
    for proof in cache.parent.glob("*.journal/*.proven"):
        proof.unlink()
    monkeypatch.setattr(Ranks, "_wait", lambda self, keys, deadline: self._store.check(keys))
    assert Simulated().start(cache, Ranks(HashStore(), 0, 2)).winners
    assert not [*cache.parent.glob("*.journal/*.proven")]


def test_a_rollout_on_a_cached_table_writes_it_once(served, cache, calendar):
    before = cache.read_bytes()
    Simulated().start(cache, mode=Mode.USE)
    assert cache.read_bytes() == before
    calendar.wait(1)
    Simulated().start(cache, mode=Mode.USE)
    assert max(table.at for table in read_cache(cache).read(Table)) > time.time() - 60


def test_ranks_that_share_a_cache_share_one_saving_process(cache, monkeypatch):
    class WrongHere(Simulated):
        def run(self, candidate, *call):
            return super().run(candidate, *call) * (1 + (candidate.up["block_size_m"] == 8))

    use_clock(monkeypatch)
    started, process, store = [], writer._SavingProcess, HashStore()
    monkeypatch.setattr(
        writer, "_SavingProcess", lambda path: started.append(path) or process(path)
    )
    with ThreadPoolExecutor() as pool:
        layers = enumerate((Simulated(), WrongHere()))
        leader, _ = pool.map(lambda each: each[1].start(cache, Ranks(store, each[0], 2)), layers)
    assert started == [cache] and 4 in leader.led[0].raced
    assert {d.tokens for d in read_cache(cache).read(Decision)} == leader.led[0].raced
    assert [r.candidate.up["block_size_m"] for r in read_cache(cache).read(Rejection)] == [8]


def test_mode_use_saves_traffic_without_a_journal_and_says_when_it_cannot(served, cache, caplog):
    def serve():
        tuner, model = Tuner(Settings(cache, mode=Mode.USE)), Simulated().as_model()
        tuner.before_capture(model)
        tuner.after_capture(model).count(1, 1)
        tuner.stop_counting()
        return sum(c.steps for each in read_cache(cache).read(Traffic) for c in each.counts)

    caplog.set_level(logging.INFO)
    Path(f"{cache}.journal").rename(cache.with_name("away"))
    Path(f"{cache}.journal").touch()
    assert serve() == 1 and "crash journal" in caplog.text
    cache.chmod(0o444)
    assert serve() == 1 and "saving no traffic" in caplog.text

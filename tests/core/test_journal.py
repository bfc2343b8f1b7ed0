import dataclasses
import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest

from moe_autotune.errors import CacheError, DeviceLostError
from moe_autotune.policy.suspects import QUARANTINE_S, Suspects
from moe_autotune.store.deaths import Ending
from moe_autotune.store.journal import Journal
from tests import forecasts
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, WINNER


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "cache", ENVIRONMENT, MIXTRAL)


def suspects(journal, now):
    return forecasts.suspects(journal.folder.with_suffix(""), ENVIRONMENT, MIXTRAL, now)


def die_running(journal, at):
    def run():
        with mock.patch("time.time", lambda: at), journal.on_record(WINNER):
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_a_run_that_ends_or_raises_leaves_no_entry(journal):
    with journal.on_record(WINNER):
        assert len(list(journal.folder.iterdir())) == 1
    with pytest.raises(KeyboardInterrupt), journal.on_record(WINNER):
        raise KeyboardInterrupt
    assert list(journal.folder.iterdir()) == []


def test_a_candidate_that_another_replica_is_running_is_no_suspect(journal):
    with journal.on_record(WINNER):
        assert suspects(journal, time.time()) == Suspects()


def test_one_death_bars_a_candidate_for_a_week_only(journal):
    die_running(journal, NOW)
    die_running(journal, NOW + 5)  # a replica that was killed with it
    assert suspects(journal, NOW + QUARANTINE_S - 1).candidates == {WINNER}
    assert suspects(journal, NOW + QUARANTINE_S) == Suspects(released={WINNER: NOW + QUARANTINE_S})


def test_a_death_after_the_quarantine_bars_it_for_good(journal):
    die_running(journal, NOW)
    die_running(journal, NOW + QUARANTINE_S + 1)
    assert suspects(journal, NOW + 100 * QUARANTINE_S).candidates == {WINNER}


def test_a_device_fault_bars_it_for_good_at_once(journal):
    with pytest.raises(DeviceLostError), journal.on_record(WINNER):
        raise DeviceLostError
    assert suspects(journal, time.time()).candidates == {WINNER}
    journal.record_failure(WINNER, Ending.DEVICE_FAULT)
    assert suspects(journal, time.time() + 100 * QUARANTINE_S).candidates == {WINNER}


def test_a_death_counts_in_its_own_environment_only(journal, tmp_path):
    die_running(journal, NOW)
    other = dataclasses.replace(ENVIRONMENT, device="NVIDIA L40S")
    assert forecasts.suspects(tmp_path / "cache", other, MIXTRAL, NOW) == Suspects()


def test_an_entry_cut_short_is_passed_over(journal):
    die_running(journal, NOW)
    (entry,) = journal.folder.iterdir()
    entry.write_text(entry.read_text()[:20])
    assert suspects(journal, NOW) == Suspects()


def test_nothing_runs_if_it_cannot_be_put_on_record(journal):
    journal.folder.touch()
    with pytest.raises(CacheError, match="crash journal"), journal.on_record(WINNER):
        pytest.fail("it ran")

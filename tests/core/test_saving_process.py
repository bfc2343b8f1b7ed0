"""The process that saves a server's records: what it takes off the server, and how it ends."""

import dataclasses
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moe_autotune import deadline
from moe_autotune.errors import CacheError
from moe_autotune.monitor.counter import StepCounter
from moe_autotune.records import Decision, ModelName, StepCount, Traffic
from moe_autotune.store import file, saver
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache
from moe_autotune.store.lock import locked
from moe_autotune.store.writer import CacheWriter
from tests.core.saving import in_saver
from tests.samples import MIXTRAL, NOW, decision

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def writer(cache):
    return CacheWriter(cache)


def save(writer, *records):
    writer.add(records)
    return writer.flush(60)


def saved(cache):
    return sorted(d.tokens for d in read_cache(cache).read(Decision))


def has_ended(pid):
    for _ in range(600):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def test_the_server_never_reads_the_file_and_packs_each_record_once(writer, cache, monkeypatch):
    cache.write_bytes(Cache([decision(1)]).to_bytes())
    assert save(writer, decision(2))
    sizes, to_bytes = [], Cache.to_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "from_bytes", None)
        patch.setattr(Cache, "to_bytes", lambda self: sizes.append(self.size()) or to_bytes(self))
        assert save(writer, decision(4))
    assert (set(sizes), saved(cache)) == ({1}, [1, 2, 4])


def test_it_loads_nothing_heavy_even_if_the_servers_python_does(writer, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import numpy")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert save(writer, decision())
    libraries = Path(f"/proc/{writer._process.child.pid}/maps").read_text()
    assert "msgpack" in libraries and "numpy" not in libraries and "torch" not in libraries


def test_it_works_from_a_daemonic_worker(cache):
    worker = FORK.Process(target=lambda: save(CacheWriter(cache), decision(1)), daemon=True)
    worker.start()
    worker.join()
    assert saved(cache) == [1]


def test_it_dies_with_a_killed_server_even_in_a_save_that_hangs(cache, monkeypatch):
    def serve():
        CacheWriter(cache).add([decision()])
        time.sleep(60)

    note = cache.with_name("pid")
    os.mkfifo(note)
    hang = f"open({str(note)!r}, 'w').write(str(saver.os.getpid())) and saver.time.sleep(60)"
    in_saver(monkeypatch, f"saver.update_cache = lambda *call: {hang}")
    (server := FORK.Process(target=serve)).start()
    pid = int(note.read_text())
    server.kill()
    server.join()
    assert has_ended(pid)


def test_it_ends_with_its_writer(cache):
    writer = CacheWriter(cache)
    assert save(writer, decision())
    pid = writer._process.child.pid
    del writer
    assert has_ended(pid)


def test_it_stays_for_the_last_save_when_a_server_is_asked_to_stop(writer, cache):
    assert save(writer, decision(1))
    child = writer._process.child
    child.send_signal(signal.SIGINT), child.send_signal(signal.SIGTERM)
    assert save(writer, decision(2)) and writer._process.child is child


def test_a_killed_one_is_replaced_with_no_loss(writer, cache, caplog):
    assert save(writer, decision(1))
    writer._process.child.kill()
    assert save(writer, decision(2))
    assert (saved(cache), caplog.text) == ([1, 2], "")


def test_one_that_keeps_dying_costs_a_warning_and_no_record(writer, cache, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        in_saver(patch, "saver.os._exit(1)")
        assert not save(writer, decision(1)) and not save(writer, decision(2))
    assert caplog.text.count("has died") == 1
    assert save(writer, decision(4)) and saved(cache) == [1, 2, 4]


def test_saving_goes_on_after_an_error_of_any_kind(writer, cache, monkeypatch, caplog):
    steps = "iter([lambda *call: 1 / 0, saver.update_cache])"
    in_saver(monkeypatch, f"steps = {steps}; saver.update_cache = lambda *a: next(steps)(*a)")
    assert not save(writer, decision(1))
    assert "ZeroDivisionError" in caplog.text
    assert save(writer, decision(2)) and saved(cache) == [1, 2]


def test_it_outwaits_a_lock_on_which_a_command_would_give_up(cache, monkeypatch):
    monkeypatch.setattr(file, "LOCK_TIMEOUT_S", 0.3)
    with ThreadPoolExecutor() as pool, locked(cache, 0):
        saving = pool.submit(saver.Saver(cache).save, Cache([decision(1)]))
        with pytest.raises(CacheError, match="stays held"):
            file.update_cache(cache, Cache(), patience=2)
    assert saving.exception() is None and saved(cache) == [1]


def test_a_record_that_cannot_be_packed_costs_only_itself(writer, cache, caplog):
    assert save(writer, decision(1, stock_ms=object()), decision(2))
    assert "cannot save a Decision" in caplog.text and saved(cache) == [2]


def test_a_name_that_is_not_utf_8_is_saved(tmp_path):
    name = os.fsdecode(b"mod\xe8le")
    assert save(writer := CacheWriter(tmp_path / name), ModelName(MIXTRAL, name, NOW))
    assert [model.name for model in read_cache(writer.path).read(ModelName)] == ["mod\\udce8le"]


def test_ten_minutes_after_tuning_only_traffic_is_merged_again(cache, monkeypatch):
    monkeypatch.setattr(saver, "_KEEP_ALL_S", 0)
    traffic = Traffic(MIXTRAL, "default", "a", 1, (StepCount(1, 1, 1),), time.time())
    (saving := saver.Saver(cache)).save(Cache([decision(), traffic]))
    cache.unlink()
    saving.save(Cache([dataclasses.replace(traffic, writer="b")]))
    time.sleep(saving.fold_in_s or 0), saving.fold()
    (summed,) = read_cache(cache).read(Traffic)
    assert (saved(cache), summed.counts) == ([], ((1, 1, 2),))


def test_a_serving_counter_lets_go_of_the_gil_between_token_counts(monkeypatch):
    pauses, saves = [], []
    monkeypatch.setattr(deadline, "_SPELL_S", -1)
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(StepCounter, "_run", lambda self: None)
    (counter := StepCounter([MIXTRAL], "default", "writer", saves.extend)).start()
    for tokens in range(1, 101):
        counter.count(tokens, tokens)
    counter.tick(NOW)
    assert len(pauses) >= 300 and len(saves[0].counts) == 100

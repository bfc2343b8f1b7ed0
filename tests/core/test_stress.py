"""What a fleet does to one file. `make stress` runs the full counts."""

import multiprocessing
import os
import random
import time

import pytest

from moe_autotune.errors import CacheError, DamagedCacheError
from moe_autotune.records import Decision, Measurement, StepCount, Traffic
from moe_autotune.store import file
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import open_cache, read_cache, update_cache
from moe_autotune.store.writer import CacheWriter
from tests.core.saving import in_saver
from tests.samples import MIXTRAL, decision, measurement

FULL = bool(os.environ.get("STRESS"))
PROCESSES, UPDATES, KILLS, DAMAGES = (32, 50, 200, 1000) if FULL else (6, 10, 20, 100)
FORK = multiprocessing.get_context("fork")
NO_LOCKS = """
import errno, fcntl
def no_locks(*call):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = no_locks
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.msgpack"


def test_many_writers_lose_no_update(path):
    def write(number):
        writer = CacheWriter(path)
        for update in range(UPDATES):
            writer.add([decision(1 + number * UPDATES + update)])
            writer.flush(600)

    writers = [FORK.Process(target=write, args=(number,)) for number in range(PROCESSES)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(read_cache(path).read(Decision)) == PROCESSES * UPDATES


def test_a_kill_at_any_point_of_a_write_leaves_a_readable_cache_and_no_lock(path, monkeypatch):
    def write_for_ever(started):
        while True:
            update_cache(path, Cache([decision(at=time.time())]))
            started.send_bytes(b"")

    update_cache(path, Cache(measurement(tokens) for tokens in range(1, 2001)))
    rng, in_the_middle = random.Random(0), 0
    monkeypatch.setattr(file, "LOCK_TIMEOUT_S", 0)
    for kill in range(1, KILLS + 1):
        receiver, sender = FORK.Pipe(duplex=False)
        writer = FORK.Process(target=write_for_ever, args=(sender,))
        writer.start()
        receiver.recv_bytes()
        time.sleep(rng.uniform(0, 0.02))
        writer.kill()
        writer.join()
        in_the_middle += any(path.parent.glob(".*.tmp"))
        assert len(update_cache(path, Cache([decision(100 + kill)])).read(Decision)) == 1 + kill
        assert len(read_cache(path).read(Measurement)) == 2000
    assert in_the_middle or not FULL, "no kill fell inside a write"
    assert not list(path.parent.glob("*.damaged-*"))


def test_what_a_killed_writer_left_is_cleared_in_time(path):
    left, in_progress = (path.with_name(f".{path.name}.{name}.tmp") for name in "ab")
    left.touch(), in_progress.touch(), os.utime(left, (0, 0))
    update_cache(path, Cache())
    assert (left.exists(), in_progress.exists()) == (False, True)


def test_damage_is_detected_and_the_file_is_kept_aside(path):
    sound = Cache([decision(), *(measurement(tokens) for tokens in range(1, 30))]).to_bytes()
    rng = random.Random(0)
    for damage in range(DAMAGES):
        data, at = bytearray(sound), rng.randrange(len(sound))
        if damage % 2:
            data[at] ^= 1 << rng.randrange(8)
        else:
            del data[at:]
        path.write_bytes(data)
        os.utime(path, (0, 0))
        if data[1:21] != sound[1:21]:  # Without its header, it could be anybody's file.
            if data:
                with pytest.raises(CacheError, match="left alone"):
                    open_cache(path)
            assert path.read_bytes() == data
            continue
        with pytest.raises(DamagedCacheError):
            read_cache(path)
        assert open_cache(path).size() == 0
        (aside,) = path.parent.glob("*.damaged-*")
        assert aside.read_bytes() == data
        aside.unlink()


def test_without_locks_an_overwritten_update_is_merged_again_at_the_next_save(path, monkeypatch):
    in_saver(monkeypatch, NO_LOCKS)
    writer = CacheWriter(path)
    writer.add([decision(1)])
    writer.flush()
    path.write_bytes(Cache([decision(2)]).to_bytes())  # by one that read the file before that
    writer.add([Traffic(MIXTRAL, "default", writer.id, 1, (StepCount(1, 1, 1),), time.time())])
    writer.flush()
    assert [d.tokens for d in read_cache(path).read(Decision)] == [1, 2]


def test_the_file_stays_bounded_however_many_processes_write(path):
    def traffic(name, count):
        counts, now = (StepCount(1, 1, 1),), time.time()
        return [Traffic(MIXTRAL, name, f"w{i}", 1, counts, now - i) for i in range(count)]

    kept = update_cache(path, Cache(traffic("busy", 600) + traffic("quiet", 3))).read(Traffic)
    assert {w.writer for w in kept if w.name == "busy"} == {f"w{i}" for i in range(512)}
    assert sum(w.name == "quiet" for w in kept) == 3

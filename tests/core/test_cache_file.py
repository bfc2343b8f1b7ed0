"""The cache on disk, and the writer that saves to it in the background."""

import errno
import os
import time
from pathlib import Path

import pytest
from filelock import FileLock

from moe_autotune.errors import CacheError, DamagedCacheError
from moe_autotune.policy.traffic import DAY_S
from moe_autotune.records import Decision, StepCount, Traffic
from moe_autotune.store import file
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import open_cache, read_cache, update_cache
from moe_autotune.store.writer import CacheWriter
from tests.core.test_cache import file_of
from tests.samples import MIXTRAL, decision


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.msgpack"


def save(path, *counts):
    for tokens in counts:
        update_cache(path, Cache([decision(tokens)]))


def saved(path):
    return sorted(d.tokens for d in read_cache(path).read(Decision))


def test_reading_a_missing_cache_creates_nothing(path):
    assert open_cache(path).read(Decision) == []
    assert list(path.parent.iterdir()) == []


def test_a_rewrite_keeps_permissions_and_follows_a_link(path):
    save(path, 1)
    path.chmod(0o660)
    link = path.with_name("link")
    link.symlink_to(path)
    save(link, 2)
    assert link.is_symlink()
    assert (saved(path), path.stat().st_mode & 0o777) == ([1, 2], 0o660)


def test_a_damaged_file_is_set_aside_whole(path, caplog):
    damaged = Cache([decision()]).to_bytes()[:-1]
    path.write_bytes(damaged)
    os.utime(path, (0, time.time() - file.QUIET_S - 1))
    with pytest.raises(DamagedCacheError):
        read_cache(path)
    assert path.read_bytes() == damaged
    assert open_cache(path).read(Decision) == []
    (aside,) = path.parent.glob("*.damaged-*")
    assert aside.read_bytes() == damaged
    assert aside.name in caplog.text


def test_a_file_of_a_newer_format_is_left_alone(path):
    path.write_bytes(file_of({}, version=2))
    for attempt in (open_cache, lambda path: save(path, 1)):
        with pytest.raises(CacheError, match="format 2"):
            attempt(path)
    assert path.read_bytes() == file_of({}, version=2)


def test_a_file_past_the_size_limit_is_refused(path):
    with path.open("wb") as sparse:
        sparse.truncate(file.MAX_BYTES + 1)
    with pytest.raises(CacheError, match="larger than 512 MiB"):
        open_cache(path)


def test_a_full_disk_leaves_the_old_file_and_no_debris(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(path, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CacheError, match="No space left"):
        save(path, 2)
    assert saved(path) == [1]
    assert not list(path.parent.glob(".*"))


def test_a_held_lock_stops_a_writer_in_time_and_no_reader(path, monkeypatch):
    save(path, 1)
    monkeypatch.setattr(file, "LOCK_TIMEOUT_S", 0.05)
    with FileLock(f"{path}.lock"):
        assert saved(path) == [1]
        with pytest.raises(CacheError, match="its lock stays held"):
            save(path, 2)


def test_a_stale_handle_is_tried_again(path, monkeypatch):
    save(path, 1)
    failures, real_open = [OSError(errno.ESTALE, "Stale file handle")] * 2, Path.open

    def flaky(*args, **kwargs):
        if failures:
            raise failures.pop()
        return real_open(*args, **kwargs)

    monkeypatch.setattr(Path, "open", flaky)
    assert (saved(path), failures) == ([1], [])


def test_a_handle_that_stays_stale_ends_in_an_error(path, monkeypatch):
    def stale(*args, **kwargs):
        raise OSError(errno.ESTALE, "Stale file handle")

    save(path, 1)
    monkeypatch.setattr(Path, "open", stale)
    with pytest.raises(CacheError, match="Stale file handle"):
        read_cache(path)


def test_a_save_removes_a_dead_writers_temporary_file_and_not_a_live_ones(path):
    dead, live = (path.with_name(f".{path.name}.{name}.tmp") for name in ("dead", "live"))
    for temporary in (dead, live):
        temporary.touch()
    os.utime(dead, (0, time.time() - DAY_S))
    save(path, 1)
    assert (dead.exists(), live.exists()) == (False, True)


def test_traffic_is_dropped_after_four_weeks(path):
    counts, now = (StepCount(1, 1, 1),), time.time()
    ages = [Traffic(MIXTRAL, "default", "w", d, counts, now - d * DAY_S) for d in (27, 29)]
    assert update_cache(path, Cache(ages)).read(Traffic) == ages[:1]


def test_the_writer_warns_once_and_makes_up_for_failed_saves(tmp_path, caplog):
    (tmp_path / "folder").touch()
    writer = CacheWriter(tmp_path / "folder/cache")
    for tokens in (1, 2):
        writer.add([decision(tokens)])
        writer.flush(60)
    assert caplog.text.count("is not being saved") == 1
    (tmp_path / "folder").unlink()
    writer.add([decision(4)])
    writer.flush(60)
    assert saved(writer.path) == [1, 2, 4]


def test_the_writer_does_not_wait_for_a_slow_disk(path, caplog):
    writer = CacheWriter(path)
    with FileLock(f"{path}.lock"):
        writer.add([decision(1)])
        writer.flush(0.01)
    assert "saving goes on in the background" in caplog.text
    writer.flush(60)
    assert saved(path) == [1]

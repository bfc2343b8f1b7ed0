"""A cache path that leads to somebody else's file, or to a cache that is not whole."""

import os

import msgpack
import pytest

from moe_autotune.engine.boundary import falling_back_to_stock
from moe_autotune.errors import CacheError
from moe_autotune.records import Decision
from moe_autotune.settings import Mode
from moe_autotune.store import file
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import open_cache, read_cache, update_cache
from moe_autotune.store.writer import CacheWriter
from tests.core.simulated import Simulated, use_clock
from tests.samples import decision, measurement

SOUND = Cache([decision()]).to_bytes()
FOREIGN = [b"notes\n", b'{"format": "moe-autotune"}', msgpack.packb({"format": "other"}), b"\n"]


def start(cache, monkeypatch, mode):
    use_clock(monkeypatch)
    layer = Simulated(2)
    with falling_back_to_stock():
        layer.start(cache, mode=mode)
    return layer


def files(cache):
    return {path.name: path.read_bytes() for path in cache.parent.iterdir() if path.is_file()}


@pytest.mark.parametrize("mode", [Mode.TUNE, Mode.USE, Mode.OBSERVE])
@pytest.mark.parametrize("contents", FOREIGN)
def test_a_start_never_touches_a_file_without_our_header(
    cache, monkeypatch, caplog, mode, contents
):
    cache.write_bytes(contents)
    os.utime(cache, (0, 0))
    assert start(cache, monkeypatch, mode).winners == {}
    assert list(cache.parent.iterdir()) == [cache] and cache.read_bytes() == contents
    assert "not a moe-autotune cache" in caplog.text


def test_a_save_leaves_no_lock_beside_somebody_elses_file(cache):
    cache.write_bytes(b"notes")
    with pytest.raises(CacheError, match="left alone"):
        update_cache(cache, Cache([decision()]))
    assert files(cache) == {"cache": b"notes"}


@pytest.mark.parametrize("contents", [SOUND[:-9], b""], ids=["damaged", "empty"])
def test_mode_use_leaves_a_damaged_or_empty_cache_alone(cache, monkeypatch, caplog, contents):
    cache.write_bytes(contents)
    os.utime(cache, (0, 0))
    assert start(cache, monkeypatch, Mode.USE).winners == {}
    assert files(cache) == {"cache": contents} and "cannot read the cache" in caplog.text


def test_a_cache_that_is_being_copied_is_whole_in_the_end(cache, monkeypatch, caplog):
    with cache.open("wb", buffering=0) as copy:
        copy.write(SOUND[:100])
        start(cache, monkeypatch, Mode.TUNE)
        copy.write(SOUND[100:])
    assert cache.read_bytes() == SOUND and "still being copied" in caplog.text


def test_a_running_servers_save_never_sets_a_cache_aside(cache):
    cache.write_bytes(SOUND[:-9])
    os.utime(cache, (0, 0))
    (writer := CacheWriter(cache)).add([decision()])
    assert not writer.flush(60) and cache.read_bytes() == SOUND[:-9]


def test_the_new_cache_has_the_permissions_of_the_damaged_one(cache):
    cache.write_bytes(SOUND[:-9])
    cache.chmod(0o660), os.utime(cache, (0, 0))
    assert open_cache(cache).size() == 0 and cache.stat().st_mode & 0o777 == 0o660


def test_an_empty_file_is_a_new_cache_to_what_writes_and_an_error_to_what_reads(
    run, cache, tmp_path, monkeypatch
):
    cache.touch()
    assert "is an empty file" in run("cache", "verify").error
    (tmp_path / "other").write_bytes(SOUND)
    assert not run("cache", "merge", tmp_path / "other").error
    assert read_cache(cache).read(Decision) == [decision()]
    cache.write_bytes(b"")
    assert start(cache, monkeypatch, Mode.TUNE).winners and read_cache(cache).read(Decision)


@pytest.mark.parametrize(
    "command",
    ["show", "export", "cache verify", "cache prune", "cache tables", "cache merge other"],
)
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(os.devnull)])
def test_a_pipe_or_a_device_as_the_cache_is_refused_at_once(run, cache, monkeypatch, command, make):
    monkeypatch.chdir(cache.parent)
    cache.with_name("other").write_bytes(SOUND)
    make(cache)
    assert "not a regular file" in run(*command.split()).error


def test_a_save_never_takes_the_cache_past_the_size_that_can_be_read(cache, monkeypatch):
    cache.write_bytes(SOUND)
    monkeypatch.setattr(file, "MAX_BYTES", len(SOUND) + 100)
    with pytest.raises(CacheError, match=r"would be larger.*cache prune"):
        update_cache(cache, Cache([measurement()]))
    assert cache.read_bytes() == SOUND

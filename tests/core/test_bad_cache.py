"""A start on a cache that cannot be written, read or trusted."""

import dataclasses
import errno
import io
import logging
import os
import time

import msgpack
import pytest
from filelock import FileLock

from moe_autotune.engine.boundary import falling_back_to_stock
from moe_autotune.families import marlin
from moe_autotune.records import Decision
from moe_autotune.store import file
from moe_autotune.store.cache import Cache
from tests.core.saving import in_saver
from tests.core.simulated import Simulated, use_clock

NEWER = msgpack.packb({"format": "moe-autotune", "version": 2})
NONSENSE = marlin.of_size(24)


def refuse_writes(code):
    def prepare(cache, patch):
        def guarded(opener, writes):
            def refuse(path, *args, **kwargs):
                ours = str(path).startswith((str(cache), f"{cache.parent}/.{cache.name}"))
                if ours and writes(*args[:1] or ["r"]):
                    raise OSError(code, os.strerror(code))
                return opener(path, *args, **kwargs)

            return refuse

        patch.setattr(io, "open", guarded(io.open, lambda mode: "r" not in mode))
        patch.setattr(os, "open", guarded(os.open, lambda flags: flags & os.O_CREAT))

    return prepare


def hold_the_lock(cache, patch):
    in_saver(patch, "from moe_autotune.store import file; file.LOCK_TIMEOUT_S = 0.005")
    return FileLock(f"{cache}.lock").acquire()


def never_answer(cache, patch):
    patch.setattr(file, "read_cache", lambda path: time.sleep(5))
    patch.setattr(file, "READ_TIMEOUT_S", 0.2)


def make_a_pipe(cache, patch):
    cache.unlink()
    os.mkfifo(cache)


def cut_short_long_ago(cache, patch):
    cache.write_bytes(cache.read_bytes()[:-9])
    os.utime(cache, (0, 0))


def edit_to_nonsense(cache, patch):
    decisions = file.read_cache(cache).read(Decision)
    edited = (dataclasses.replace(d, winner=NONSENSE, at=time.time()) for d in decisions)
    file.update_cache(cache, Cache(edited))


@pytest.mark.parametrize(
    ("fault", "warning", "serves_winners", "races"),
    [
        (refuse_writes(errno.ENOSPC), "No space left on device", True, False),
        (refuse_writes(errno.EROFS), "Read-only file system", True, False),
        (hold_the_lock, "its lock stays held", True, False),
        (never_answer, "no answer in", False, False),
        (make_a_pipe, "not a regular file", False, False),
        (lambda cache, _: cache.write_bytes(NEWER), "it has format 2", False, False),
        (cut_short_long_ago, "a new one", True, True),
        (edit_to_nonsense, "not a valid config", True, True),
    ],
    ids=["full", "read-only", "locked", "silent", "pipe", "newer", "damaged", "nonsense"],
)
def test_a_bad_cache_gives_one_warning_and_a_start_that_ends(
    tmp_path, monkeypatch, caplog, fault, warning, serves_winners, races
):
    use_clock(monkeypatch)
    cache, second = tmp_path / "cache", Simulated()
    first = Simulated().start(cache)
    _kept_until_the_end = fault(cache, monkeypatch)
    with falling_back_to_stock():
        second.start(cache)
    (only,) = (each.message for each in caplog.records if each.levelno >= logging.WARNING)
    assert warning in only
    assert second.winners == (first.winners if serves_winners else {})
    assert first.winners and bool(second.timed) == races

"""The lock by which writers of one cache take turns. It ends with the process that holds it."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from moe_autotune.deadline import Deadline
from moe_autotune.errors import CacheError
from moe_autotune.store.sharing import share

_POLL_S = 0.02


def lock_of(cache: Path) -> Path:
    return cache.with_name(f"{cache.name}.lock")


@contextlib.contextmanager
def locked(cache: Path, timeout_s: float) -> Iterator[None]:
    """Hold the cache's lock, or go on without it where the file system has no locks.

    That is safe, because a writer's next save merges again what another has overwritten.
    """
    deadline, descriptor = Deadline.after(timeout_s), open_lock(cache, os.O_CREAT)
    try:
        share(descriptor, cache)
        while not try_lock(descriptor, fcntl.LOCK_EX):
            if deadline.passed:
                raise CacheError(f"cannot write the cache {cache}: its lock stays held")
            time.sleep(_POLL_S)
        yield
    finally:
        os.close(descriptor)


def open_lock(cache: Path, flags: int = 0) -> int:
    """Returns a descriptor of the lock. Raises FileNotFoundError, or else CacheError."""
    path, always = lock_of(cache), os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        try:
            return os.open(path, os.O_RDWR | always | flags, 0o666)
        except PermissionError:
            if not path.exists():
                raise
        # Another user left the lock unshared. Except on NFS, reading is enough to hold it.
        return os.open(path, os.O_RDONLY | always)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise CacheError(f"cannot use the cache's lock {path}: {error.strerror}") from error


def try_lock(descriptor: int, kind: int) -> bool:
    """Returns False only if another process holds the lock, and True where locks do not work."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        # SMB says "permission denied" of a lock that is held.
        return not isinstance(error, BlockingIOError | PermissionError)
    return True

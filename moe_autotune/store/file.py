"""The cache on disk. Readers take no lock; writers lock, merge and replace the file."""

import contextlib
import errno
import glob
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from moe_autotune import log
from moe_autotune.deadline import call_within
from moe_autotune.errors import CacheError, DamagedCacheError
from moe_autotune.records import RETENTION_S
from moe_autotune.store.cache import Cache

MAX_BYTES = 512 << 20
LOCK_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 10.0
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_ABANDONED_S = 600
_STALE_HANDLE_TRIES = 4


def read_cache(path: Path) -> Cache:
    """A missing file is an empty cache. Changes nothing on disk."""
    try:
        return Cache.from_bytes(_read_bytes(path))
    except FileNotFoundError:
        return Cache()
    except OSError as error:
        raise CacheError(f"cannot read the cache {path}: {error.strerror}") from error
    except CacheError as error:
        raise type(error)(f"cannot read the cache {path}: {error}") from error


def open_cache(path: Path) -> Cache:
    """Read the cache. A damaged file is set aside, and an empty cache takes its place."""
    try:
        return read_cache(path)
    except DamagedCacheError:
        return update_cache(path, Cache())


def open_in_time(path: Path, seconds: float) -> Cache:
    try:
        return call_within(min(READ_TIMEOUT_S, seconds), lambda: open_cache(path))
    except TimeoutError as error:
        raise CacheError(f"cannot read the cache {path}: {error}") from error


def verify_writable(path: Path) -> None:
    """Raises CacheError if the file is read-only.

    Replacing a file needs permission only on its folder, so the write itself would ignore `chmod
    a-w`.
    """
    # Any other problem is reported by the write itself.
    with contextlib.suppress(OSError):
        if not call_within(READ_TIMEOUT_S, path.stat).st_mode & 0o222:
            raise CacheError(f"cannot write the cache {path}: it is read-only")


def update_cache(path: Path, changes: Cache) -> Cache:
    """Merge `changes` into the file, and return what it then holds."""
    with changing(path) as cache:
        cache.merge(changes)
    return cache


@contextlib.contextmanager
def changing(path: Path) -> Iterator[Cache]:
    """Yields the file's contents under its lock, and writes them back when the block ends."""
    verify_writable(path)
    try:
        # We replace the file that a link points at, and share that file's lock.
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path):
            cache = _read_or_set_aside(path)
            yield cache
            cache.trim(time.time() - RETENTION_S)
            replace_file(path, cache.to_bytes())
    except Timeout as error:
        raise CacheError(f"cannot write the cache {path}: its lock stays held") from error
    except OSError as error:
        raise CacheError(f"cannot write the cache {path}: {error.strerror}") from error


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold the cache's lock, or go on without it where the file system has no locks.

    That is safe, because a writer's next save merges again what another has overwritten.
    """
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(f"{path}.lock", timeout=LOCK_TIMEOUT_S))
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
        yield


def _read_bytes(path: Path, tries: int = _STALE_HANDLE_TRIES) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise CacheError(f"it is larger than {MAX_BYTES >> 20} MiB")
            return file.read()
    except OSError as error:
        # On NFS, ESTALE means that another host replaced the file. Its name leads to the new one.
        if error.errno != errno.ESTALE or tries == 1:
            raise
    return _read_bytes(path, tries - 1)


def _read_or_set_aside(path: Path) -> Cache:
    try:
        return read_cache(path)
    except DamagedCacheError as error:
        # A special file, such as /dev/null, must not be moved.
        if not path.is_file():
            raise
        aside = path.rename(f"{path}.damaged-{uuid.uuid4().hex[:8]}")
        log.warn_once(f"{error}; moved it to {aside.name} and began a new one")
        return Cache()


def replace_file(path: Path, data: bytes) -> None:
    """Replace the file atomically, and keep its permissions."""
    # Writers that were killed leave their temporary files behind.
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        with contextlib.suppress(OSError):
            if left.stat().st_mtime < time.time() - _ABANDONED_S:
                left.unlink()
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_permissions(path.stat(), file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    # Only root may give a file away, only a member may set its group, and some mounts refuse.
    for owner in (old.st_uid, -1):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, old.st_gid)
    with contextlib.suppress(PermissionError):
        os.fchmod(descriptor, old.st_mode & 0o777)


def verify_usable(path: Path) -> None:
    """Raises CacheError unless a start could read the cache and save to it. Changes nothing."""
    read_cache(path)
    verify_writable(path)
    for wanted in (path.resolve().parent, path.with_name(f"{path.name}.journal")):
        folder = next(place for place in (wanted, *wanted.parents) if place.exists())
        try:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"probe")
        except OSError as error:
            raise CacheError(f"cannot write the cache in {folder}: {error.strerror}") from None

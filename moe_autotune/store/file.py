"""The cache on disk. Readers take no lock; writers lock, merge and replace the file."""

import contextlib
import errno
import glob
import os
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from moe_autotune import log
from moe_autotune.deadline import call_within
from moe_autotune.errors import CacheError, DamagedCacheError, describe
from moe_autotune.records import RETENTION_S, Ban
from moe_autotune.store import bans
from moe_autotune.store.cache import Cache
from moe_autotune.store.deaths import journal_of
from moe_autotune.store.envelope import has_header
from moe_autotune.store.lock import locked, open_lock
from moe_autotune.store.sharing import copy_permissions, make_folders, share, share_folder

MAX_BYTES = 512 << 20
LOCK_TIMEOUT_S = 5.0
PATIENT = 10
"""The `patience` of a writer that no step and no start waits for."""
READ_TIMEOUT_S = 10.0
QUIET_S = 600
"""A file that has not changed for this long is no longer being written or copied."""
_STALE_HANDLE_TRIES = 4


def read_cache(path: Path, *, any_size: bool = False) -> Cache:
    """A missing or empty file is a cache with no more than its bans. Changes nothing on disk.

    Only a file with our header raises DamagedCacheError. Any other is somebody else's.
    """
    cache = read_alone(path, any_size=any_size)
    cache.merge(_bans_in(bans.copy_of(path)))
    return cache


def read_alone(path: Path, *, any_size: bool = False) -> Cache:
    """As `read_cache`, but without the copy of its bans."""
    try:
        data = _read_bytes(path, any_size=any_size)
        try:
            return Cache.from_bytes(data) if data else Cache()
        except DamagedCacheError:
            if has_header(data):
                raise
            raise CacheError("it is not a moe-autotune cache, so it is left alone") from None
    except FileNotFoundError:
        return Cache()
    except OSError as error:
        raise CacheError(f"cannot read the cache {path}: {error.strerror}") from error
    except CacheError as error:
        raise type(error)(f"cannot read the cache {path}: {error}") from error


def open_cache(path: Path, *, may_begin_anew: bool = True) -> Cache:
    """Read the cache for a start, which may begin a new one in place of a damaged or empty file."""
    try:
        cache = read_cache(path)
    except DamagedCacheError:
        if not may_begin_anew:
            raise
        return _set_aside(path)
    if not may_begin_anew and path.exists() and not path.stat().st_size:
        raise CacheError(f"cannot read the cache {path}: it is an empty file")
    return cache


def read_in_time(path: Path) -> Cache:
    """As `read_cache`, but raises TimeoutError if the disk does not answer."""
    return call_within(READ_TIMEOUT_S, lambda: read_cache(path))


def open_in_time(path: Path, seconds: float, *, may_begin_anew: bool) -> Cache:
    try:
        return call_within(
            min(READ_TIMEOUT_S, seconds), lambda: open_cache(path, may_begin_anew=may_begin_anew)
        )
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


def update_cache(path: Path, changes: Cache, patience: float = 1) -> Cache:
    """Merge `changes`, less their expired traffic, into the file. Returns what it then holds.

    It waits for the lock for `patience` times as long as usual.
    """
    changes.trim(time.time() - RETENTION_S)
    with changing(path, patience=patience) as cache:
        cache.merge(changes)
    return cache


@contextlib.contextmanager
def changing(path: Path, *, any_size: bool = False, patience: float = 1) -> Iterator[Cache]:
    """Yields the file's contents under its lock, and writes them back when the block ends."""
    with _writing(path, patience) as real:
        cache = read_cache(real, any_size=any_size)
        yield cache
        cache.trim(min(time.time() - RETENTION_S, cache.retained_from()))
        data = cache.to_bytes()
        if len(data) > MAX_BYTES and not any_size:
            raise CacheError(
                f"cannot write the cache {path}: it would be larger than {MAX_BYTES >> 20} MiB; "
                "shrink it with `moe-autotune cache prune`"
            )
        is_new = not real.exists()
        replace_file(real, data)
        if is_new:
            with real.open("rb") as file:
                share(file.fileno(), real)
        _copy_bans(cache, real)


def _bans_in(path: Path) -> Cache:
    """Returns the bans that a file holds, even if it is damaged, and none if it cannot be read."""
    try:
        data = _read_bytes(path)
    except (OSError, CacheError):
        return Cache()
    try:
        return Cache.from_bytes(data).only_bans()
    except CacheError:
        return Cache(bans.salvaged(data))


def _copy_bans(cache: Cache, real: Path) -> None:
    """The cache itself has been saved by now, so a failure here is only a warning."""
    path = bans.copy_of(real)
    try:
        if not (held := cache.only_bans()).size():
            return
        data = held.to_bytes()
        with contextlib.suppress(OSError):
            if _read_bytes(path) == data:
                return
        make_folders(path.parent)
        share_folder(path.parent, real)
        replace_file(path, data, like=real)
    except (OSError, CacheError) as error:
        log.warn_once(f"cannot copy the cache's bans to {path}: {describe(error)}")


@contextlib.contextmanager
def _writing(path: Path, patience: float = 1) -> Iterator[Path]:
    """Yields the file that `path` leads to, with its lock held. All links to it share that lock."""
    verify_writable(path)
    try:
        real = Path(os.path.realpath(path))
        if not _looks_like_ours(real):
            read_cache(path)  # This refuses somebody else's file before a lock is left beside it.
        make_folders(real.parent)
        with locked(real, patience * LOCK_TIMEOUT_S):
            yield real
    except OSError as error:
        raise CacheError(f"cannot write the cache {path}: {error.strerror}") from error


def _looks_like_ours(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return has_header(file.read(64))
    return False


def _read_bytes(path: Path, tries: int = _STALE_HANDLE_TRIES, *, any_size: bool = False) -> bytes:
    try:
        # Opening a pipe would wait for a writer, and reading a device might never end.
        found = path.stat()
        if not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
            raise CacheError("it is not a regular file")
        if found.st_size > MAX_BYTES and not any_size:
            raise CacheError(
                f"it is larger than {MAX_BYTES >> 20} MiB; "
                "if it is a cache, shrink it with `moe-autotune cache prune`"
            )
        with path.open("rb") as file:
            return file.read()
    except OSError as error:
        # On NFS, ESTALE means that another host replaced the file. Its name leads to the new one.
        if error.errno != errno.ESTALE or tries == 1:
            raise
    return _read_bytes(path, tries - 1, any_size=any_size)


def _set_aside(path: Path) -> Cache:
    with _writing(path) as real:
        try:
            # Another replica may have done it while we waited for the lock.
            return read_cache(real)
        except DamagedCacheError as error:
            damaged = real.stat()
            if time.time() - damaged.st_mtime < QUIET_S:
                raise DamagedCacheError(
                    f"{error}; it changed in the last {QUIET_S // 60} minutes, so it is left "
                    "alone in case it is still being copied"
                ) from error
            cache, copied = _bans_in(real), _bans_in(bans.copy_of(real))
            cache.merge(copied)
            aside = Path(f"{real}.damaged-{uuid.uuid4().hex[:8]}")
            # A rename would leave a moment in which another replica finds no file, and no bans.
            try:
                aside.hardlink_to(real)
            except OSError:
                replace_file(aside, real.read_bytes(), like=real)
            replace_file(real, cache.to_bytes())
            _copy_bans(cache, real)
            doubt = "" if copied.size() else "; make any other ban again"
            log.warn_once(
                f"{error}; moved it to {aside.name} and began a new one, "
                f"which keeps {len(cache.read(Ban))} bans{doubt}"
            )
            return cache


def replace_file(path: Path, data: bytes, like: Path | None = None) -> None:
    """Replace the file atomically. It keeps its permissions, or takes those of `like`."""
    # Writers that were killed leave their temporary files behind.
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        with contextlib.suppress(OSError):
            if left.stat().st_mtime < time.time() - QUIET_S:
                left.unlink()
    temporary = _temporary(path)
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                copy_permissions((like or path).stat(), file.fileno())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def verify_usable(path: Path) -> None:
    """Raises CacheError unless this user could read the cache, lock it, save and keep its journal.

    It changes nothing.
    """
    read_cache(path)
    verify_writable(path)
    real = Path(os.path.realpath(path))
    verify_folder(real.parent, "write the cache")
    verify_folder(journal_of(real), "keep the crash journal")
    with contextlib.suppress(FileNotFoundError):
        os.close(open_lock(real))
    with contextlib.suppress(FileNotFoundError):
        folder = real.parent.stat()
        may_replace = 0, folder.st_uid, real.stat().st_uid
        if folder.st_mode & stat.S_ISVTX and os.geteuid() not in may_replace:
            raise CacheError(
                f"cannot write the cache {path}: in a sticky folder, only its owner may replace it"
            )


def verify_folder(wanted: Path, purpose: str) -> None:
    """Write a file in the folder, or in the nearest one above it if it has yet to be made."""
    folder = next(place for place in (wanted, *wanted.parents) if os.path.lexists(place))
    probe = _temporary(folder / "probe")
    try:
        probe.write_bytes(b"probe")
    except OSError as error:
        raise CacheError(f"cannot {purpose} in {folder}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()

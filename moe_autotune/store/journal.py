"""The crash journal: a candidate is on record for as long as it runs for the first time.

An entry is one file, in a folder beside the cache, that is locked during the run and removed after
it. One that is left behind means that its process died. That may have been the candidate or a kill
from outside, so the candidate is set aside for a week, and is banned only if a process dies on it
again after that. A device fault is proof at once.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO, TypeVar

from moe_autotune import log
from moe_autotune.deadline import Deadline, call_within
from moe_autotune.errors import CacheError, DeviceLostError, describe
from moe_autotune.records import Candidate, Environment, LayerShape
from moe_autotune.store.codec import decode, encode, id_of
from moe_autotune.store.lock import try_lock
from moe_autotune.store.sharing import share

T = TypeVar("T")

QUARANTINE_S = 7 * 86_400
_IO_TIMEOUT_S = 5.0
_POLL_S = 0.25


@dataclass(frozen=True)
class Suspects:
    """The candidates that were running when a process died, by whether they may run again."""

    barred: frozenset[Candidate] = frozenset()
    released: dict[Candidate, float] = field(default_factory=dict)
    """The candidates whose quarantine is over, each with the time at which it ended."""


def scope_name(environment: Environment, shape: LayerShape) -> str:
    """Returns what the names of a layer group's files in the journal begin with."""
    return f"{id_of(environment)}-{id_of(shape)}"


def scopes_with_entries(cache: Path) -> set[str]:
    """Returns the `scope_name` of every layer group that may have a suspect."""
    return {entry.name.rpartition("-")[0] for entry in _entry_files(cache, "")}


def _entry_files(cache: Path, prefix: str) -> Iterator[Path]:
    # An earlier release kept the journal beside a link to the cache, and its entries still count.
    folders = (f"{os.path.realpath(cache)}.journal", f"{cache}.journal")
    for folder in set(map(os.path.realpath, folders)):
        yield from Path(folder).glob(f"{prefix}*.json")


class Journal:
    """One layer group's crash journal, and the lock by which replicas take turns to race it."""

    def __init__(self, cache: Path, environment: Environment, shape: LayerShape) -> None:
        self._cache, self._scope = cache, scope_name(environment, shape)
        self._scopes = [scope_name(key, shape) for key in environment.with_former]
        self._resolved: Path | None = None

    @property
    def _real_cache(self) -> Path:
        self._resolved = self._resolved or Path(self._io(lambda: os.path.realpath(self._cache)))
        return self._resolved

    @property
    def folder(self) -> Path:
        """It lies beside the file that a link leads to, so that all links share one journal."""
        return Path(f"{self._real_cache}.journal")

    def suspects(self, now: float) -> Suspects:
        deaths: dict[Candidate, list[float]] = defaultdict(list)
        barred, released = set(), {}
        for candidate, at, device_fault in self._io(lambda: list(self._entries())):
            deaths[candidate].append(at)
            if device_fault:
                barred.add(candidate)
        for candidate, times in deaths.items():
            # Replicas that were killed together count once.
            ends = min(times) + QUARANTINE_S
            if now < ends or max(times) >= ends:
                barred.add(candidate)
            elif candidate not in barred:
                released[candidate] = ends
        return Suspects(frozenset(barred), released)

    def verify_writable(self) -> None:
        self._remove(self._write(f"{uuid.uuid4().hex}.probe", "probe"))

    @contextlib.contextmanager
    def on_record(self, candidate: Candidate) -> Iterator[None]:
        """Keep an entry while the block runs. Raises CacheError first if it cannot be written."""
        entry = self._add(candidate, device_fault=False)
        try:
            yield
        except DeviceLostError:
            # The entry stays on disk, in case `record_fault` gets no chance to run.
            self._io(entry.close)
            raise
        except BaseException:
            self._remove(entry)
            raise
        self._remove(entry)

    def begin(self, candidate: Candidate) -> TextIO:
        """Write an entry for a run that another process may end, by deleting the returned file.

        The entry counts as a death once that file has been closed without being deleted.
        """
        return self._add(candidate, device_fault=False)

    @contextlib.contextmanager
    def turn(self, deadline: Deadline) -> Iterator[bool]:
        """Wait until no other replica races this group. Yields False if one still does in the end.

        The lock ends with its process. Where locks do not work, every replica has its turn at once.
        """
        path = self.folder / f"{self._scope}.turn"
        # Replicas may run as different users, and NFS locks only a file that is open for writing.
        with self._io(lambda: _open_for_all(path)) as file:
            attempt = functools.partial(self._io, lambda: try_lock(file.fileno(), fcntl.LOCK_EX))
            if not (has_turn := attempt()):
                log.info(f"waiting up to {deadline.left_s:.0f} s for a replica that is tuning")
            while not has_turn and not deadline.passed:
                time.sleep(_POLL_S)
                has_turn = attempt()
            yield has_turn

    def record_fault(self, candidate: Candidate) -> None:
        self._io(self._add(candidate, device_fault=True).close)

    def _add(self, candidate: Candidate, *, device_fault: bool) -> TextIO:
        entry = {"candidate": encode(candidate), "at": time.time(), "device_fault": device_fault}
        return self._write(f"{self._scope}-{uuid.uuid4().hex[:12]}.json", json.dumps(entry))

    def _write(self, name: str, text: str) -> TextIO:
        """Returns the entry open and locked, which tells other replicas that we are alive."""
        folder, cache = self.folder, self._real_cache

        def write() -> TextIO:
            folder.mkdir(parents=True, exist_ok=True)
            # An operator may have made the folder a link, whose target keeps its permissions.
            if not folder.is_symlink():
                descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    share(descriptor, cache)
                finally:
                    os.close(descriptor)
            file = (folder / name).open("x")
            try_lock(file.fileno(), fcntl.LOCK_EX)
            share(file.fileno(), cache)
            print(text, file=file, flush=True)
            return file

        return self._io(write)

    def _remove(self, file: TextIO) -> None:
        self._io(Path(file.name).unlink)
        self._io(file.close)

    def _entries(self) -> Iterator[tuple[Candidate, float, bool]]:
        files = (path for scope in self._scopes for path in _entry_files(self._cache, f"{scope}-"))
        for path in filter(Path.is_file, files):
            # Another replica may be writing, running or removing the entry, and none of that is a
            # death. Where locks do not work, every whole entry counts as one.
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError), path.open() as file:
                entry = json.load(file)
                if try_lock(file.fileno(), fcntl.LOCK_SH) and path.exists():
                    candidate = decode(Candidate, entry["candidate"], lambda kind, key: None)
                    yield candidate, float(entry["at"]), bool(entry["device_fault"])

    def _io(self, function: Callable[[], T]) -> T:
        try:
            return call_within(_IO_TIMEOUT_S, function)
        except OSError as error:
            cause = error.strerror or describe(error)
            raise CacheError(f"cannot use the crash journal of {self._cache}: {cause}") from error


def _open_for_all(path: Path) -> TextIO:
    file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "a")
    with contextlib.suppress(PermissionError):
        os.fchmod(file.fileno(), 0o666)
    return file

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
    entries = cache.with_name(f"{cache.name}.journal").glob("*.json")
    return {entry.name.rpartition("-")[0] for entry in entries}


class Journal:
    """One layer group's crash journal, and the lock by which replicas take turns to race it."""

    def __init__(self, cache: Path, environment: Environment, shape: LayerShape) -> None:
        self.folder = cache.with_name(f"{cache.name}.journal")
        self._scope = scope_name(environment, shape)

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
            attempt = functools.partial(self._io, lambda: _try_lock(file, fcntl.LOCK_EX))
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

        def write() -> TextIO:
            self.folder.mkdir(parents=True, exist_ok=True)
            file = (self.folder / name).open("x")
            _try_lock(file, fcntl.LOCK_EX)
            print(text, file=file, flush=True)
            return file

        return self._io(write)

    def _remove(self, file: TextIO) -> None:
        self._io(Path(file.name).unlink)
        self._io(file.close)

    def _entries(self) -> Iterator[tuple[Candidate, float, bool]]:
        for path in self.folder.glob(f"{self._scope}-*.json"):
            # Another replica may be writing, running or removing the entry, and none of that is a
            # death.
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError), path.open() as file:
                entry = json.load(file)
                if _try_lock(file, fcntl.LOCK_SH) and path.exists():
                    candidate = decode(Candidate, entry["candidate"], lambda kind, key: None)
                    yield candidate, float(entry["at"]), bool(entry["device_fault"])

    def _io(self, function: Callable[[], T]) -> T:
        try:
            return call_within(_IO_TIMEOUT_S, function)
        except OSError as error:
            cause = error.strerror or describe(error)
            raise CacheError(f"cannot use the crash journal {self.folder}: {cause}") from error


def _open_for_all(path: Path) -> TextIO:
    file = path.open("a")
    with contextlib.suppress(PermissionError):
        os.fchmod(file.fileno(), 0o666)
    return file


def _try_lock(file: TextIO, kind: int) -> bool:
    """Returns False only if another process holds the lock.

    Where locks do not work, every entry therefore counts as a death.
    """
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True

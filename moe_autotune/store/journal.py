"""Writes the crash journal: what may end a start is on record for as long as it is being tried."""

import contextlib
import fcntl
import functools
import json
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TextIO, TypeVar

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.errors import DeviceLostError
from moe_autotune.records import DAY_S, Candidate, Environment, LayerShape
from moe_autotune.store.deaths import (
    PROVEN,
    STOPPED,
    Death,
    Ending,
    Subject,
    encoded,
    in_time,
    journal_of,
    of_tactics,
    proven_in,
    scope_name,
    subject_id,
)
from moe_autotune.store.launcher import this_launch, watch_for_stops
from moe_autotune.store.lock import try_lock
from moe_autotune.store.sharing import create_shared, open_for_all

T = TypeVar("T")

_POLL_S = 0.25


def record_stops(cache: Path) -> None:
    """In a server's launcher: leave a mark in the journal if the server is told to stop."""

    def mark() -> None:
        real = Path(os.path.realpath(cache))
        if (folder := journal_of(real)).is_dir():
            create_shared(folder / f"{this_launch().id}{STOPPED}", real).close()

    watch_for_stops(lambda: in_time(cache, mark))


class Journal:
    """One layer group's crash journal, and the lock by which replicas take turns to race it."""

    def __init__(
        self, cache: Path, environment: Environment, shape: LayerShape, flags: str = ""
    ) -> None:
        self._flags = flags or this_launch().flags
        self._cache, self._scope = cache, scope_name(environment, shape)
        self._scope_of_tactics = scope_name(of_tactics(environment), shape)
        self._resolved: Path | None = None

    @property
    def _real_cache(self) -> Path:
        self._resolved = self._resolved or Path(self._io(lambda: os.path.realpath(self._cache)))
        return self._resolved

    @property
    def folder(self) -> Path:
        return journal_of(self._real_cache)

    def verify_writable(self) -> None:
        self._remove(self._write(f"{uuid.uuid4().hex}.probe", "probe"))

    @contextlib.contextmanager
    def on_record(self, candidate: Candidate) -> Iterator[None]:
        """Keep an entry while the block runs. Raises CacheError first if it cannot be written."""
        entry = self.begin(candidate)
        try:
            yield
        except DeviceLostError:
            # The entry stays on disk, in case `record_failure` gets no chance to run.
            self._io(entry.close)
            raise
        except BaseException:
            self._remove(entry)
            raise
        self._remove(entry)

    def begin(self, subject: Subject, ending: Ending = Ending.UNEXPLAINED) -> TextIO:
        """Write an entry. It counts as a death once the file is closed without being deleted."""
        entry = {"candidate": encoded(subject), "at": time.time()}
        entry |= {"device_fault": ending is Ending.DEVICE_FAULT, "raised": ending is Ending.RAISED}
        entry |= {"launch": this_launch().id, "flags": self._flags}
        name = f"{self._scope_of(subject)}-{uuid.uuid4().hex[:12]}.json"
        return self._write(name, json.dumps(entry))

    def record_failure(self, subject: Subject, ending: Ending) -> None:
        """Once a server has been told to stop, an exception may be no more than a result of it."""
        mark = self.folder / f"{this_launch().id}{STOPPED}"
        if ending is Ending.DEVICE_FAULT or not self._io(mark.exists):
            self._io(self.begin(subject, ending).close)

    def record_success(self, subjects: Collection[Subject], earlier: Iterable[Death]) -> None:
        """These have come through a start. `earlier` are the deaths from before it began."""
        folder, flags = self.folder, ("", self._flags)

        def record() -> None:
            for scope in {*map(self._scope_of, subjects)}:
                ids = {subject_id(each) for each in subjects if self._scope_of(each) == scope}
                if new := ids - {*proven_in(path := folder / f"{scope}{PROVEN}")}:
                    with open_for_all(path) as file:
                        print(*new, file=file)
            for death in (death for death in earlier if death.subject in subjects):
                if death.flags in flags or death.ending is Ending.STOPPED:
                    death.entry.unlink(missing_ok=True)
            for mark in folder.glob(f"*{STOPPED}"):
                with contextlib.suppress(FileNotFoundError):
                    if mark.stat().st_mtime < time.time() - DAY_S:
                        mark.unlink()

        self._io(record)

    @contextlib.contextmanager
    def turn(self, deadline: Deadline) -> Iterator[bool]:
        """Wait until no other replica races this group. Yields False if one still does in the end.

        The lock ends with its process. Where locks do not work, every replica has its turn at once.
        """
        path = self.folder / f"{self._scope}.turn"
        with self._io(lambda: open_for_all(path)) as file:
            attempt = functools.partial(self._io, lambda: try_lock(file.fileno(), fcntl.LOCK_EX))
            if not (has_turn := attempt()):
                log.info(f"waiting up to {deadline.left_s:.0f} s for a replica that is tuning")
            while not has_turn and not deadline.passed:
                time.sleep(_POLL_S)
                has_turn = attempt()
            yield has_turn

    def _scope_of(self, subject: Subject) -> str:
        return self._scope if isinstance(subject, Candidate) else self._scope_of_tactics

    def _write(self, name: str, text: str) -> TextIO:
        """Returns the entry open and locked, which tells other replicas that we are alive."""
        folder, cache = self.folder, self._real_cache

        def write() -> TextIO:
            file = create_shared(folder / name, cache)
            try_lock(file.fileno(), fcntl.LOCK_EX)
            print(text, file=file, flush=True)
            return file

        return self._io(write)

    def _remove(self, file: TextIO) -> None:
        self._io(Path(file.name).unlink)
        self._io(file.close)

    def _io(self, function: Callable[[], T]) -> T:
        return in_time(self._cache, function)

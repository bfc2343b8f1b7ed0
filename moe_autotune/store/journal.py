"""The crash journal: what may end a start is on record for as long as it is being tried.

An entry is one file, in a folder beside the cache, that is locked during the run and removed after
it. One that is left behind means that its process died. `policy/suspects.py` says what follows.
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
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import NamedTuple, TextIO, TypeVar

from moe_autotune import log
from moe_autotune.deadline import Deadline, call_within
from moe_autotune.errors import CacheError, DeviceLostError, describe
from moe_autotune.records import Candidate, Environment, LayerShape
from moe_autotune.store.codec import Plain, decode, encode, id_of
from moe_autotune.store.lock import try_lock
from moe_autotune.store.sharing import share

T = TypeVar("T")

BACKEND, TACTICS = "backend", "tactics"
_IO_TIMEOUT_S = 5.0
_POLL_S = 0.25


@dataclass(frozen=True)
class Change:
    """A backend or a set of tactics that a server takes in place of the engine's own."""

    kind: str
    """It is `BACKEND` or `TACTICS`."""
    name: str
    """The backend's name, or FlashInfer's description of the libraries that the tactics are for."""
    raced_at: str = ""
    """The time of the backend's race. What happened after one race says nothing about the next."""


Subject = Candidate | Change


class Death(NamedTuple):
    """An entry that its process has left behind."""

    subject: Subject
    at: float
    device_fault: bool


class Deaths:
    """What a cache's crash journal holds, as it was when this object was made."""

    def __init__(self, cache: Path) -> None:
        self.by_scope: dict[str, list[Death]] = defaultdict(list)
        _in_time(cache, lambda: self._read(cache))

    def of(self, environment: Environment, shape: LayerShape) -> list[Death]:
        keys = *environment.with_former, _of_changes(environment)
        names = dict.fromkeys(scope_name(key, shape) for key in keys if self.by_scope)
        return [death for name in names for death in self.by_scope.get(name, ())]

    def _read(self, cache: Path) -> None:
        # An earlier release kept the journal beside a link to the cache.
        folders = (f"{os.path.realpath(cache)}.journal", f"{cache}.journal")
        for folder in set(map(os.path.realpath, folders)):
            for path in filter(Path.is_file, Path(folder).glob("*.json")):
                with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                    if death := _death_in(path):
                        self.by_scope[path.name.rpartition("-")[0]].append(death)


def scope_name(environment: Environment, shape: LayerShape) -> str:
    """Returns what the names of a layer group's files in the journal begin with."""
    return f"{id_of(environment)}-{id_of(shape)}"


def _of_changes(environment: Environment) -> Environment:
    """A change may replace the kernel, so its entries name none."""
    return replace(environment, kernel_hash="", triton_version="")


def _death_in(path: Path) -> Death | None:
    """Returns None while the entry's process lives. Without locks, every whole entry counts."""
    with path.open() as file:
        entry = json.load(file)
        if not (try_lock(file.fileno(), fcntl.LOCK_SH) and path.exists()):
            return None
    return Death(_decoded(entry["candidate"]), float(entry["at"]), bool(entry["device_fault"]))


def _encoded(subject: Subject) -> Plain:
    """A change is written as a candidate without configs, which is what earlier releases read."""
    if isinstance(subject, Candidate):
        return encode(subject)
    return {"family": " ".join(filter(None, astuple(subject))), "up": {}, "down": {}}


def _decoded(plain: Plain) -> Subject:
    candidate = decode(Candidate, plain, lambda kind, key: None)
    kind, _, rest = candidate.family.partition(" ")
    if kind == BACKEND:
        return Change(kind, *rest.split(" ", 1))
    return Change(kind, rest) if kind == TACTICS else candidate


class Journal:
    """One layer group's crash journal, and the lock by which replicas take turns to race it."""

    def __init__(self, cache: Path, environment: Environment, shape: LayerShape) -> None:
        self._cache, self._scope = cache, scope_name(environment, shape)
        self._scope_of_changes = scope_name(_of_changes(environment), shape)
        self._resolved: Path | None = None

    @property
    def _real_cache(self) -> Path:
        self._resolved = self._resolved or Path(self._io(lambda: os.path.realpath(self._cache)))
        return self._resolved

    @property
    def folder(self) -> Path:
        """It lies beside the file that a link leads to, so that all links share one journal."""
        return Path(f"{self._real_cache}.journal")

    def verify_writable(self) -> None:
        self._remove(self._write(f"{uuid.uuid4().hex}.probe", "probe"))

    @contextlib.contextmanager
    def on_record(self, candidate: Candidate) -> Iterator[None]:
        """Keep an entry while the block runs. Raises CacheError first if it cannot be written."""
        entry = self.begin(candidate)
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
        self._io(self.begin(candidate, device_fault=True).close)

    def begin(self, subject: Subject, *, device_fault: bool = False) -> TextIO:
        """Write an entry. It counts as a death once the file is closed without being deleted."""
        entry = {"candidate": _encoded(subject), "at": time.time(), "device_fault": device_fault}
        scope = self._scope if isinstance(subject, Candidate) else self._scope_of_changes
        return self._write(f"{scope}-{uuid.uuid4().hex[:12]}.json", json.dumps(entry))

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

    def _io(self, function: Callable[[], T]) -> T:
        return _in_time(self._cache, function)


def _in_time(cache: Path, function: Callable[[], T]) -> T:
    try:
        return call_within(_IO_TIMEOUT_S, function)
    except OSError as error:
        cause = error.strerror or describe(error)
        raise CacheError(f"cannot use the crash journal of {cache}: {cause}") from error


def _open_for_all(path: Path) -> TextIO:
    file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "a")
    with contextlib.suppress(PermissionError):
        os.fchmod(file.fileno(), 0o666)
    return file

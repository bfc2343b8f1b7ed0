"""The crash journal's files, and how they are read.

The journal is a folder beside the cache. An entry is a file that is locked while its subject is
being tried, and removed afterwards. One that is left behind means that its process died.
`journal.py` writes the entries, and `policy/suspects.py` says what follows from them.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, TypeVar

from moe_autotune.deadline import call_within
from moe_autotune.errors import CacheError, describe
from moe_autotune.records import Candidate, Environment, LayerShape
from moe_autotune.store.codec import Plain, decode, encode, id_of, pack
from moe_autotune.store.lock import try_lock

T = TypeVar("T")

TACTICS = "tactics"
PROVEN, STOPPED = ".proven", ".stopped"
"""The endings of a layer group's list of proven subjects, and of a stopped launch's mark."""
BEAT_S = 60.0
"""A process adds a line break to a long-lived entry this often, which dates its death."""
_IO_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Tactics:
    """FlashInfer's tactics, which a server takes from the cache in place of tuning its own."""

    libraries: str
    """FlashInfer's description of the libraries that they are for."""


Subject = Candidate | Tactics


class Ending(StrEnum):
    """How a start ended before its time. Each value completes "an earlier start with it"."""

    STOPPED = "was stopped"
    UNEXPLAINED = "did not finish"
    RAISED = "failed with an exception"
    DEVICE_FAULT = "faulted the device"


class Death(NamedTuple):
    """An entry that its process has left behind."""

    subject: Subject
    began: float
    ended: float
    ending: Ending
    flags: str
    """The digest of the server's command line, or "" if it is not known."""
    is_proven: bool
    """Whether the subject has come through a start, on any server."""
    entry: Path


class Deaths:
    """What a cache's crash journal holds, as it was when this object was made."""

    def __init__(self, cache: Path) -> None:
        self.by_scope: dict[str, list[Death]] = defaultdict(list)
        in_time(cache, lambda: self._read(cache))

    def of(self, environment: Environment, shape: LayerShape) -> list[Death]:
        keys = environment, of_tactics(environment)
        names = dict.fromkeys(scope_name(key, shape) for key in keys if self.by_scope)
        return [death for name in names for death in self.by_scope.get(name, ())]

    def _read(self, cache: Path) -> None:
        for path in filter(Path.is_file, journal_of(os.path.realpath(cache)).glob("*.json")):
            scope = path.name.rpartition("-")[0]
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                if death := _death_in(path, proven_in(path.with_name(scope + PROVEN))):
                    self.by_scope[scope].append(death)


def journal_of(real_cache: str | Path) -> Path:
    """It lies beside the file that a link leads to, so that all links share one journal."""
    return Path(f"{real_cache}.journal")


def scope_name(environment: Environment, shape: LayerShape) -> str:
    """Returns what the names of a layer group's files in the journal begin with."""
    return f"{id_of(environment)}-{id_of(shape)}"


def of_tactics(environment: Environment) -> Environment:
    """Tactics hold whatever the kernel of the layer group is, so their entries name none."""
    return replace(environment, kernel_hash="", triton_version="")


def proven_in(file: Path) -> list[str]:
    """Returns the `subject_id`s in a layer group's list."""
    return file.read_text(errors="replace").split() if file.is_file() else []


@functools.cache
def subject_id(subject: Subject) -> str:
    return hashlib.sha256(pack(encoded(subject))).hexdigest()[:16]


def encoded(subject: Subject) -> Plain:
    """Tactics are written as a candidate without configs, which is what earlier releases read."""
    if isinstance(subject, Candidate):
        return encode(subject)
    return {"family": f"{TACTICS} {subject.libraries}", "up": {}, "down": {}}


def in_time(cache: Path, function: Callable[[], T]) -> T:
    try:
        return call_within(_IO_TIMEOUT_S, function)
    except OSError as error:
        cause = error.strerror or describe(error)
        raise CacheError(f"cannot use the crash journal of {cache}: {cause}") from error


def _death_in(path: Path, proven: list[str]) -> Death | None:
    """Returns None while the entry's process lives. Without locks, every whole entry counts."""
    with path.open() as file:
        entry = json.loads(text := file.read())
        if not (try_lock(file.fileno(), fcntl.LOCK_SH) and path.exists()):
            return None
    subject, began = _decoded(entry["candidate"]), float(entry["at"])
    ending = Ending.RAISED if entry.get("raised") else Ending.UNEXPLAINED
    if entry["device_fault"]:
        ending = Ending.DEVICE_FAULT
    if ending is Ending.UNEXPLAINED and path.with_name(f"{entry.get('launch')}{STOPPED}").exists():
        ending = Ending.STOPPED
    ended = began + BEAT_S * max(0, text.count("\n") - 1)
    flags = str(entry.get("flags", ""))
    return Death(subject, began, ended, ending, flags, subject_id(subject) in proven, path)


def _decoded(plain: Plain) -> Subject:
    candidate = decode(Candidate, plain, lambda kind, key: None)
    kind, _, rest = candidate.family.partition(" ")
    if kind == "backend":
        raise ValueError("a backend's entry is for the servers of earlier releases alone")
    return Tactics(rest) if kind == TACTICS else candidate

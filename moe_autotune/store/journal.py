"""The crash journal: a candidate is on record for as long as it runs for the first time.

An entry is one file, in a folder beside the cache, that is removed when the run is over. One that
is left behind means that its process died. That may have been the candidate or a kill from outside,
so the candidate is set aside for a week, and is banned only if a process dies on it again after
that. A device fault is proof at once.
"""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from moe_autotune.deadline import call_within
from moe_autotune.errors import CacheError, DeviceLostError, describe
from moe_autotune.records import Candidate, Environment, LayerShape
from moe_autotune.store.codec import decode, encode, id_of

T = TypeVar("T")

QUARANTINE_S = 7 * 86_400
_IO_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Suspects:
    barred: frozenset[Candidate] = frozenset()
    released: dict[Candidate, float] = field(default_factory=dict)
    """Those whose quarantine is over, with the time at which it ended."""


class Journal:
    def __init__(self, cache: Path, environment: Environment, shape: LayerShape) -> None:
        self.folder = cache.with_name(f"{cache.name}.journal")
        self._scope = f"{id_of(environment)}-{id_of(shape)}"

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
        probe = self.folder / f"{uuid.uuid4().hex}.probe"
        self._write(probe, "probe")
        self._io(probe.unlink)

    @contextlib.contextmanager
    def on_record(self, candidate: Candidate) -> Iterator[None]:
        """Raises CacheError, before the body runs, if the entry cannot be written."""
        entry = self._add(candidate, device_fault=False)
        try:
            yield
        except DeviceLostError:
            raise  # the entry stays, in case `record_fault` gets no chance to run
        except BaseException:
            self._io(entry.unlink)
            raise
        self._io(entry.unlink)

    def record_fault(self, candidate: Candidate) -> None:
        self._add(candidate, device_fault=True)

    def _add(self, candidate: Candidate, *, device_fault: bool) -> Path:
        path = self.folder / f"{self._scope}-{uuid.uuid4().hex[:12]}.json"
        entry = {"candidate": encode(candidate), "at": time.time(), "device_fault": device_fault}
        self._write(path, json.dumps(entry))
        return path

    def _write(self, path: Path, text: str) -> None:
        def write() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

        self._io(write)

    def _entries(self) -> Iterator[tuple[Candidate, float, bool]]:
        for path in self.folder.glob(f"{self._scope}-*.json"):
            # Another replica may be removing the entry or still writing it. Neither is a death.
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                entry = json.loads(path.read_text())
                candidate = decode(Candidate, entry["candidate"], lambda kind, key: None)
                yield candidate, float(entry["at"]), bool(entry["device_fault"])

    def _io(self, function: Callable[[], T]) -> T:
        try:
            return call_within(_IO_TIMEOUT_S, function)
        except OSError as error:
            cause = error.strerror or describe(error)
            raise CacheError(f"cannot use the crash journal {self.folder}: {cause}") from error

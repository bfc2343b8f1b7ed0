"""Keeps a change that breaks a server's start from breaking the next start too.

A backend or a set of tactics acts while the engine loads and warms up, where we cannot catch a
failure. So it has an entry in the crash journal until the start is over.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from moe_autotune.deadline import call_within
from moe_autotune.records import Environment, LayerShape
from moe_autotune.store.journal import Change, Journal

_TIMEOUT_S = 5.0
_held: dict[str, TextIO] = {}
"""The entries that this process has written. While one is open, replicas see that we are alive."""


@dataclass
class Probation:
    """One change to a start. Any process of the server may be given this object, and end it."""

    cache: Path
    environment: Environment
    shape: LayerShape
    change: Change
    entry: str = ""

    def begin(self) -> None:
        """Raises CacheError if the entry cannot be written."""
        file = Journal(self.cache, self.environment, self.shape).begin(self.change)
        self.entry = str(file.name)
        _held[self.entry] = file

    def end(self, *, passed: bool = True) -> None:
        entry, self.entry = self.entry, ""
        if passed and entry:
            call_within(_TIMEOUT_S, lambda: Path(entry).unlink(missing_ok=True))
        if file := _held.pop(entry, None):
            call_within(_TIMEOUT_S, file.close)

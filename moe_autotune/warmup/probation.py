"""Keeps a change that breaks a server's start from breaking the next start too.

A backend or a set of tactics acts while the engine loads and warms up, where we cannot catch a
failure. So it has an entry in the crash journal until the start is over.
"""

from pathlib import Path
from typing import TextIO

from moe_autotune.deadline import call_within
from moe_autotune.records import Candidate, Config, Environment, LayerShape
from moe_autotune.store.journal import Journal

_TIMEOUT_S = 5.0
_held: dict[str, TextIO] = {}
"""The entries that this process has written. While one is open, replicas see that we are alive."""


class Probation:
    """The crash journal of one named change to a model's start."""

    def __init__(self, cache: Path, environment: Environment, shape: LayerShape, name: str) -> None:
        # The scope differs from the layer group's own, whose entries must all be kernel configs.
        scope = Environment(
            environment.engine, environment.engine_version, "", "", environment.device
        )
        self._journal = Journal(cache, scope, shape)
        self._change = Candidate(name, Config({}), Config({}))

    def has_failed(self, now: float) -> bool:
        return self._change in self._journal.suspects(now).barred

    def begin(self) -> str:
        """Returns the entry's path. Raises CacheError if it cannot be written."""
        file = self._journal.begin(self._change)
        _held[str(file.name)] = file
        return str(file.name)


def end(entry: str, *, passed: bool = True) -> None:
    """Say that the start is over. Any process of the server may call this."""
    if passed and entry:
        call_within(_TIMEOUT_S, lambda: Path(entry).unlink(missing_ok=True))
    if file := _held.pop(entry, None):
        call_within(_TIMEOUT_S, file.close)

"""The names that a plugin needs from its engine, looked up late and checked before use."""

import inspect
import pkgutil
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from moe_autotune.errors import UnsupportedError


class Loss(StrEnum):
    """What is lost if an engine lacks a set of optional names."""

    MARLIN = "Marlin layers are only measured"
    FILES = "winners cannot be exported as config files"
    OFFLINE = "`tune` cannot build a model"
    FRONT = "our own kernels cannot serve"
    LAUNCHER = "a stopped start counts as a crash"


@dataclass(frozen=True)
class Name:
    """One function, class or module of an engine that a plugin relies on."""

    path: str
    """Where it is, as `module:attribute`."""
    takes: Mapping[str, int] = field(default_factory=dict)
    """The positions of the arguments that we rely on."""
    formerly: str = ""
    """Its path in older releases."""
    since: tuple[int, ...] = ()
    """The first release known to have it. Before that it may be missing, and is then None."""


class HookPoints:
    """Resolves a plugin's `Name`s in the installed engine, and checks that they fit."""

    def __init__(
        self,
        engine: str,
        oldest: tuple[int, ...],
        needed: Mapping[str, Name],
        optional: Mapping[Loss, Mapping[str, Name]] | None = None,
        unchecked: Mapping[str, Name] | None = None,
    ) -> None:
        """`needed` must include a name called `version`, which gives the engine's version.

        `optional` has further names, by what is lost without them. `doctor` checks both kinds.
        """
        self.by_loss = {"": needed} | dict(optional or {})
        self._engine, self._oldest = engine, oldest
        parts = *self.by_loss.values(), unchecked or {}
        self._names = {name: entry for part in parts for name, entry in part.items()}

    def get(self, name: str) -> Any:
        """Returns the engine's object of this name. It can serve as a module's `__getattr__`."""
        if name not in self._names:
            raise AttributeError(name)
        entry = self._names[name]
        failures = []
        for path in filter(None, (entry.path, entry.formerly)):
            try:
                return pkgutil.resolve_name(path)
            except (ImportError, AttributeError) as error:
                failures.append(error)
        if name != "version" and self.release < entry.since:
            return None
        raise UnsupportedError(f"this {self._engine} has no {entry.path} ({failures[0]})")

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.get("version"))[:3])

    def verify(self, names: Iterable[str]) -> None:
        """Raises UnsupportedError, naming a version that is too old or what a newer one lacks."""
        # A build from source without its tags calls itself 0.0 or 0.1, so only its hook points can
        # tell whether it fits.
        if (0, 2) <= self.release < self._oldest:
            raise UnsupportedError(
                f"{self._engine} {self.get('version')} is older than "
                f"{'.'.join(map(str, self._oldest))}, the oldest that is supported"
            )
        for name in names:
            entry, found = self._names[name], self.get(name)
            if found is None or not entry.takes:
                continue
            parameters = list(inspect.signature(found).parameters)
            for argument, position in entry.takes.items():
                if parameters[position : position + 1] != [argument]:
                    raise UnsupportedError(
                        f"{self._engine}'s {entry.path} does not take {argument} where it used to"
                    )

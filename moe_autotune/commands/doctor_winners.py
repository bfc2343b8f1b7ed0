"""Whether a server that only uses the cache would find winners in it. This is part of `doctor`."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from moe_autotune.offline.next_start import served_next
from moe_autotune.records import Decision, Environment
from moe_autotune.store.cache import Cache, Scope

_MOST_NAMED = 3


class Versions(NamedTuple):
    """The parts of an environment that are known before any layer is built."""

    engine: str
    engine_version: str
    triton_version: str
    device: str
    """It is empty if there is no GPU here, and then fits any."""

    @classmethod
    def of(cls, where: Environment) -> "Versions":
        return cls(where.engine, where.engine_version, where.triton_version, where.device)

    def fit(self, where: Environment) -> bool:
        return self._replace(device=self.device or where.device) == self.of(where)

    def __str__(self) -> str:
        on = f" on {self.device}" * bool(self.device)
        return f"{self.engine} {self.engine_version} with Triton {self.triton_version}{on}"


def usable_decisions(cache: Cache, path: Path, workload: str) -> dict[Scope, list[Decision]]:
    """Returns the decisions that a server would follow, for each layer group that has any."""
    scopes = {(d.environment, d.shape) for d in cache.read(Decision)}
    served = {scope: served_next(cache, path, *scope, workload).decisions for scope in scopes}
    return {scope: list(decisions.values()) for scope, decisions in served.items() if decisions}


def what_it_has(scopes: Collection[Scope]) -> str:
    """Names the versions that the cache has decisions for."""
    names = sorted({str(Versions.of(where)) for where, _ in scopes})
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)

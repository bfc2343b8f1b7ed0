"""`doctor`'s checks of the cache: can a server use it, and would it find winners there?"""

import dataclasses
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from moe_autotune.backends.advice import advice_for, standing_of
from moe_autotune.backends.forecast import backend_races, choice_for, installed_libraries, shapes_of
from moe_autotune.commands.doctor.finding import Finding, harmless
from moe_autotune.commands.show import set_aside_lines
from moe_autotune.errors import CacheError, describe
from moe_autotune.offline.server_command import cache_options
from moe_autotune.records import (
    DEFAULT_BACKEND,
    BackendCurve,
    Decision,
    Environment,
    LayerShape,
    Table,
)
from moe_autotune.server import Deployment
from moe_autotune.settings import SWITCH, Mode, Settings
from moe_autotune.store.cache import Scope
from moe_autotune.store.file import read_cache, verify_usable
from moe_autotune.warmup.next_start import NextStart

_MOST_NAMED = 3
_FILL = "fill it with `tune`"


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
        on = f" on {self.device}" if self.device else ""
        return f"{self.engine} {self.engine_version} with Triton {self.triton_version}{on}"


def cache_finding(path: Path, settings: Settings | None) -> Finding:
    mode = settings.mode if settings else Mode.TUNE
    elsewhere = f"set {SWITCH}_CACHE to a file on a volume that the server's user can write"
    try:
        cache = read_cache(path)
        decisions = len(cache.read(Decision))
    except CacheError as error:
        if type(error) is CacheError or mode is Mode.USE:
            return Finding("cache", "fail", describe(error), elsewhere)
        return Finding("cache", "note", describe(error), "restore it, or a start sets it aside")
    start = NextStart(cache, dataclasses.replace(settings or Settings(path), cache=path))
    if mode is Mode.USE and not (start.settings.pin or _usable(start) or cache.read(BackendCurve)):
        held = "only winners that are banned, rejected or invalid" if decisions else "no winner"
        why = f"holds {held}" if path.exists() else "does not exist"
        text = f"{path} {why}, and mode `use` never tunes"
        return Finding("cache", "fail", f"{text}, so the server would run on stock", _FILL)
    try:
        verify_usable(path)
    except CacheError as error:
        if mode is Mode.USE:
            text = f"{describe(error)}, so the server may save no traffic, and record no crash"
            return Finding("cache", "note", text, f"if that is not meant, {elsewhere}")
        text = f"{describe(error)}, so only its {decisions} decisions can be served"
        return Finding("cache", "note" if decisions else "fail", text, elsewhere)
    holds = f"holds {decisions} decisions" if path.exists() else "will be created"
    return Finding("cache", "ok", f"{path} {holds}")


def set_aside_findings(path: Path) -> list[Finding]:
    try:
        lines = list(set_aside_lines(NextStart(read_cache(path), Settings(path))))
    except CacheError:
        return []  # The finding about the cache has this error.
    return [harmless("journal", line) for line in lines]


def race_finding(
    start: NextStart, here: Versions, server: Deployment, shape: LayerShape | None, kernel: str
) -> Finding | None:
    """Check the server's backend against its race. The engine's own choice needs none.

    `shape` and `kernel` are those of the model's layers, if it was built.
    """
    is_named = server.backend != DEFAULT_BACKEND
    if server.why_fixed or not (is_named or shape):
        return None
    races = [race for race in backend_races(start.cache) if shape in (None, *shapes_of(race))]
    tune = shlex.join(["moe-autotune", "tune", *cache_options(start.settings)])
    fix = f"run `{tune} -- COMMAND` here, without the backend's flag"
    for race in races:
        if here.fit(race[0].environment) and race[0].libraries == installed_libraries():
            own = standing_of(choice_for(start, race, deployment=server), server.backend, kernel)
            if advice := advice_for(start, race, server, kernel):
                return harmless("race", "the cache knows a faster backend", str(advice))
            if own and own.curve.problem:
                text = f"{server.backend} has raced, but {own.curve.problem}"
                return Finding("race", "note", text, fix)
            if own:
                return Finding("race", "ok", f"{server.backend} has raced for [{race[0].shape}]")
            break
    others = _versions_of([(race[0].environment, race[0].shape) for race in races])
    text = f"{server.backend} has no backend race for {here} and its kernel libraries"
    text += f"; the cache has a race for {others}" if others else ""
    return Finding("race", "note", text, fix) if is_named else None


def winners_finding(start: NextStart, here: Versions, built: Sequence[Scope]) -> Finding:
    """Check the cache against the installed versions, and against a model's layers if built."""
    if start.settings.pin:
        return _pins(start, here, built)
    usable = _usable(start, built)
    fitting = [scope for scope in usable if here.fit(scope[0])]
    ours = [scope for scope in fitting if scope in built or not built]
    if winners := sum(not d.stock_won for scope in ours for d in usable[scope]):
        return Finding("winners", "ok", f"the cache has {winners} for {here}")
    if ours:
        return harmless("winners", f"stock won every race for {here}, so stock is served")
    if not built and any(here.fit(curve.environment) for curve in start.cache.read(BackendCurve)):
        return harmless("winners", f"the cache has none for {here}, only timed backends")
    text = (
        f"the cache's winners for {here} are for other layers or kernel options than this model's"
        if fitting
        else f"the cache has no winner for {here}, only for {_versions_of(usable) or 'others'}"
    )
    return Finding("winners", "fail", f"{text}, and mode `use` never tunes", f"{_FILL}, run here")


def _pins(start: NextStart, here: Versions, built: Sequence[Scope]) -> Finding:
    """Without a model, the layer groups to check are those here that the pin has a table of."""
    pinned = [table for table in start.cache.read(Table) if table.digest in start.settings.pin]
    scopes = built or [(t.environment, t.shape) for t in pinned if here.fit(t.environment)]
    if not scopes:
        digests = ", ".join(start.settings.pin)
        text = f"the cache has no table {digests} for {here}, so stock would be served"
        return Finding("winners", "fail", text, "pin a table that `cache tables` lists for them")
    for scope in scopes:
        if problem := start.forecast(start.group(*scope)).pin_problem:
            text = f"[{scope[1]}] would be served on stock, as {problem.cause}"
            return Finding("winners", "fail", text, problem.fix)
    if unknown := sorted({*start.settings.pin} - {table.digest for table in pinned}):
        text = f"the pin is served, but the cache has no table {', '.join(unknown)}"
        return Finding("winners", "note", text, "check that every layer group has a pinned table")
    return Finding("winners", "ok", f"the cache has every pinned table for {here}")


def _usable(start: NextStart, built: Sequence[Scope] = ()) -> dict[Scope, list[Decision]]:
    """Returns the decisions that a server would follow, for each layer group that has any."""
    served = {scope: start.served(*scope) for scope in (*start.cache.scopes(Decision), *built)}
    return {scope: [*each.decisions.values()] for scope, each in served.items() if each.decisions}


def _versions_of(scopes: Collection[Scope]) -> str:
    names = sorted({str(Versions.of(where)) for where, _ in scopes})
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")

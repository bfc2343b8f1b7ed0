"""Before a server loads its weights: which backend it takes, and the log's line about that.

A server never races backends. It reads the race that `tune --moe-backend best` has stored.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moe_autotune import log
from moe_autotune.backends.checkpoint import Checkpoint, installed_libraries
from moe_autotune.backends.forecast import backend_races, change_to, choice_for
from moe_autotune.backends.probation import Probation
from moe_autotune.backends.rule import Choice
from moe_autotune.engine.boundary import KEEPING
from moe_autotune.errors import CacheError, describe
from moe_autotune.offline.next_start import NextStart
from moe_autotune.records import INTERPRETER_NOTE, BackendCurve
from moe_autotune.settings import BackendPolicy, Mode, Settings
from moe_autotune.store.file import read_in_time
from moe_autotune.store.launcher import this_launch


@dataclass(frozen=True)
class Deployment:
    """What a plugin knows about a server before any layer is built."""

    engine: str
    version: str
    device: str
    checkpoint: Checkpoint | None
    """It is None for a model without MoE layers."""
    model: str
    tp: int = 1
    ep: int = 1
    quantization: str = ""
    trust_remote_code: bool = False
    why_fixed: str = ""
    """Why this server's backend must not be chosen for it, such as the operator's own flag."""
    largest_batch: int = 0
    """The most tokens that a step can have, or 0 if that is not known."""


class Swap(NamedTuple):
    """A backend that a server is to take in place of the engine's."""

    default: BackendCurve
    chosen: BackendCurve
    announcement: str
    """The line for the log, once the engine has accepted the backend."""
    probation: Probation


def decide(settings: Settings, deployment: Deployment) -> Swap | None:
    """Returns None, after a line in the log, if the server stays on the engine's backend."""
    is_asked = settings.backend is BackendPolicy.BEST
    say = log.warn_once if is_asked else log.info
    if not deployment.checkpoint:
        return None
    if deployment.why_fixed or (is_asked and settings.mode is Mode.OBSERVE):
        if is_asked:
            say(f"{KEEPING}, because {deployment.why_fixed or 'mode observe changes nothing'}")
        return None
    try:
        start = NextStart(read_in_time(settings.cache), settings, this_launch().flags)
        choice = stored_choice(start, deployment)
    except (CacheError, TimeoutError) as error:
        # The start itself reports a cache that it cannot read.
        if is_asked:
            say(f"{KEEPING}, because the cache cannot be read: {describe(error)}")
        return None
    if isinstance(choice, str):
        say(f"{KEEPING}; {choice}. To find the fastest, run: {_command(settings, deployment)}")
    elif aside := choice.set_aside:
        say(f"{KEEPING}, because {aside.objection}")
    elif choice.keeps_default:
        log.info(f"{KEEPING}, {choice.default.curve.kernel}, {_why_default(choice)}")
    elif not is_asked:
        log.info(f"{KEEPING}; MOE_AUTOTUNE_BACKEND=best would take {describe_swap(choice)}")
    else:
        return _on_probation(start, choice)
    return None


def stored_choice(start: NextStart, deployment: Deployment) -> Choice | str:
    """Returns the choice for this server, or why the cache has none."""
    races = [race for race in backend_races(start.cache) if _is_of(race, deployment)]
    if not races:
        return "the cache has no backend race for this model on this GPU"
    installed = deployment.version, installed_libraries()
    for race in races:
        if (race[0].environment.engine_version, race[0].libraries) == installed:
            return choice_for(start, race, "", deployment.largest_batch)
    then = _versions(
        deployment.engine, races[0][0].environment.engine_version, races[0][0].libraries
    )
    now = _versions(deployment.engine, *installed)
    return (
        f"the backends were raced with {', '.join(sorted(then - now)) or 'fewer libraries'}, "
        f"and this host has {', '.join(sorted(now - then)) or 'fewer libraries'}"
    )


def describe_swap(choice: Choice) -> str:
    """Returns the chosen backend's name, with what it gains and what it costs."""
    chosen, default = choice.chosen, choice.default.curve
    traffic = "on this workload's traffic" if choice.has_traffic else "over all token counts"
    speed = f"{chosen.gain:.2f} times as fast as {default.kernel} {traffic}"
    if default.environment.interpreted:
        speed = f"faster than {default.kernel} when {INTERPRETER_NOTE}"
    memory = ""
    if chosen.growth_mib >= 1:
        memory = f"; it takes {chosen.growth_mib:.0f} MiB more per GPU, out of the KV cache"
    return f"the backend {chosen.curve.backend}, whose MoE layers are {speed}{memory}"


def _why_default(choice: Choice) -> str:
    fastest = max(choice.standings, key=lambda standing: standing.gain or 0)
    if fastest is choice.default:
        return "which is the best for this workload"
    return f"as the fastest rival, {fastest.curve.backend}, is ruled out: {fastest.objection}"


def _on_probation(start: NextStart, choice: Choice) -> Swap | None:
    default, chosen = choice.default.curve, choice.chosen.curve
    scope = chosen.environment, chosen.shape
    probation = Probation(start.settings.cache, *scope, change_to(chosen), start.deaths.of(*scope))
    try:
        probation.begin()
    except CacheError as error:
        log.warn_once(f"{KEEPING}, because a failed start could not be recorded: {describe(error)}")
        return None
    return Swap(default, chosen, f"taking {describe_swap(choice)}", probation)


def _is_of(race: Sequence[BackendCurve], deployment: Deployment) -> bool:
    first, checkpoint = race[0], deployment.checkpoint
    if (first.environment.engine, first.environment.device) != (
        deployment.engine,
        deployment.device,
    ):
        return False
    return bool(checkpoint and {*checkpoint} & {first.checkpoint, first.served_checkpoint})


def _versions(engine: str, version: str, libraries: str) -> set[str]:
    return {f"{engine} {version}", *filter(None, libraries.split(", "))}


def _command(settings: Settings, deployment: Deployment) -> str:
    options = {
        "--engine": deployment.engine,
        "--moe-backend": "best",
        "--tp": deployment.tp > 1 and deployment.tp,
        "--ep": deployment.ep > 1 and deployment.ep,
        "--quantization": deployment.quantization,
        "--workload": settings.workload != Settings.workload and settings.workload,
        "--cache": settings.cache,
    }
    words = [str(word) for flag, value in options.items() if value for word in (flag, value)]
    trust = ["--trust-remote-code"] if deployment.trust_remote_code else []
    return shlex.join(["moe-autotune", "tune", deployment.model, *words, *trust])

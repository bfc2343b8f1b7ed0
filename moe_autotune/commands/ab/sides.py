"""What each of `ab`'s sides is to serve, and checks that it does."""

import contextlib
import importlib.metadata
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from moe_autotune.backends.advice import advice_for
from moe_autotune.backends.forecast import backend_races, installed_libraries
from moe_autotune.commands.ab.load import concurrencies_in
from moe_autotune.commands.plan import alike_in
from moe_autotune.commands.plan.for_server import model_of
from moe_autotune.commands.serving import Client
from moe_autotune.deadline import Deadline
from moe_autotune.errors import AutotuneError, InputError
from moe_autotune.monitor import metrics
from moe_autotune.monitor.summary import Reason, Verdict
from moe_autotune.offline.installed import choose_engine
from moe_autotune.offline.plugin import plugin_of
from moe_autotune.offline.server_command import ServerCommand, tune_line
from moe_autotune.records import (
    DEFAULT_BACKEND,
    INTERPRETER_DEVICE,
    Decision,
    LayerShape,
    TunedTactic,
)
from moe_autotune.settings import SWITCH, Mode, Settings
from moe_autotune.store.cache import Scope
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.next_start import NextStart

_SAME = "B would serve exactly what A does"
_NO_GPU = rf"{re.escape(INTERPRETER_DEVICE)}|Dry "
_METRICS_WAIT_S = 30
_FAULTS = Reason.FAILED, Reason.PIN_REFUSED, Reason.NOT_INSTALLED


@dataclass(frozen=True)
class Serves:
    """What a server's metrics say of it."""

    is_real: bool
    """It is False under emulation and on the dry device."""
    tables: Sequence[str] = ()
    has_plugin: bool = True
    faults: Sequence[Reason] = ()
    """The reasons for which it does not serve all that was tuned."""


def verify_command(server: ServerCommand) -> None:
    """Raises if `ab` could not start and load this server, or not tell it which side it is."""
    server.verify_runs_here()
    for flag, why in plugin_of(server.engine).flags_against_ab(server.given).items():
        raise InputError(f"ab cannot compare a server with {flag}, as {why}")


def concurrencies_of(server: ServerCommand, settings: Settings) -> list[int]:
    """Returns those of the workload's traffic, or none if too little is on record."""
    flags, start = server.flags, NextStart(cache := read_cache(settings.cache), settings)
    is_alike = alike_in(cache, flags.model, model_of(flags).sharded(flags.tp, flags.ep))
    shapes = filter(is_alike, cache.shared(LayerShape))
    found = (concurrencies_in(start.traffic(shape, settings.workload)) for shape in shapes)
    return next(filter(None, found), [])


def what_b_serves(
    server: ServerCommand, settings: Settings, copy: Path
) -> tuple[list[str], list[str]]:
    """Returns the flags that `tune` adds for a backend, and B's winners. Raises without either.

    `copy` is B's copy of the cache. The GPU is not known here, so `verify_b` has the last word.
    """
    flags, engine = server.flags, choose_engine(server.engine.name)
    if flags.left_alone:
        raise AutotuneError(f"{_SAME}, as the plugin leaves this server alone: {flags.left_alone}")
    start = NextStart(cache := read_cache(copy), replace(settings, cache=copy), server.digest)
    is_alike = alike_in(cache, flags.model, model_of(flags).sharded(flags.tp, flags.ep))
    version = importlib.metadata.version(engine.name).partition("+")[0]

    def fits(scope: Scope) -> bool:
        ours = scope[0].engine, scope[0].engine_version.partition("+")[0]
        return ours == (engine.name, version) and is_alike(scope[1])

    scopes = list(filter(fits, cache.scopes(Decision)))
    races = [race for race in backend_races(cache) if fits((race[0].environment, race[0].shape))]
    race = next((each for each in races if each[0].libraries == installed_libraries()), None)
    added, served = list[str](), list[str]()
    if race and flags.backend == DEFAULT_BACKEND:
        if advice := advice_for(start, race, flags.deployment):
            added = advice.flags
        else:
            # The other winners are those of rivals that have lost.
            scopes = [scope for scope in scopes if scope[0].beneath == race[0].environment]
    for each in (start.served(*scope) for scope in scopes):
        winners = [d.winner for d in each.decisions.values() if not d.stock_won]
        served += map(short_id, [*winners, *(pinned.winner for pinned in each.pinned)])
    served += ["tactics" for scope in cache.scopes(TunedTactic) if fits(scope)]
    if not (added or served):
        raise AutotuneError(
            f"{_SAME}, as {settings.cache} has no winner for this server",
            fix=f"unless stock has won everywhere, run: {tune_line(server, settings)}",
        )
    return added, sorted(served)


def verify_a(client: Client, published: Path, log_file: Path) -> None:
    """Raises if the started A has the plugin on. Call this after its load, as metrics come late."""
    has_verdict = any(line.startswith(tuple(Verdict)) for line in client.plugin_log)
    if has_verdict or metrics.published(published):
        raise AutotuneError(
            f"A has the plugin on in spite of {SWITCH}=0, as {log_file} shows",
            fix="let nothing in the server's command set that variable",
        )


def verify_b(published: Path, log_file: Path, *, has_other_backend: bool) -> Serves:
    """Raises unless the started B serves what was tuned."""
    deadline = Deadline.after(_METRICS_WAIT_S)
    while not (samples := metrics.published(published)) and not deadline.passed:
        time.sleep(0.2)
    layers = [labels for name, labels, _ in samples if name == "layer_info"]
    above_zero = {name for name, _, value in samples if value}
    reasons, modes = ({labels[name] for labels in layers} for name in ("reason", "mode"))
    causes = [f"its verdict has the reason {reason!r}" for reason in _FAULTS if reason in reasons]
    causes += [f"its mode is {mode}" for mode in modes - {Mode.USE}]
    causes += ["its ranks serve different configs"] if "ranks_differing" in above_zero else []
    if causes:
        raise AutotuneError(f"B does not serve what was tuned, as {causes[0]}; see {log_file}")
    # One layer group may be on stock, as the backend's is if only our own kernels have won.
    has_ours = above_zero & {"buckets_tuned", "restored_tactics"}
    if not (has_ours or has_other_backend):
        raise AutotuneError(f"B serves exactly what A does; {log_file} says why")
    tables = sorted(labels["digest"] for name, labels, _ in samples if name == "table_info")
    return Serves(not any(re.match(_NO_GPU, each["device"]) for each in layers), tables)


def look_at(client: Client) -> Serves:
    """Returns what a running server's metrics say. Without ours, it is taken to have a GPU."""
    with contextlib.suppress(AutotuneError):
        text = "\n".join(client.metrics())
        tables = sorted(set(re.findall(r'digest="(\w+)"', text)))
        faults = [reason for reason in _FAULTS if f'reason="{reason}"' in text]
        return Serves(not re.search(f'device="({_NO_GPU})', text), tables, bool(text), faults)
    return Serves(is_real=True, has_plugin=False)

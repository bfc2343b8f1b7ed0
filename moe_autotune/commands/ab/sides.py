"""Checks that `ab`'s two sides differ, and that their timings are a GPU's."""

import contextlib
import importlib.metadata
import re
import time
from pathlib import Path

from moe_autotune.backends.forecast import backend_races, choice_for
from moe_autotune.commands.plan import alike_in
from moe_autotune.commands.plan.for_server import model_of
from moe_autotune.commands.serving import Client
from moe_autotune.deadline import Deadline
from moe_autotune.errors import AutotuneError
from moe_autotune.monitor import metrics
from moe_autotune.offline.installed import choose_engine
from moe_autotune.offline.next_start import NextStart
from moe_autotune.offline.server_command import ServerCommand, tune_line
from moe_autotune.records import DEFAULT_BACKEND, INTERPRETER_DEVICE, Decision, TunedTactic
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Scope
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import read_cache

_SAME = "B would serve exactly what A does"
_NO_GPU = rf"{re.escape(INTERPRETER_DEVICE)}|Dry "
_METRICS_WAIT_S = 30


def what_b_serves(server: ServerCommand, settings: Settings) -> list[str]:
    """Returns the backends, winners and tactics in which B may differ, or raises if there are none.

    The GPU is not known here, so `verify_b` has the last word.
    """
    flags, engine = server.flags, choose_engine(server.engine.name)
    if flags.left_alone:
        raise AutotuneError(f"{_SAME}, as the plugin leaves this server alone: {flags.left_alone}")
    start = NextStart(cache := read_cache(settings.cache), settings, server.digest)
    is_alike = alike_in(cache, flags.model, model_of(flags).sharded(flags.tp, flags.ep))
    version = importlib.metadata.version(engine.name).partition("+")[0]

    def fits(scope: Scope) -> bool:
        ours = scope[0].engine, scope[0].engine_version.partition("+")[0]
        return ours == (engine.name, version) and is_alike(scope[1])

    scopes = list(filter(fits, cache.scopes(Decision)))
    races = [race for race in backend_races(cache) if fits((race[0].environment, race[0].shape))]
    chosen = [choice_for(start, race).chosen.curve.backend for race in races]
    served = [name for name in chosen if name != DEFAULT_BACKEND == flags.backend]
    if races and not served and flags.backend == DEFAULT_BACKEND:
        # The other winners are those of rivals that have lost.
        scopes = [(race[0].environment, race[0].shape) for race in races]
    for each in (start.served(*scope) for scope in scopes):
        winners = [d.winner for d in each.decisions.values() if not d.stock_won]
        served += map(short_id, [*winners, *(pinned.winner for pinned in each.pinned)])
    served += ["tactics" for scope in cache.scopes(TunedTactic) if fits(scope)]
    if not served:
        raise AutotuneError(
            f"{_SAME}, as {settings.cache} has no winner for this server",
            fix=f"unless stock has won everywhere, run: {tune_line(server, settings)}",
        )
    return served


def verify_b(published: Path, log_file: Path) -> bool:
    """Raises unless the started B serves something of ours. Returns whether its GPU is real."""
    deadline = Deadline.after(_METRICS_WAIT_S)
    while not (samples := metrics.published(published)) and not deadline.passed:
        time.sleep(0.2)
    layers = [labels for name, labels, _ in samples if name == "layer_info"]
    has_winners = any(value for name, _, value in samples if name == "buckets_tuned")
    has_tactics = any(value for name, _, value in samples if name == "restored_tactics")
    if not (has_winners or has_tactics or any(each["chosen_by"] == "plugin" for each in layers)):
        raise AutotuneError(f"B serves exactly what A does; {log_file} says why")
    return not any(re.match(_NO_GPU, each["device"]) for each in layers)


def seems_real(client: Client) -> bool:
    """A server without the plugin does not say what it runs on, and is taken to have a GPU."""
    with contextlib.suppress(AutotuneError):
        return not any(re.search(f'device="({_NO_GPU})', line) for line in client.metrics())
    return True

"""Moves FlashInfer's tactics between its tuner and the cache, at a start and in `tune`."""

import contextlib
import importlib.util
import json
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.engine.boundary import NOT_RESTORING
from moe_autotune.errors import CacheError, describe
from moe_autotune.formats.tuned_tactics import as_file, as_records, is_moe, libraries_in
from moe_autotune.measure import flashinfer
from moe_autotune.measure.adapter import Adapter
from moe_autotune.measure.inputs import Inputs
from moe_autotune.measure.routing import RACE_ROUTING
from moe_autotune.measure.timers import make_timer
from moe_autotune.records import Environment, LayerShape, TunedTactic
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_in_time
from moe_autotune.warmup import probation
from moe_autotune.warmup.backend_ranks import WAIT_S
from moe_autotune.warmup.ranks import Ranks

_TOPIC, _NONE = "tactics", "none"


class _Restored(NamedTuple):
    """The tactics that this process's tuner was given."""

    file: bytes
    trial: probation.Probation | None
    """Only the first rank has it."""


_restored: list[_Restored] = []
"""It has at most one item, as a process has one tuner."""


def restore(
    settings: Settings,
    engine: str,
    device: str,
    ranks: Ranks,
    find: Callable[[], Sequence[Adapter]] = tuple,
) -> str:
    """Under `best`, give every rank's tuner the first rank's tactics, before the engine tunes.

    `find` returns this rank's layer groups. The result is the crash journal's entry, which
    `probation.end` takes, or "" if there is none.
    """
    _restored.clear()
    if not settings.takes_best or not importlib.util.find_spec("flashinfer"):
        return ""
    file, trial, entry = _NONE, None, ""
    if ranks.rank:
        file = ranks.await_agreement(_TOPIC, _NONE, Deadline.after(WAIT_S))
    else:
        try:
            if found := _to_restore(settings, engine, device, find):
                entry = found[1].begin()
                file, trial = found
        except (CacheError, TimeoutError) as error:
            log.warn_once(f"{NOT_RESTORING}: {describe(error)}")
        finally:
            file = ranks.agree(_TOPIC, file)
    if file != _NONE and flashinfer.load(file.encode()):
        _restored.append(_Restored(file.encode(), trial))
        if not ranks.rank:
            log.info(f"restored {len(json.loads(file)) - 1} of FlashInfer's tactics from the cache")
    return entry


def run_restored(groups: Sequence[Adapter]) -> None:
    """Run each restored tactic once, or else the first request to need it would compile it.

    The engine's own tuning would have compiled them, but it skips what the tuner already has.
    """
    ours = [g for g in groups if g.runs_alone and flashinfer.is_backend(g.kernel_source)]
    if not (_restored and (failure := _run_each_bucket(ours))):
        return
    file, trial = _restored.pop()
    flashinfer.unload(file)
    if _run_each_bucket(ours):
        # The layer fails on our made-up inputs, whatever its tactics.
        flashinfer.load(file)
        log.warn_once(f"a request may have to compile a restored tactic, as {failure}")
    else:
        log.warn_once(f"serving without FlashInfer's restored tactics, as {failure}")
    if trial:
        with contextlib.suppress(CacheError):
            probation.end(trial.begin(), passed=False)


def run_layer(group: Adapter, tokens: int) -> None:
    """Run the group's first layer as the engine would, on made-up inputs."""
    inputs = Inputs(group, tokens)
    hidden = inputs.hidden(tokens)
    routing = inputs.routing(hidden, RACE_ROUTING, tokens)
    group.run(group.stock(tokens), 0, hidden, routing.weights, routing.ids)


def usable(cache: Cache, engine: str, device: str) -> list[TunedTactic]:
    """Returns the tactics of MoE ops that were tuned with this host's libraries."""
    stored = [
        tactic
        for tactic in cache.read(TunedTactic)
        if (tactic.environment.engine, tactic.environment.device) == (engine, device)
        # Other ops stay as the engine tunes them, since it skips some of them on purpose.
        if is_moe(tactic)
    ]
    if not stored:
        return []
    libraries = libraries_in(flashinfer.snapshot())
    if not (fitting := [tactic for tactic in stored if tactic.libraries == libraries]):
        log.warn_once(f"{NOT_RESTORING}, because they were tuned with other library versions")
    return fitting


def new_tactics(
    known: Sequence[TunedTactic], environment: Environment, shape: LayerShape
) -> list[TunedTactic]:
    """Returns the tuner's tactics that differ from the `known` ones."""
    latest = {(t.libraries, t.op): t.tactic for t in sorted(known, key=lambda t: t.at)}
    held = as_records(flashinfer.snapshot(), environment, shape, time.time())
    return [tactic for tactic in held if latest.get((tactic.libraries, tactic.op)) != tactic.tactic]


def tuned_by_engine(
    settings: Settings, environment: Environment, shape: LayerShape
) -> list[TunedTactic]:
    """Returns what the engine has tuned in this process and the cache does not hold yet."""
    if not (flashinfer.is_in_use() and flashinfer.has_tactics()):
        return []
    stored = read_in_time(settings.cache).read(TunedTactic)
    known = [t for t in stored if t.environment.engine_version == environment.engine_version]
    return new_tactics(known, environment, shape)


def _to_restore(
    settings: Settings, engine: str, device: str, find: Callable[[], Sequence[Adapter]]
) -> tuple[str, probation.Probation] | None:
    """Returns the tactics as a file of the tuner's, and their crash journal."""
    if not (tactics := usable(read_in_time(settings.cache), engine, device)):
        return None
    if any(flashinfer.is_backend(g.kernel_source) and not g.runs_alone for g in find()):
        log.warn_once(
            f"{NOT_RESTORING}, because these layers cannot be run before the first request, "
            "which would have to compile them"
        )
        return None
    first, file = min(tactics, key=lambda tactic: tactic.at), as_file(tactics).decode()
    name = f"tactics {first.libraries}"
    trial = probation.Probation(settings.cache, first.environment, first.shape, name)
    if trial.has_failed(time.time()):
        log.warn_once(f"{NOT_RESTORING}, because an earlier start with them did not finish")
        return None
    return file, trial


def _run_each_bucket(groups: Sequence[Adapter]) -> str:
    """Returns what went wrong, or "". A fault of the device is raised, and ends the start."""
    for group in groups:
        timer = make_timer(group.device, interpreted=group.environment.interpreted)
        with contextlib.closing(timer):
            for tokens in flashinfer.buckets_up_to(group.max_tokens):
                try:
                    run_layer(group, tokens)
                except Exception as error:  # noqa: BLE001 - a kernel can fail in any way
                    return f"the layer raised {describe(error)} at {tokens} tokens"
    return ""

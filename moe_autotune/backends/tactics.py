"""Moves FlashInfer's tactics between its tuner and the cache, at a start and in `tune`."""

import contextlib
import functools
import importlib.util
import json
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moe_autotune import log
from moe_autotune.backends import flashinfer
from moe_autotune.backends.probation import Probation
from moe_autotune.deadline import Deadline
from moe_autotune.engine.boundary import NOT_RESTORING
from moe_autotune.engine.group import LayerGroup
from moe_autotune.errors import CacheError, describe
from moe_autotune.formats.tuned_tactics import as_file, as_records, is_moe, libraries_in
from moe_autotune.measure.inputs import Inputs
from moe_autotune.measure.routing import RACE_ROUTING
from moe_autotune.measure.timers import make_timer
from moe_autotune.records import Environment, LayerShape, TunedTactic
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.deaths import Tactics
from moe_autotune.store.file import read_in_time
from moe_autotune.store.launcher import this_launch
from moe_autotune.warmup.next_start import NextStart
from moe_autotune.warmup.ranks import Ranks

_TOPIC = "tactics"
_WAIT_S = 30.0
"""How long the other ranks wait for the first. If it is late, none restores anything."""


class Restored(NamedTuple):
    """The tactics that FlashInfer's tuner was given, as a file of its own."""

    file: bytes
    probation: Probation


def restore(
    settings: Settings, ranks: Ranks, find: Callable[[], Sequence[LayerGroup]]
) -> Restored | None:
    """Give every rank's tuner the first rank's tactics, before the engine tunes."""
    if settings.mode is Mode.OBSERVE or not importlib.util.find_spec("flashinfer"):
        return None
    found: Restored | None = None
    if ranks.rank:
        if found := ranks.await_agreement(_TOPIC, found, Deadline.after(_WAIT_S)):
            found = found._replace(probation=found.probation.on_another_rank(settings.cache))
    else:
        try:
            found = _to_restore(settings, find)
        except CacheError as error:
            log.warn_once(f"{NOT_RESTORING}: {describe(error)}")
        finally:
            is_agreed = ranks.agree(_TOPIC, found)
    if found and not ((ranks.rank or is_agreed) and flashinfer.load(found.file)):
        found.probation.withdraw()
        return None
    if found and not ranks.rank:
        count = len(json.loads(found.file)) - 1
        log.info(f"restored {count} of FlashInfer's tactics from the cache")
    return found


def run_restored(restored: Restored, groups: Sequence[LayerGroup]) -> None:
    """Run each restored tactic once, or else the first request to need it would compile it.

    The engine's own tuning would have compiled them, but it skips what the tuner already has.
    """
    ours = [g for g in groups if g.runs_alone and flashinfer.is_backend(g.kernel_source)]
    if not (failure := _run_each_bucket(ours)):
        return
    file = restored.file
    flashinfer.unload(file)
    if _run_each_bucket(ours):
        # The layer fails on our made-up inputs, whatever its tactics.
        flashinfer.load(file)
        log.warn_once(f"a request may have to compile a restored tactic, as {failure}")
    else:
        log.warn_once(f"serving without FlashInfer's restored tactics, as {failure}")
    with contextlib.suppress(CacheError):
        restored.probation.fail()


def run_layer(group: LayerGroup, tokens: int) -> None:
    """Run the group's first layer as the engine would, on made-up inputs."""
    inputs = Inputs(group, tokens)
    hidden = inputs.hidden(tokens)
    group.run(group.stock(tokens), 0, hidden, *inputs.routing(hidden, RACE_ROUTING, tokens))


def tune_rival(group: LayerGroup, most_tokens: int) -> None:
    """Have FlashInfer tune a backend up to this token count now, which the engine would do later.

    Otherwise our own kernels would beat a rival that no server runs.
    """
    if flashinfer.is_backend(group.kernel_source):
        for tokens in flashinfer.buckets_up_to(min(most_tokens, group.max_tokens)):
            flashinfer.tune_bucket(tokens, functools.partial(run_layer, group, tokens))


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


def _to_restore(settings: Settings, find: Callable[[], Sequence[LayerGroup]]) -> Restored | None:
    """The probation is that of this model's first layer group, and so bars no other model's."""
    try:
        cache = read_in_time(settings.cache)
    except (CacheError, TimeoutError):
        return None  # The start itself reports a cache that it cannot read.
    groups = find() if cache.scopes(TunedTactic) else ()
    if not (ours := [group for group in groups if flashinfer.is_backend(group.kernel_source)]):
        return None
    environment, shape = groups[0].environment, groups[0].shape
    if not (tactics := usable(cache, environment.engine, environment.device)):
        return None
    if not all(group.runs_alone for group in ours):
        log.warn_once(
            f"{NOT_RESTORING}, because these layers cannot be run before the first request, "
            "which would have to compile them"
        )
        return None
    start, subject = NextStart(cache, settings, this_launch().flags), Tactics(tactics[0].libraries)
    if aside := start.suspects(environment, shape).barred.get(subject):
        log.warn_once(f"{NOT_RESTORING}, because an earlier start with them {aside.outcome}")
        return None
    probation = Probation(
        settings.cache, environment, shape, subject, start.deaths.of(environment, shape)
    )
    probation.begin()
    return Restored(as_file(tactics), probation)


def _run_each_bucket(groups: Sequence[LayerGroup]) -> str:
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

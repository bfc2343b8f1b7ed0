"""Moves FlashInfer's tactics between its tuner and the cache, at a start and in `tune`."""

import importlib.util
import json
import time
from collections.abc import Sequence

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.engine.boundary import NOT_RESTORING
from moe_autotune.errors import CacheError, describe
from moe_autotune.formats.tuned_tactics import as_file, as_records, is_moe, libraries_in
from moe_autotune.measure import flashinfer
from moe_autotune.records import Environment, LayerShape, TunedTactic
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_in_time
from moe_autotune.warmup import probation
from moe_autotune.warmup.backend_ranks import WAIT_S
from moe_autotune.warmup.ranks import Ranks

_TOPIC, _NONE = "tactics", "none"


def restore(settings: Settings, engine: str, device: str, ranks: Ranks) -> str:
    """Under `best`, give every rank's tuner the first rank's tactics, before the engine tunes.

    Returns the crash journal's entry, which `probation.end` takes, or "" if there is none.
    """
    if not settings.takes_best or not importlib.util.find_spec("flashinfer"):
        return ""
    file, entry = _NONE, ""
    if ranks.rank:
        file = ranks.await_agreement(_TOPIC, _NONE, Deadline.after(WAIT_S))
    else:
        try:
            file, entry = _on_probation(settings, engine, device)
        except (CacheError, TimeoutError) as error:
            log.warn_once(f"{NOT_RESTORING}: {describe(error)}")
        finally:
            file = ranks.agree(_TOPIC, file)
    if file != _NONE and flashinfer.load(file.encode()) and not ranks.rank:
        log.info(f"restored {len(json.loads(file)) - 1} of FlashInfer's tactics from the cache")
    return entry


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


def _on_probation(settings: Settings, engine: str, device: str) -> tuple[str, str]:
    if not (tactics := usable(read_in_time(settings.cache), engine, device)):
        return _NONE, ""
    first, file = min(tactics, key=lambda tactic: tactic.at), as_file(tactics).decode()
    name = f"tactics {first.libraries}"
    trial = probation.Probation(settings.cache, first.environment, first.shape, name)
    if trial.has_failed(time.time()):
        log.warn_once(f"{NOT_RESTORING}, because an earlier start with them did not finish")
        return _NONE, ""
    return file, trial.begin()

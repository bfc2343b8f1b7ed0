"""The first step of a start: make the forecast, and hand it to the other ranks."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from moe_autotune import log
from moe_autotune.policy.forecast import forecast
from moe_autotune.records import ModelName, Start
from moe_autotune.settings import Mode
from moe_autotune.store.codec import storable
from moe_autotune.store.file import LOCK_TIMEOUT_S, open_in_time
from moe_autotune.warmup.install import compile_ahead
from moe_autotune.warmup.team import Team
from moe_autotune.warmup.tuning import Context, Tuning


@contextlib.contextmanager
def plan(team: Team, context: Context) -> Iterator[None]:
    """Leave this rank's share of the buckets in each group's `to_race`.

    Replicas that share a cache take turns to race a group. Our turn lasts until the block ends.
    """
    with contextlib.ExitStack() as turns:
        for tuning in team.led:
            _remember_model(tuning, context)
            _look_up(tuning, context)
            if tuning.to_race:
                turns.enter_context(_turn(tuning, context))
            else:
                _count_start(tuning, context)
        team.hand_out()
        yield
        if team.led and any(tuning.to_race for tuning in team.tunings):
            # The replica whose turn is next must find our decisions in the file.
            budget = context.budget
            wait_s = min(LOCK_TIMEOUT_S + 1, budget.patience_s, budget.start_of_install.left_s)
            context.writer.flush(wait_s)


@contextlib.contextmanager
def _turn(tuning: Tuning, context: Context) -> Iterator[None]:
    """Wait for this replica's turn to race the group, and hold the turn until the block ends."""
    deadline = context.budget.end_of_race
    allowed_s = deadline.left_s
    compile_ahead(tuning, tuning.decisions.values(), deadline)
    with tuning.journal.turn(deadline) as has_turn:
        # The replica that raced before us may have decided some of the buckets meanwhile.
        path, seconds = context.settings.cache, context.settings.budget_s
        tuning.cache = open_in_time(path, seconds, may_begin_anew=True)
        _look_up(tuning, context)
        if not has_turn:
            log.warn_once(f"another replica is still tuning [{tuning.name}]")
            tuning.to_race, tuning.summary.wanted = [], set()
        had_time = deadline.left_s > allowed_s / 2
        yield
        if tuning.summary.raced and had_time and not tuning.device_is_busy:
            _count_start(tuning, context)


def _look_up(tuning: Tuning, context: Context) -> None:
    group = tuning.group
    mode = Mode.OBSERVE if group.why_untuned or tuning.runner.failure else tuning.mode
    settings = dataclasses.replace(context.settings, mode=mode)
    server, suspects = context.server, tuning.suspects()
    made = forecast(tuning.cache, suspects, settings, group, server, time.time(), tuning.is_covered)
    tuning.adopt(made)
    if made.halted_by:
        crashed = f"a start with one of them {made.halted_by.outcome}"
        log.warn_once(f"racing no candidates for [{tuning.name}], because {crashed}")
    if made.has_invalid_winner:
        log.warn_once("ignoring a winner in the cache that is not a valid config")
    if problem := made.pin_problem:
        log.warn_once(f"refusing the pin, and serving stock for [{tuning.name}]: {problem}")


def _count_start(tuning: Tuning, context: Context) -> None:
    """Record this start as one of the three that settle the group."""
    if tuning.can_race and not (tuning.forecast.settled or context.server.ahead):
        context.writer.add([Start(*tuning.scope, context.writer.id, time.time())])


def _remember_model(tuning: Tuning, context: Context) -> None:
    shape, name = tuning.group.shape, storable(context.server.model)
    is_known = any(model.name == name for model in tuning.cache.read(ModelName, shape=shape))
    if name and not is_known and tuning.mode is not Mode.USE:
        context.writer.add([ModelName(shape, name, time.time())])

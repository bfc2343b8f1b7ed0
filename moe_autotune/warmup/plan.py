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
from moe_autotune.warmup.group import Context, GroupState
from moe_autotune.warmup.install import compile_ahead
from moe_autotune.warmup.team import Team


@contextlib.contextmanager
def plan(team: Team, context: Context) -> Iterator[None]:
    """Leave this rank's share of the buckets in each group's `to_race`.

    Replicas that share a cache take turns to race a group. Our turn lasts until the block ends.
    """
    with contextlib.ExitStack() as turns:
        for group in team.led:
            _remember_model(group, context)
            _look_up(group, context)
            if group.to_race:
                turns.enter_context(_turn(group, context))
            else:
                _count_start(group, context)
        team.hand_out()
        yield
        if team.led and any(group.to_race for group in team.groups):
            # The replica whose turn is next must find our decisions in the file.
            budget = context.budget
            wait_s = min(LOCK_TIMEOUT_S + 1, budget.patience_s, budget.start_of_install.left_s)
            context.writer.flush(wait_s)


@contextlib.contextmanager
def _turn(group: GroupState, context: Context) -> Iterator[None]:
    """Wait for this replica's turn to race the group, and hold the turn until the block ends."""
    deadline = context.budget.end_of_race
    allowed_s = deadline.left_s
    compile_ahead(group, group.decisions.values(), deadline)
    with group.journal.turn(deadline) as has_turn:
        # The replica that raced before us may have decided some of the buckets meanwhile.
        path, seconds = context.settings.cache, context.settings.budget_s
        group.cache = open_in_time(path, seconds, may_begin_anew=True)
        _look_up(group, context)
        if not has_turn:
            log.warn_once(f"another replica is still tuning [{group.name}]")
            group.to_race, group.summary.wanted = [], set()
        had_time = deadline.left_s > allowed_s / 2
        yield
        if group.summary.raced and had_time and not group.device_is_busy:
            _count_start(group, context)


def _look_up(group: GroupState, context: Context) -> None:
    adapter = group.adapter
    mode = Mode.OBSERVE if adapter.why_untuned or group.runner.failure else group.mode
    settings = dataclasses.replace(context.settings, mode=mode)
    server, suspects = context.server, group.suspects()
    made = forecast(group.cache, suspects, settings, adapter, server, time.time(), group.is_covered)
    group.adopt(made)
    if made.halted_by:
        crashed = f"a start with one of them {made.halted_by.outcome}"
        log.warn_once(f"racing no candidates for [{group.name}], because {crashed}")
    if made.has_invalid_winner:
        log.warn_once("ignoring a winner in the cache that is not a valid config")
    if problem := made.pin_problem:
        log.warn_once(f"refusing the pin, and serving stock for [{group.name}]: {problem}")


def _count_start(group: GroupState, context: Context) -> None:
    """Record this start as one of the three that settle the group."""
    if group.can_race and not (group.forecast.settled or context.server.ahead):
        context.writer.add([Start(*group.scope, context.writer.id, time.time())])


def _remember_model(group: GroupState, context: Context) -> None:
    shape, name = group.adapter.shape, storable(context.server.model)
    is_known = any(model.name == name for model in group.cache.read(ModelName, shape=shape))
    if name and not is_known and group.mode is not Mode.USE:
        context.writer.add([ModelName(shape, name, time.time())])

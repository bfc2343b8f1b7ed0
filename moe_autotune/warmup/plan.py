"""The first step of a start: choose the buckets, and see which of them the cache has decided."""

import contextlib
import time
from collections.abc import Collection, Iterator
from functools import partial

from moe_autotune import log
from moe_autotune.policy.buckets import plan_ahead, plan_buckets
from moe_autotune.policy.served import inherited, what_is_served
from moe_autotune.policy.settling import SETTLED_AFTER_STARTS, buckets_to_race, outdated_counts
from moe_autotune.policy.traffic import traffic_of
from moe_autotune.records import Bucket, Decision, ModelName, Start
from moe_autotune.settings import Mode
from moe_autotune.store.codec import storable
from moe_autotune.store.file import LOCK_TIMEOUT_S, open_in_time
from moe_autotune.warmup.group import Context, GroupState
from moe_autotune.warmup.install import compile_ahead
from moe_autotune.warmup.pinned import take_pinned
from moe_autotune.warmup.ranks import Team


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
        group.learn(group.cache)
        _look_up(group, context)
        if not has_turn:
            log.warn_once(f"another replica is still tuning [{group.adapter.shape}]")
            group.to_race, group.summary.wanted = [], set()
        had_time = deadline.left_s > allowed_s / 2
        yield
        if group.summary.raced and had_time and not group.device_is_busy:
            _count_start(group, context)


def _look_up(group: GroupState, context: Context) -> None:
    """Fill in the group's usable decisions, its planned buckets, and which of them to race."""
    adapter, runner = group.adapter, group.runner
    if group.mode is Mode.OBSERVE or adapter.why_untuned or runner.failure:
        return
    if context.settings.pin:
        take_pinned(group)
        return
    if taken_over := inherited(group.cache, *group.scope):
        group.cache.add(taken_over)
        context.writer.add(taken_over)
    starts = 0 if context.server.ahead else len(group.cache.read(Start, *group.scope))
    group.settled = starts >= SETTLED_AFTER_STARTS
    known = [d for d in group.cache.read(Decision, *group.scope) if d.low <= adapter.max_tokens]
    if any(not d.stock_won and not adapter.family.is_valid(d.winner) for d in known):
        log.warn_once("ignoring a winner in the cache that is not a valid config")
    usable = what_is_served(known, runner.rules, context.settings.workload).decisions
    group.decisions.clear()
    group.decisions.update(usable)

    buckets = _choose_buckets(group, context, {decision.tokens for decision in known})
    if group.mode is Mode.TUNE:
        outdated = outdated_counts(known, usable, group.untried)
        group.to_race = buckets_to_race(buckets, usable, outdated, starts, runner.observed)
    group.summary.planned = [bucket.tokens for bucket in buckets]
    group.summary.wanted = {bucket.tokens for bucket in group.to_race}


def _choose_buckets(group: GroupState, context: Context, decided: Collection[int]) -> list[Bucket]:
    adapter, server = group.adapter, context.server
    choose = plan_ahead if server.ahead else partial(plan_buckets, settled=group.settled)
    given = [Bucket(tokens, tokens, 1 / len(server.token_counts)) for tokens in server.token_counts]
    buckets = given or choose(
        adapter.shape,
        traffic_of(group.cache, adapter.shape, context.settings.workload, time.time()),
        server.capture_sizes,
        adapter.max_tokens,
        adapter.stock,
        decided,
    )
    if adapter.skips_padding:
        return buckets
    return [Bucket(bucket.tokens, bucket.tokens, bucket.share) for bucket in buckets]


def _count_start(group: GroupState, context: Context) -> None:
    """Record this start as one of the three that settle the group."""
    if group.can_race and not (group.settled or context.server.ahead):
        context.writer.add([Start(*group.scope, context.writer.id, time.time())])


def _remember_model(group: GroupState, context: Context) -> None:
    shape, name = group.adapter.shape, storable(context.server.model)
    is_known = any(model.name == name for model in group.cache.read(ModelName, shape=shape))
    if name and not is_known and group.mode is not Mode.USE:
        context.writer.add([ModelName(shape, name, time.time())])

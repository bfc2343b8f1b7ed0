"""The warmup, in order. It runs after the weights load and before graphs are captured."""

import contextlib
import gc
from collections.abc import Callable, Mapping, Sequence

import torch

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.errors import CaptureError, describe
from moe_autotune.measure.adapter import Adapter
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.resources import compiler_count
from moe_autotune.settings import Settings
from moe_autotune.store.file import LOCK_TIMEOUT_S, open_in_time
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.division import Division, say_served, topic_of
from moe_autotune.warmup.layer import LayerWarmup
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.serving import Serving

RACE_SHARE = 0.65
"""Of the budget. The rest is for installing, and a fifth of the whole for profiling."""
_OPENING_SHARE = 0.8
"""Of the budget: how long the race may go on while a planned bucket has no decision at all."""
_LATE_SHARE = 0.1
"""Of the budget: how long a rank waits for one that is late to begin, or to end its race."""
GRACE_S = 15.0
"""How long past the budget a rank waits for the others."""
BUILDS_WAIT_S = 300.0
"""How long a rank waits for the others to end the engine's first-use builds."""


def warm_up(
    find: Callable[[], Sequence[Adapter]],
    server: Server,
    settings: Settings,
    ranks: Ranks,
    writer: CacheWriter | None = None,
    budget: Budget | None = None,
) -> list[Serving]:
    """Every rank must call this. Returns the groups that this one leads, and is to count for.

    If it raises, this rank's layers are on stock or on winners that passed every check.
    """
    budget = budget or Budget(settings.budget_s)
    writer = writer or CacheWriter(settings.cache)
    meeting = _Meeting(ranks, budget)
    with (
        ranks.together(lambda: budget.at(1).shifted(GRACE_S)) as exchange,
        contextlib.ExitStack() as cleanup,
    ):
        # 1. Find the layers, let the engine build what they need, and meet the other ranks.
        cleanup.callback(meeting.attend, {})  # if this rank fails, the others need not wait for it
        cleanup.callback(say_served, ranks, None)
        with budget.engine_may_build():
            adapters = find()
        if not adapters:
            say_served(ranks, [])
            return []
        cleanup.enter_context(torch.inference_mode() if server.inference_mode else torch.no_grad())
        cache = open_in_time(settings.cache, settings.budget_s)
        cleanup.callback(writer.flush)
        pool = CompilerPool(compiler_count(ranks.on_host), exchange)
        layers = [LayerWarmup(a, server, settings, cache, writer, pool) for a in adapters]
        for layer in layers:
            cleanup.callback(layer.close)
        cleanup.callback(gc.collect)
        cleanup.callback(pool.close)

        for layer in layers:
            layer.make_first_use_builds(budget)
        present = meeting.attend({topic_of(layer): layer.can_race for layer in layers})
        if budget.engine_builds_s:
            log.info(
                f"the engine took {budget.engine_builds_s:.1f} s to build and load the kernels "
                "that it needs on first use, as it would without tuning; the budget starts now"
            )
        end = budget.at(1)
        groups = [Division(layer, ranks, present[topic_of(layer)]) for layer in layers]
        for group in groups:
            cleanup.callback(group.give_up)
        led = [group.layer for group in groups if group.leads]

        try:
            _decide(groups, budget, writer)
            # 9. Install.
            for group in groups:
                group.follow(end)
                group.layer.install(end)
        except BaseException:
            for layer in layers:
                layer.uninstall()
            raise
        say_served(ranks, layers)

        # Only now is it known what will be served. The winners stand, whatever happens to the rows.
        try:
            for layer in led:
                layer.profile(end)
        except CaptureError as error:
            log.warn_once(f"measuring no more latency rows: {describe(error)}")
        for group in groups:
            group.compare_tables(end.shifted(GRACE_S))
        for layer in layers:
            layer.report(leads=layer in led, seconds=budget.spent_s)
    return [layer.serving for layer in led]


class _Meeting:
    """Where the ranks wait for each other, so that their budgets start at the same moment."""

    def __init__(self, ranks: Ranks, budget: Budget) -> None:
        self._ranks, self._budget = ranks, budget
        self._to_enter = budget.at(_LATE_SHARE)
        self._present: dict[str, dict[int, bool]] | None = None

    def attend(self, topics: Mapping[str, bool]) -> dict[str, dict[int, bool]]:
        """Only the first call counts, and only it waits."""
        if self._present is None:
            self._ranks.announce(topics)
            with self._budget.engine_may_build():
                self._present = self._ranks.roll_call(self._to_enter, Deadline.after(BUILDS_WAIT_S))
        return self._present


def _decide(groups: Sequence[Division], budget: Budget, writer: CacheWriter) -> None:
    race_end = budget.at(RACE_SHARE)
    with contextlib.ExitStack() as turns:
        # 2, 3. Plan the token counts, and look them up. Replicas take turns to race.
        for group in groups:
            if group.leads:
                turns.enter_context(group.layer.planning(race_end))
        # The leaders first, as one of these ranks may lead the group that another is waiting for.
        for group in sorted(groups, key=lambda group: not group.leads):
            group.hand_out(budget.at(RACE_SHARE + _LATE_SHARE))

        # 4 to 8. Propose, compile, race, promote and persist. Every group's buckets are decided
        # before any has a second round, and then the groups share the remaining time evenly.
        racing = [group.layer for group in groups if group.layer.to_race]
        for layer in racing:
            layer.open_races(budget.at(_OPENING_SHARE))
        for done, layer in enumerate(racing):
            layer.finish_races(Deadline.after(race_end.left_s / (len(racing) - done)))
        for group in groups:
            group.hand_in()
        for layer in racing:
            layer.compile_winners(budget.at(1))
        for group in groups:
            group.gather(budget.at(_OPENING_SHARE + _LATE_SHARE))
        if racing and any(group.leads for group in groups):
            # The replica whose turn is next reads the file.
            writer.flush(min(LOCK_TIMEOUT_S + 1, _LATE_SHARE * budget.seconds))

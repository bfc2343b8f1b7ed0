"""The warmup, in order. It runs after the weights load and before graphs are captured."""

import contextlib
import gc
from collections.abc import Callable, Sequence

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
from moe_autotune.warmup.division import Division, say_served, topic_of
from moe_autotune.warmup.layer import LayerWarmup
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.serving import Serving

RACE_SHARE = 0.65
"""Of the budget. The rest is for installing, and a fifth of the whole for profiling."""
GRACE_S = 15.0
"""How long past the budget a rank waits for the others."""
_LATE_SHARE = 0.1
"""Of the budget: how long a rank waits for one that is late to begin, or to end its race."""


def warm_up(
    find: Callable[[], Sequence[Adapter]],
    server: Server,
    settings: Settings,
    ranks: Ranks,
    writer: CacheWriter | None = None,
) -> list[Serving]:
    """Every rank must call this. Returns the groups that this one leads, and is to count for.

    If it raises, this rank's layers are on stock or on winners that passed every check.
    """
    began, end = Deadline.after(0), Deadline.after(settings.budget_s)
    race_end = began.shifted(RACE_SHARE * settings.budget_s)
    late_s = _LATE_SHARE * settings.budget_s
    writer = writer or CacheWriter(settings.cache)
    with ranks.together(end.shifted(GRACE_S)) as exchange, contextlib.ExitStack() as cleanup:
        # 1. Find the layers, and the ranks that have equal ones.
        cleanup.callback(ranks.announce, {})  # if this rank fails, the others need not wait for it
        cleanup.callback(say_served, ranks, None)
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

        ranks.announce({topic_of(layer): layer.can_race for layer in layers})
        present = ranks.roll_call(began.shifted(late_s))
        groups = [Division(layer, ranks, present[topic_of(layer)]) for layer in layers]
        for group in groups:
            cleanup.callback(group.give_up)
        led = [group.layer for group in groups if group.leads]

        try:
            _decide(groups, race_end, late_s, writer)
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
            layer.report(leads=layer in led, seconds=began.overdue_s)
    return [layer.serving for layer in led]


def _decide(
    groups: Sequence[Division], race_end: Deadline, late_s: float, writer: CacheWriter
) -> None:
    with contextlib.ExitStack() as turns:
        # 2, 3. Plan the token counts, and look them up. Replicas take turns to race.
        for group in groups:
            if group.leads:
                turns.enter_context(group.layer.planning(race_end))
        # The leaders first, as one of these ranks may lead the group that another is waiting for.
        for group in sorted(groups, key=lambda group: not group.leads):
            group.hand_out(race_end.shifted(late_s))

        # 4 to 8. Propose, compile, race, promote and persist. Groups share the time evenly.
        racing = [group.layer for group in groups if group.layer.to_race]
        for done, layer in enumerate(racing):
            layer.race(Deadline.after(race_end.left_s / (len(racing) - done)))
        for group in groups:
            group.hand_in()
        for group in groups:
            group.gather(race_end.shifted(late_s))
        if racing and any(group.leads for group in groups):
            # The replica whose turn is next reads the file.
            writer.flush(min(LOCK_TIMEOUT_S + 1, late_s))

"""The plugin's life in one worker process: warm up within one budget, then count steps."""

import atexit
import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from moe_autotune.hosting.group import LayerGroup
from moe_autotune.hosting.reporter import Reporter
from moe_autotune.settings import Settings
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.steps import warm_up
from moe_autotune.workload.counter import StepCounter

_LAST_SAVE_TIMEOUT_S = 2.0
_LEAST_SHARE = 0.1
"""Of the budget, for a warmup that comes after it has been spent."""
_meetings = collections.Counter[str]()


class Tuner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._writer = CacheWriter(settings.cache)
        self._spent_s = 0.0
        self._reporter = Reporter(settings.workload, self._writer)
        self._counter: StepCounter | None = None

    def warm_up(
        self,
        find: Callable[[], Sequence[LayerGroup]],
        server: Server,
        ranks: Ranks,
        share: float = 1.0,
    ) -> None:
        """Spends up to `share` of what earlier calls have left of the budget."""
        whole_s = self._settings.budget_s
        budget = Budget(max(share * (whole_s - self._spent_s), _LEAST_SHARE * whole_s))
        settings = dataclasses.replace(self._settings, budget_s=budget.seconds)
        try:
            led = warm_up(find, server, settings, ranks, self._writer, budget)
        finally:
            self._spent_s += budget.spent_s
        self._reporter.tuning_s = self._spent_s
        for serving in led:
            self._reporter.add(serving, sample_routing=settings.routing)

    def start_counting(self) -> StepCounter | None:
        """None if it has started already, or if other ranks count for all of this one's layers."""
        if self._counter or not self._reporter.shapes:
            return None
        self._counter = self._reporter.start()
        atexit.register(self.stop_counting)
        return self._counter

    def stop_counting(self) -> None:
        if self._counter:
            self._counter.stop()
            self._reporter.save_routing(time.time())
            self._writer.flush(_LAST_SAVE_TIMEOUT_S)


def meet(on_host: int, members: Sequence[int] | None = None) -> Ranks:
    """The ranks of one warmup: by default, all. Each of them must ask, once for that warmup."""
    if not dist.is_initialized():
        return Ranks()
    members = members or range(dist.get_world_size())
    name = f"{members[0]}-{members[-1]}-{len(members)}"
    _meetings[name] += 1  # a process may warm up several models on one store
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"moe_autotune/{name}/{_meetings[name]}", c10d._get_default_store())
    return Ranks(store, members.index(dist.get_rank()), len(members), min(on_host, len(members)))

"""The plugin's life in one worker process: warm up within one budget, then count steps."""

import atexit
import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from moe_autotune.measure.adapter import Adapter
from moe_autotune.records import LayerShape
from moe_autotune.settings import Settings
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.layer import Server
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.steps import warm_up
from moe_autotune.workload.counter import StepCounter

_LAST_SAVE_TIMEOUT_S = 2.0
_LEAST_SHARE = 0.1
"""Of the budget, for a warmup that comes after it has been spent."""
_meetings = collections.Counter[str]()


class Tuner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._spent_s = 0.0
        self._to_count: list[LayerShape] = []
        self._counting: tuple[StepCounter, CacheWriter] | None = None

    def warm_up(
        self,
        find: Callable[[], Sequence[Adapter]],
        server: Server,
        ranks: Ranks,
        share: float = 1.0,
    ) -> None:
        """Spends up to `share` of what earlier calls have left of the budget."""
        whole_s, started = self._settings.budget_s, time.monotonic()
        budget_s = max(share * (whole_s - self._spent_s), _LEAST_SHARE * whole_s)
        settings = dataclasses.replace(self._settings, budget_s=budget_s)
        try:
            led = warm_up(find, server, settings, ranks)
        finally:
            self._spent_s += time.monotonic() - started
        self._to_count[:] = dict.fromkeys([*self._to_count, *led])  # the counter holds this list

    def start_counting(self) -> StepCounter | None:
        """None if it has started already, or if other ranks count for all of this one's layers."""
        if self._counting or not self._to_count:
            return None
        writer = CacheWriter(self._settings.cache)
        counter = StepCounter(self._to_count, self._settings.workload, writer.id, writer.add)
        self._counting = counter, writer
        counter.start()
        atexit.register(self.stop_counting)
        return counter

    def stop_counting(self) -> None:
        if self._counting:
            counter, writer = self._counting
            counter.stop()
            writer.flush(_LAST_SAVE_TIMEOUT_S)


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

"""The plugin's life in one worker process: it warms up within one budget, then counts steps."""

import atexit
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

from moe_autotune.engine.boundary import logging_errors
from moe_autotune.engine.group import LayerGroup
from moe_autotune.monitor.counter import StepCounter
from moe_autotune.monitor.reporter import Reporter
from moe_autotune.records import Environment, LayerShape
from moe_autotune.settings import Settings
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup import tactics
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.start import warm_up

_LAST_SAVE_TIMEOUT_S = 2.0
_LEAST_SHARE = 0.1
"""The share of the budget that a later model gets, even if earlier ones have spent it all."""


class Tuner:
    """What a plugin calls in a worker: `warm_up` for each model, and then `start_counting`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._writer = CacheWriter(settings.cache)
        self._spent_s = 0.0
        self._reporter = Reporter(settings.workload, self._writer)
        self._counter: StepCounter | None = None
        self._first_led: tuple[Environment, LayerShape] | None = None

    def warm_up(
        self,
        find: Callable[[], Sequence[LayerGroup]],
        server: Server,
        ranks: Ranks,
        share: float = 1.0,
    ) -> None:
        """Make one start, in up to `share` of what earlier calls have left of the budget."""
        whole_s = self._settings.budget_s
        budget = Budget(max(share * (whole_s - self._spent_s), _LEAST_SHARE * whole_s))
        settings = dataclasses.replace(self._settings, budget_s=budget.seconds)
        find = functools.cache(find)
        try:
            summaries = warm_up(find, server, settings, ranks, self._writer, budget)
        finally:
            self._spent_s += budget.spent_s
        self._reporter.tuning_s = self._spent_s
        groups = {(group.environment, group.shape): group for group in find()}
        for summary in summaries:
            group = groups[summary.environment, summary.shape]
            self._reporter.add(summary, group, sample_routing=settings.routing)
            self._first_led = self._first_led or (summary.environment, summary.shape)

    def record_tactics(self) -> None:
        """Save FlashInfer's tactics. Call this after graph capture, which may tune some more."""
        if self._first_led:
            with logging_errors("not recording FlashInfer's tactics"):
                self._writer.add(tactics.tuned_by_engine(self._settings, *self._first_led))

    def start_counting(self) -> StepCounter | None:
        """Returns None if counting has begun already, or if this rank leads no layer group."""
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

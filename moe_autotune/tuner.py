"""The plugin's life in one process: all that an engine's plugin calls while a server starts."""

import atexit
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

from moe_autotune.backends import tactics
from moe_autotune.backends.advice import log_advice
from moe_autotune.backends.probation import blaming
from moe_autotune.engine.boundary import NOT_RESTORING, falling_back_to_stock, logging_errors
from moe_autotune.engine.device import without_gradients
from moe_autotune.engine.group import LayerGroup
from moe_autotune.engine.own_group import OwnGroup, with_own_groups
from moe_autotune.monitor.counter import StepCounter
from moe_autotune.monitor.reporter import Reporter
from moe_autotune.records import DEFAULT_BACKEND
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Scope
from moe_autotune.store.codec import storable
from moe_autotune.store.file import read_in_time
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.next_start import NextStart
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up

_LAST_SAVE_TIMEOUT_S = 2.0
_LEAST_SHARE = 0.1
"""The share of the budget that a later model gets, even if earlier ones have spent it all."""


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """A model whose weights are on the device, as a plugin presents it."""

    find: Callable[[], Sequence[LayerGroup]]
    server: Server
    ranks: Callable[[str], Ranks]
    """A function that returns the model's ranks for a step of this name."""
    context: Callable[[], contextlib.AbstractContextManager[object]]
    """A function that returns what must be entered for its layers to run."""
    is_draft: bool = False
    share: float = 1.0
    """How much it may take of what earlier models have left of the budget."""
    flashinfer_tokens: int = 0
    """The count up to which the engine will run FlashInfer's tuner after `before_capture`."""

    def groups(self) -> Sequence[LayerGroup]:
        with self.context():
            return self.find()


class Tuner:
    """A plugin calls `before_capture` and `after_capture` for each model.

    They raise none of our errors, unless the device is lost. Every rank must make the same calls.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._writer = CacheWriter(settings.cache)
        self._spent_s = 0.0
        self._reporter = Reporter(settings.workload, self._writer)
        self._counter: StepCounter | None = None
        self._restored: tactics.Restored | None = None
        self._first_led: LayerGroup | None = None
        self._unmeasured: list[LayerGroup] | None = None

    def before_capture(
        self, model: LoadedModel, engines_tuning: Callable[[], object] | None = None
    ) -> None:
        """Restore the tactics, run `engines_tuning`, and then race and install our winners.

        If the engine tunes other backends only while it captures, they are measured after that.
        """
        if not model.is_draft:
            with logging_errors(NOT_RESTORING):
                self._restored = tactics.restore(
                    self._settings, model.ranks("tactics"), model.groups
                )
        if engines_tuning:
            engines_tuning()

        def groups_to_warm_up() -> Sequence[LayerGroup]:
            found = model.find()
            groups = with_own_groups(found) if self._settings.has_own_kernels else found
            if engines_tuning:
                return groups
            for own in (g for g in groups if isinstance(g, OwnGroup) and model.flashinfer_tokens):
                rival = own.beneath, model.flashinfer_tokens
                own.before_race = functools.partial(tactics.tune_rival, *rival)
            self._unmeasured = [group for group in found if group.why_untuned]
            return [group for group in groups if not group.why_untuned]

        self._unmeasured = None if engines_tuning else []
        self._warm_up(model, groups_to_warm_up, model.share)

    def after_capture(self, model: LoadedModel) -> StepCounter | None:
        """End the start. Returns the counter for the engine's steps, unless it has one already."""
        if self._unmeasured is not None:
            self._warm_up(model, self._unmeasured.copy, 1)
        if not self._reporter.about["mode"]:
            is_named = model.server.deployment.backend != DEFAULT_BACKEND
            about = {"model": storable(model.server.model), "mode": self._settings.mode}
            self._reporter.has_tactics = bool(
                self._restored and not self._restored.probation.is_over
            )
            self._reporter.about = about | {"chosen_by": "operator" if is_named else "engine"}
        with falling_back_to_stock():
            restored, self._restored = self._restored, None
            if restored:
                restored.probation.succeed()
        if group := self._first_led:
            scope = group.environment, group.shape
            with logging_errors("not recording FlashInfer's tactics"):
                self._writer.add(tactics.tuned_by_engine(self._settings, *scope))
            with logging_errors("not looking for a faster backend"):
                if not model.is_draft:
                    start = NextStart(read_in_time(self._settings.cache), self._settings)
                    log_advice(start, *scope, group.kernel_source, model.server.deployment)
        if self._reporter.has_failed and not self._reporter.shapes:
            self._reporter.publish_without_steps()
        if self._counter or not self._reporter.shapes:
            return None
        self._counter = self._reporter.start()
        atexit.register(self.stop_counting)
        return self._counter

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Enter this around the engine's warmup, whose exceptions count against the tactics."""
        return blaming(lambda: self._restored.probation if self._restored else None)

    def stop_counting(self) -> None:
        if self._counter:
            self._counter.stop()
            self._reporter.save_routing(time.time())
            self._writer.flush(_LAST_SAVE_TIMEOUT_S)

    @falling_back_to_stock()
    def _warm_up(
        self, model: LoadedModel, find: Callable[[], Sequence[LayerGroup]], share: float
    ) -> None:
        whole_s, groups = self._settings.budget_s, dict[Scope, LayerGroup]()
        budget = Budget(max(share * (whole_s - self._spent_s), _LEAST_SHARE * whole_s))
        settings = dataclasses.replace(self._settings, budget_s=budget.seconds)

        def prepared() -> Sequence[LayerGroup]:
            found = find()
            groups.update({(group.environment, group.shape): group for group in found})
            if self._restored:
                with without_gradients(inference_mode=model.server.inference_mode):
                    tactics.run_restored(self._restored, found)
            return found

        ranks = model.ranks("")
        try:
            with model.context():
                summaries = warm_up(prepared, model.server, settings, ranks, self._writer, budget)
        except Exception:
            self._reporter.has_failed = True
            raise
        finally:
            self._spent_s += budget.spent_s
        self._reporter.tuning_s = self._spent_s
        for summary in summaries:
            group = groups[summary.environment, summary.shape]
            self._reporter.add(summary, group, sample_routing=settings.routing)
            self._first_led = self._first_led or (
                group.beneath if isinstance(group, OwnGroup) else group
            )

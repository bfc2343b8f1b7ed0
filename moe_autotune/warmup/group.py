"""What the steps of a start share: the start's context, and the state of each layer group."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from moe_autotune import log
from moe_autotune.errors import CacheError, DeviceLostError, describe
from moe_autotune.kernels import label
from moe_autotune.measure.adapter import Adapter
from moe_autotune.measure.builder import Variants
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.runner import Runner
from moe_autotune.monitor.summary import Summary
from moe_autotune.policy.buckets import token_ladder
from moe_autotune.policy.forecast import Forecast
from moe_autotune.policy.suspects import Suspects, suspects_of
from moe_autotune.records import Bucket, Decision
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import verify_writable
from moe_autotune.store.journal import Deaths, Journal
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.budget import Budget


@dataclass(frozen=True)
class Context:
    """What is the same for every layer group of a start."""

    server: Server
    settings: Settings
    writer: CacheWriter
    budget: Budget


class GroupState:
    """What one start knows about one layer group. Each step reads it and adds to it."""

    def __init__(
        self, adapter: Adapter, context: Context, cache: Cache, pool: CompilerPool
    ) -> None:
        self.adapter, self.context = adapter, context
        self.scope = adapter.environment, adapter.shape
        self.mode = context.settings.mode
        if adapter.why_untuned and self.mode is Mode.TUNE:
            self.mode = Mode.OBSERVE
        self.journal = Journal(context.settings.cache, *self.scope)
        barred = self.suspects().candidates
        for suspect in barred:
            log.warn_once(f"skipping {label(suspect)}, which was running when a process died")
        self.runner = Runner(adapter, pool, self._journal_if_writable(), context.writer.add, barred)
        self.cache = cache
        """This rank's own cache, as it was last read. Only the leader's has a say."""
        self.forecast = Forecast()

        self.decisions: dict[int, Decision] = {}
        """The decisions by bucket. The summary holds this same dictionary."""
        self.summary = Summary(
            *self.scope, self.mode, adapter.why_untuned, adapter.max_tokens, self.decisions
        )
        self.to_race: list[Bucket] = []
        """The buckets that this rank is to race, the most urgent first."""
        self.variants = Variants()
        """The compiled kernels that serving needs, which stay loaded when the start ends."""
        self.row_dates: dict[tuple[bool, int, str], float] = {}
        """The `at` of each latency row, by its key. A row that replaces one must be later."""
        self.is_rescued = False
        """Whether a substitute is stock at some counts, as the engine's own config does not fit."""
        self.leads = self.device_is_busy = False

    @property
    def can_race(self) -> bool:
        return self.mode is Mode.TUNE and not self.runner.failure

    def suspects(self) -> Suspects:
        return suspects_of(Deaths(self.context.settings.cache).of(*self.scope), time.time())

    def adopt(self, forecast: Forecast) -> None:
        """Go by this forecast. What this start or this rank's own journal has barred stays so."""
        self.forecast, self.to_race = forecast, list(forecast.to_race)
        self.runner.rules.barred.update(forecast.barred)
        if forecast.leads:
            self.runner.observed = forecast.leads.observed
        self.decisions.clear()
        self.decisions.update(forecast.decisions)
        self.summary.planned = [bucket.tokens for bucket in forecast.planned]
        self.summary.wanted = {bucket.tokens for bucket in forecast.to_race}
        self.summary.pin, self.summary.is_pin_refused = forecast.pin, bool(forecast.pin_problem)

    def make_first_use_builds(self, budget: Budget) -> None:
        """Trigger the ops that an engine builds on their first call, which can take minutes."""
        if not (self.adapter.why_untuned or self.adapter.environment.interpreted):
            for tokens in token_ladder(self.adapter.max_tokens):
                with budget.engine_may_build():
                    self.runner.use_once(tokens)

    def close(
        self,
        groups: Iterable["GroupState"],
        kind: object,
        error: BaseException | None,
        traceback: object,
    ) -> None:
        """Free the scratch memory, unless the start ends because the device no longer answers.

        The start's `groups` share their kernels, so this one may have loaded what another serves.
        """
        if not isinstance(error, DeviceLostError):
            self.runner.close(key for group in groups for key in group.variants)

    def _journal_if_writable(self) -> Journal | None:
        """Returns None if the cache or the journal cannot be written.

        Nothing is raced without a journal, because a crash could then repeat at every start. The
        cache's winners are still served, as they have already run in this environment.
        """
        try:
            verify_writable(self.context.settings.cache)
            self.journal.verify_writable()
        except CacheError as error:
            if self.mode is not Mode.USE:
                log.warn_once(f"{describe(error)}; only applying what the cache holds")
            if self.mode is Mode.TUNE or self.adapter.why_untuned:
                self.mode = Mode.USE
            self.context.writer.give_up()
            return None
        return self.journal

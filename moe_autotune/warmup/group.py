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
from moe_autotune.policy.observed import Observed
from moe_autotune.policy.served import rejected_in
from moe_autotune.records import Bucket, Candidate, Decision, LiftedBan, Routing
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import verify_writable
from moe_autotune.store.journal import Journal
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.examples import Imports
from moe_autotune.warmup.inherited import Inherited
from moe_autotune.warmup.server import Server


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
        self.suspects = self.journal.suspects(time.time())
        for suspect in self.suspects.barred:
            log.warn_once(f"skipping {label(suspect)}, which was running when a process died")
        journal = self._journal_if_writable()
        self.runner = Runner(adapter, pool, journal, context.writer.add, self.suspects.barred)
        self.cache = cache
        """This rank's own cache, as it was last read."""
        self.learn(cache)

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
        self.leads = self.settled = self.device_is_busy = False

    @property
    def can_race(self) -> bool:
        return self.mode is Mode.TUNE and not self.runner.failure

    @property
    def untried(self) -> dict[Candidate, float]:
        """The candidates that a race should try, each with the time since which it may run."""
        return self.released | self.imports.latest

    def learn(self, cache: Cache) -> None:
        """Take this cache's rejections, lifted bans, observed routing and candidates to try."""
        shape, workload = self.adapter.shape, self.context.settings.workload
        self.imports = Imports(cache, *self.scope)
        self.inherited = Inherited(cache, *self.scope)
        self.runner.rules.barred.update(rejected_in(cache, *self.scope))
        lifted = {lift.candidate: lift.at for lift in cache.read(LiftedBan, shape=shape)}
        self.released = self.suspects.released | lifted
        """The candidates that were barred and no longer are, with the time at which that ended."""
        routing = [each for each in cache.read(Routing, shape=shape) if each.name == workload]
        self.runner.observed = Observed(shape, routing, time.time())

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

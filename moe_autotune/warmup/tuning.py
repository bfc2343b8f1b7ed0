"""What the steps of a start share: the start's context, and the tuning of each layer group."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moe_autotune import log
from moe_autotune.engine.boundary import logging_errors
from moe_autotune.engine.group import LayerGroup
from moe_autotune.engine.own_group import as_own
from moe_autotune.errors import CacheError, DeviceLostError, describe
from moe_autotune.families import label
from moe_autotune.families.own_names import LEAST_GROUPED_TOKENS
from moe_autotune.measure.builder import Variants
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.runner import Runner
from moe_autotune.monitor.summary import Summary
from moe_autotune.policy.buckets import token_ladder
from moe_autotune.policy.forecast import Forecast
from moe_autotune.policy.served import Served
from moe_autotune.policy.suspects import Suspects, suspects_of
from moe_autotune.records import (
    UNTUNED,
    Bucket,
    Candidate,
    Decision,
    Record,
    TunedTactic,
    group_name,
)
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.deaths import Deaths, Subject, Tactics, in_time
from moe_autotune.store.file import verify_folder, verify_writable
from moe_autotune.store.journal import Journal
from moe_autotune.store.launcher import this_launch
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.budget import Budget


@dataclass(frozen=True)
class Context:
    """What is the same for every layer group of a start."""

    server: Server
    settings: Settings
    writer: CacheWriter
    budget: Budget


class Tuning:
    """One start's work on one layer group. Each step reads it and adds to it."""

    def __init__(
        self, group: LayerGroup, context: Context, cache: Cache, pool: CompilerPool
    ) -> None:
        self.group, self.context = group, context
        self.scope = group.environment, group.shape
        self.name, self.mode = group_name(*self.scope), context.settings.mode
        self.front: Tuning | None = None
        """The group of our own kernels that stands in front of all of this one's layers."""
        self.beneath: Tuning | None = None
        """The backend's group, if this is one of our own kernels."""
        if group.why_untuned and self.mode is Mode.TUNE:
            self.mode = Mode.OBSERVE
        self.journal = Journal(context.settings.cache, *self.scope)
        self.saves = self.leads = self.device_is_busy = False
        self.unsaved: list[Record] = []
        """What this rank has found while it is not one that `saves`. Its leader is sent these."""
        self._deaths = Deaths(context.settings.cache).of(*self.scope)
        suspects = suspects_of(self._deaths, time.time(), this_launch().flags)
        for each in suspects.set_aside:
            if isinstance(each.subject, Candidate):
                suspect = f"{label(each.subject)}, which was running when a process died"
                log.warn_once(f"skipping {suspect}; {each.term}")
        self._has_crashed, self._faulty = bool(suspects.of_own_kernels), suspects.faulty_kernels
        self._has_journal = self._can_keep_journal()
        journal = self.journal if self._has_journal else None
        self.runner = Runner(group, pool, journal, self.save, suspects.candidates)
        self.cache = cache
        """This rank's own cache, as it was last read. Only the leader's has a say."""
        self.forecast = Forecast()

        self.decisions: dict[int, Decision] = {}
        """The decisions by bucket. The summary holds this same dictionary."""
        self.summary = Summary(
            *self.scope, self.mode, group.why_untuned, group.max_tokens, self.decisions, Forecast()
        )
        self.summary.set_aside = [*self._in_use(cache).intersection(suspects.barred)]
        self.to_race: list[Bucket] = []
        """The buckets that this rank is to race, the most urgent first."""
        self.variants = Variants()
        """The compiled kernels that serving needs, which stay loaded when the start ends."""
        self.row_dates: dict[tuple[bool, int, str], float] = {}
        """The `at` of each latency row, by its key. A row that replaces one must be later."""
        self.is_rescued = False
        """Whether a substitute is stock at some counts, as the engine's own config does not fit."""

    @property
    def can_race(self) -> bool:
        """A leader on another host may not know that one of our kernels has crashed here."""
        return self.mode is Mode.TUNE and not (self.runner.failure or self._has_crashed)

    def winner_at(self, tokens: int) -> Decision | None:
        """Returns the decision by which, as things stand, a winner would serve this count."""
        source = Served(self.decisions, self.runner.rules).winners([tokens]).get(tokens)
        return source if isinstance(source, Decision) and not self.runner.failure else None

    def is_covered(self, tokens: int) -> bool:
        """Whether our own kernels would serve this count, so that this group need not race it."""
        return bool(self.front and self.front.winner_at(tokens))

    def suspects(self) -> Suspects:
        deaths = Deaths(self.context.settings.cache).of(*self.scope)
        return suspects_of(deaths, time.time(), this_launch().flags)

    def save(self, records: Iterable[Record]) -> None:
        if self.saves:
            self.context.writer.add(records)
        else:
            self.unsaved += records

    def record_success(self) -> None:
        """Call this once every rank has come through the start."""
        if self._has_journal and (winners := {s.winner for s in self.summary.winners.values()}):
            # A backend that our winners were checked against has been in the journal too.
            winners |= {stock for stock in [self.group.stock(1)] if stock.family == UNTUNED}
            with logging_errors("not recording that the winners have come through a start"):
                self.journal.record_success(winners, self._deaths)

    def adopt(self, forecast: Forecast) -> None:
        """Go by this forecast. What this start or this rank's own journal has barred stays so."""
        self.forecast = self.summary.forecast = forecast
        self.to_race = list(forecast.to_race)
        winners = [decision.winner for decision in forecast.decisions.values()]
        winners += [each.winner for each in forecast.pin.ranges] if forecast.pin else []
        faulty = (winner for winner in winners if winner.family in self._faulty)
        self.runner.rules.barred.update(forecast.barred, faulty)
        if forecast.leads:
            self.runner.observed = forecast.leads.observed
        self.decisions.clear()
        self.decisions.update(forecast.decisions)
        self.summary.planned = [bucket.tokens for bucket in forecast.planned]
        self.summary.wanted = {bucket.tokens for bucket in forecast.to_race}

    def make_first_use_builds(self, budget: Budget) -> None:
        """Trigger the ops that an engine builds on their first call, which can take minutes."""
        if not (self.group.why_untuned or self.group.environment.interpreted):
            for tokens in token_ladder(self.group.max_tokens):
                with budget.engine_may_build():
                    self.runner.use_once(tokens)
            if (own := as_own(self.group)) and own.max_tokens >= LEAST_GROUPED_TOKENS:
                with budget.engine_may_build():
                    own.backend_bytes = self.runner.scratch_bytes(own.max_tokens)

    def close(
        self,
        tunings: Iterable["Tuning"],
        kind: object,
        error: BaseException | None,
        traceback: object,
    ) -> None:
        """Free the scratch memory, unless the start ends because the device no longer answers.

        The start's `groups` share their kernels, so this one may have loaded what another serves.
        """
        if not isinstance(error, DeviceLostError):
            self.runner.close(key for tuning in tunings for key in tuning.variants)

    def _in_use(self, cache: Cache) -> set[Subject]:
        """Returns what a start would run but for the journal, which also has what is long gone."""
        in_use: set[Subject] = {d.winner for d in cache.read(Decision, *self.scope)}
        return in_use | {Tactics(t.libraries) for t in cache.read(TunedTactic, *self.scope)}

    def _can_keep_journal(self) -> bool:
        """Nothing is raced without a journal, because a crash could then repeat at every start.

        The cache's winners are still served, as they have already run in this environment.
        """
        path = self.context.settings.cache
        say = log.info if self.mode is Mode.USE else log.warn_once
        try:
            verify_writable(path)
            in_time(path, lambda: verify_folder(path.resolve().parent, "write the cache"))
        except CacheError as error:
            say(f"{describe(error)}; only applying what the cache holds, and saving no traffic")
            self.context.writer.give_up()
        else:
            try:
                self.journal.verify_writable()
                return True
            except CacheError as error:
                say(f"{describe(error)}; only applying what the cache holds")
        if self.mode is Mode.TUNE or self.group.why_untuned:
            self.mode = Mode.USE
        return False


def link(tunings: Sequence[Tuning]) -> None:
    """Tell each group of our own kernels and its backend's group of each other."""
    by_scope = {tuning.scope: tuning for tuning in tunings}
    for own in (tuning for tuning in tunings if tuning.group.environment.is_ours):
        own.beneath = by_scope.get((own.group.environment.beneath, own.group.shape))
        if own.beneath and own.beneath.group.num_layers == own.group.num_layers:
            own.beneath.front = own

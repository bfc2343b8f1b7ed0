"""The warmup steps, as they apply to one group of equal layers."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.errors import CacheError, describe
from moe_autotune.measure.adapter import Adapter
from moe_autotune.measure.builder import Variants
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.runner import Runner
from moe_autotune.records import (
    BANNED,
    Bucket,
    Candidate,
    Decision,
    Measurement,
    ModelName,
    Rejection,
    Routing,
    Start,
)
from moe_autotune.search.prior import Prior
from moe_autotune.search.race import Result
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import open_in_time, verify_writable
from moe_autotune.store.journal import Journal
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup import install
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.latencies import LatencyRows
from moe_autotune.warmup.lookup import SETTLED_AFTER_STARTS, Lookup
from moe_autotune.warmup.racing import Racing, decision_of
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.serving import Coverage, Serving
from moe_autotune.warmup.sources import Imports, gather_examples, traffic_of
from moe_autotune.warmup.table import serving_table
from moe_autotune.warmup.verdict import Cost, Outcome, verdict
from moe_autotune.workload.observed import OBSERVED, Observed
from moe_autotune.workload.plan import plan_ahead, plan_buckets, token_ladder


class LayerWarmup:
    def __init__(
        self,
        adapter: Adapter,
        server: Server,
        settings: Settings,
        cache: Cache,
        writer: CacheWriter,
        pool: CompilerPool,
    ) -> None:
        self.adapter = adapter
        self.decisions: dict[int, Decision] = {}
        self.to_race: list[Bucket] = []
        self.serving = Serving(adapter, {})
        self._server, self._settings, self._cache, self._writer = server, settings, cache, writer
        self._scope = adapter.environment, adapter.shape
        self._mode = settings.mode
        if adapter.why_untuned and self._mode is Mode.TUNE:
            self._mode = Mode.OBSERVE
        self._plan: list[Bucket] = []
        self._wanted: list[Bucket] = []
        self._raced: set[int] = set()
        self._racing: Racing | None = None
        self._profiled, self._settled = 0, False
        self._variants = Variants()

        self._journal = Journal(settings.cache, *self._scope)
        self._suspects = self._journal.suspects(time.time())
        for suspect in self._suspects.barred:
            label = adapter.family.label(suspect)
            log.warn_once(f"skipping {label}, which was running when a process died")
        journal = self._if_writable(self._journal)
        self._runner = Runner(adapter, pool, journal, writer.add, self._suspects.barred)
        self.can_race = self._mode is Mode.TUNE
        self._learn(cache)

    def make_first_use_builds(self, budget: Budget) -> None:
        """An engine builds some of its ops when they are first called, which can take minutes."""
        adapter = self.adapter
        if adapter.why_untuned or adapter.environment.interpreted:
            return
        for tokens in token_ladder(adapter.max_tokens):
            with budget.engine_may_build():
                self._runner.use_once(tokens)
        self.can_race &= not self._runner.failure

    @contextlib.contextmanager
    def planning(self, race_end: Deadline) -> Iterator[None]:
        """Choose what to race. No other replica races this layer until the block ends."""
        allowed_s = race_end.left_s
        self._remember_model()
        self._look_up()
        if not self.to_race:
            self._count_start()
            yield
            return
        self.compile_winners(race_end)
        with self._journal.turn(race_end) as has_turn:
            self._cache = open_in_time(self._settings.cache, self._settings.budget_s)
            self._learn(self._cache)
            self._look_up()
            if not has_turn:
                log.warn_once(f"another replica is still tuning [{self.adapter.shape}]")
                self.to_race = self._wanted = []
            had_time = race_end.left_s > allowed_s / 2
            yield
            if self._raced and had_time and not self._device_is_busy:
                self._count_start()

    def knowledge(self) -> Cache:
        """What another rank needs in order to race as this one would."""
        shape = self.adapter.shape
        routing, rejections = (self._cache.read(kind, shape=shape) for kind in (Routing, Rejection))
        return Cache([*self.decisions.values(), *routing, *rejections, *self._imports.entries])

    def adopt(self, knowledge: Cache) -> None:
        self._learn(knowledge)
        self.decisions = {decision.tokens: decision for decision in knowledge.read(Decision)}

    def raced(self) -> list[Decision]:
        return [self.decisions[tokens] for tokens in sorted(self._raced)]

    def accept(self, decisions: Sequence[Decision], *, raced: bool) -> None:
        """Another rank's. They are saved, as that rank's cache may be on another disk."""
        self.decisions |= {decision.tokens: decision for decision in decisions}
        self._raced |= {decision.tokens for decision in decisions if raced}
        if self._mode is Mode.TUNE:
            self._writer.add(set(decisions) - set(self._cache.read(Decision, *self._scope)))

    def compile_winners(self, deadline: Deadline) -> None:
        """In the background, so that a wait for others does not take the install step's time."""
        for decision in self.decisions.values():
            self._compile_for_serving(decision, deadline)

    def open_races(self, deadline: Deadline) -> None:
        """Decide the buckets that have no decision. Each result is saved as it comes."""
        adapter = self.adapter
        counts = ", ".join(str(bucket.tokens) for bucket in self.to_race)
        log.info(f"tuning [{adapter.shape}] for up to {deadline.left_s:.0f} s at tokens {counts}")
        self.compile_winners(deadline)
        examples = gather_examples(adapter.environment, self._cache, self._server.config_folders)
        prior = Prior(adapter.family, adapter.shape, adapter.environment.device, examples)
        seeds = {bucket: self._seeds(bucket) for bucket in self.to_race}
        keep = partial(self._keep, deadline=deadline)
        self._racing = Racing(self._runner, prior, seeds, keep, self._server.progress)
        self._racing.open([b for b in self.to_race if b.tokens not in self.decisions], deadline)

    def finish_races(self, deadline: Deadline) -> None:
        """Improve on the decisions, the cache's included."""
        if self._racing:
            self._racing.finish(deadline)

    def install(self, deadline: Deadline) -> None:
        adapter = self.adapter
        allowed = [d for d in self.decisions.values() if self._runner.may_run(d.winner, d.tokens)]
        table = serving_table(allowed, adapter.max_tokens, adapter.stock)
        urgent = [bucket.tokens for bucket in self._plan]
        installed = install.install(self._runner, table, urgent, deadline)
        coverage = Coverage(
            planned=urgent,
            decided=[tokens for tokens in urgent if tokens in self.decisions],
            timings=self._racing.timings if self._racing else 0,
        )
        self.serving = Serving(adapter, {t: table[t] for t in installed.winners}, coverage)
        self._variants = installed.variants

    def profile(self, deadline: Deadline) -> None:
        """Measure what is now served, wherever the cache has no latency for it."""
        if self._mode is Mode.USE or not self.adapter.runs_alone or self._runner.failure:
            return
        tuned, cached = self._mode is Mode.TUNE, self._cache.read(Measurement, *self._scope)
        rows = LatencyRows(self._runner, self._winners(), self._writer.add, tuned=tuned)
        elsewhere = [
            d
            for d in self._cache.read(Decision, *self._scope)
            if tuned and d.workload != self._settings.workload
            if self._runner.may_run(d.winner, d.tokens)
        ]
        missing = rows.refresh(cached, self.decisions, self._raced, elsewhere)
        if tuned and self._settled and not self._wanted:  # but routing may be seen only now
            first = not any(row.distribution == OBSERVED for row in cached)
            missing = [point for point in missing if first and point[1] == OBSERVED]
        if not self._device_is_busy:
            steady = [point for point in missing if point[0] not in self._unstable]
            self._profiled = rows.measure(steady, deadline, self._server.progress)
        final = {tokens for tokens, decision in self.decisions.items() if decision.final}
        left = sum(b.tokens not in final for b in self._wanted) + len(missing) - self._profiled
        self.serving = replace(self.serving, unfinished=left)

    def uninstall(self) -> None:
        self.adapter.install({})
        self.serving, self._variants = Serving(self.adapter, {}), Variants()

    def close(self) -> None:
        self._runner.close(self._variants)

    def report(self, *, leads: bool, seconds: float) -> None:
        """The leader gives the verdict. Another rank speaks only if it could not follow."""
        winners = self._winners()
        missed = [t for t, d in self.decisions.items() if not d.stock_won and t not in winners]
        if self._runner.failure and not winners:  # the warning has said all
            return
        if not leads:
            if missed:
                log.warn_once(f"this rank did not install the winners at {missed} tokens")
            return
        digest = ""
        if self.decisions:
            self._writer.add([table := self.serving.table(), *self.serving.stock_ranges()])
            digest = table.digest
        coverage = self.serving.coverage
        outcome = Outcome(
            self.decisions, winners, coverage, self._wanted, self._raced, self._unstable, digest
        )
        cost = Cost(coverage.timings, self._profiled, seconds)
        log.info(verdict(self.adapter, self._mode, outcome, cost))

    @property
    def _device_is_busy(self) -> bool:
        return bool(self._racing and self._racing.device_is_busy)

    @property
    def _unstable(self) -> set[int]:
        return self._racing.unstable if self._racing else set()

    def _winners(self) -> dict[int, Candidate]:
        return {tokens: decision.winner for tokens, decision in self.serving.winners.items()}

    def _learn(self, cache: Cache) -> None:
        environment, shape = self._scope
        self._imports = Imports(cache, environment, shape)
        for rejection in cache.read(Rejection, shape=shape):
            if rejection.environment == environment or rejection.reason == BANNED:
                self._runner.rejected.add(rejection.candidate)
        routing = [r for r in cache.read(Routing, shape=shape) if r.name == self._settings.workload]
        self._runner.observed = Observed(shape, routing, time.time())

    def _look_up(self) -> None:
        adapter, server, runner = self.adapter, self._server, self._runner
        if self._mode is Mode.OBSERVE or adapter.why_untuned or runner.failure:
            return
        starts = 0 if server.ahead else len(self._cache.read(Start, *self._scope))
        self._settled = starts >= SETTLED_AFTER_STARTS
        known = self._cache.read(Decision, *self._scope)
        known = [d for d in known if d.low <= min(d.tokens, adapter.max_tokens)]
        if any(not d.stock_won and not adapter.family.is_valid(d.winner) for d in known):
            log.warn_once("ignoring a winner in the cache that is not a valid config")
        name = self._settings.workload
        untried = self._suspects.released | self._imports.latest
        lookup = Lookup.of(known, adapter.stock, runner.may_run, untried, name)
        self.decisions = dict(lookup.usable)
        plan = plan_ahead if server.ahead else partial(plan_buckets, settled=self._settled)
        self._plan = [
            Bucket(tokens, tokens, 1 / len(server.token_counts)) for tokens in server.token_counts
        ] or plan(
            adapter.shape,
            traffic_of(self._cache, adapter.shape, name),
            server.capture_sizes,
            adapter.max_tokens,
            adapter.stock,
            decided={*self.decisions, *lookup.outdated},
        )
        if not adapter.skips_padding:
            self._plan = [Bucket(b.tokens, b.tokens, b.share) for b in self._plan]
        if self._mode is Mode.TUNE:
            self.to_race = self._wanted = lookup.to_race(
                self._plan, starts, lambda bucket: runner.observed.at(bucket.real_tokens)
            )

    def _count_start(self) -> None:
        if self.can_race and not (self._settled or self._server.ahead):
            self._writer.add([Start(*self._scope, self._writer.id, time.time())])

    def _remember_model(self) -> None:
        shape, name = self.adapter.shape, self._server.model
        named = any(model.name == name for model in self._cache.read(ModelName, shape=shape))
        if name and not named and self._mode is not Mode.USE:
            self._writer.add([ModelName(shape, name, time.time())])

    def _if_writable(self, journal: Journal) -> Journal | None:
        """Without a journal, only winners run: they have been raced in this environment."""
        try:
            verify_writable(self._settings.cache)
            journal.verify_writable()
        except CacheError as error:
            if self._mode is not Mode.USE:
                log.warn_once(f"{describe(error)}; only applying what the cache holds")
            if self._mode is Mode.TUNE or self.adapter.why_untuned:
                self._mode = Mode.USE
            self._writer.give_up()
            return None
        return journal

    def _seeds(self, bucket: Bucket) -> list[Candidate]:
        earlier = self.decisions.get(bucket.tokens)
        imported = self._imports.seeds(self.adapter.family, bucket.tokens)
        return [*([earlier.winner] if earlier else []), *imported, *self._suspects.released]

    def _keep(self, result: Result, deadline: Deadline) -> None:
        tokens = result.bucket.tokens
        earlier = self.decisions.get(tokens)
        decision = decision_of(result, earlier, self._runner, self._settings.workload)
        self.decisions[tokens] = decision
        self._raced.add(tokens)
        self._writer.add([decision])
        if result.final:
            self._compile_for_serving(decision, deadline)

    def _compile_for_serving(self, decision: Decision, deadline: Deadline) -> None:
        """Ahead of the install step, so that the rest of the race cannot crowd it out."""
        if not decision.stock_won:
            counts = list(serving_table([decision], self.adapter.max_tokens, self.adapter.stock))
            install.request_variants(self._runner, decision.winner, counts, deadline)

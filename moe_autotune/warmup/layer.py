"""The warmup steps, as they apply to one group of equal layers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.errors import CacheError, describe
from moe_autotune.measure.adapter import Adapter
from moe_autotune.measure.builder import Priority, Variants
from moe_autotune.measure.live import LiveBench
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.profile import TOKEN_GRID, profile_latency_ms
from moe_autotune.measure.runner import Runner
from moe_autotune.records import (
    Bucket,
    Candidate,
    Decision,
    Measurement,
    ModelName,
    Rejection,
    Start,
    Workload,
)
from moe_autotune.search.prior import Prior
from moe_autotune.search.race import Result
from moe_autotune.search.schedule import FULL_SEARCH, QUICK_SEARCH, search
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.journal import Journal
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup import install
from moe_autotune.warmup.lookup import SETTLED_AFTER_STARTS, Lookup
from moe_autotune.warmup.sources import gather_examples
from moe_autotune.warmup.table import serving_table
from moe_autotune.warmup.verdict import decision_table
from moe_autotune.workload.plan import plan_buckets, token_range
from moe_autotune.workload.routing import POWER_LAWS, RACE_ROUTING
from moe_autotune.workload.traffic import summarize

_PROGRESS_EVERY_S = 5.0


@dataclass(frozen=True)
class Server:
    model: str = ""
    capture_sizes: Sequence[int] = ()
    config_folders: Sequence[Path] = ()
    """The engine's own config files."""
    token_counts: Sequence[int] = ()
    """If given, race at these instead of planning."""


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
        self._server, self._settings, self._cache, self._writer = server, settings, cache, writer
        self._scope = adapter.environment, adapter.shape
        self._mode = settings.mode
        self._plan: list[Bucket] = []
        self._raced: set[int] = set()
        self._samples = self._profiled = 0
        self._installed = install.Installed({}, Variants())
        self._starts = len(cache.read(Start, *self._scope))

        journal = Journal(settings.cache, *self._scope)
        self._suspects = journal.suspects(time.time())
        for suspect in self._suspects.barred:
            label = adapter.family.label(suspect)
            log.warn_once(f"skipping {label}, which was running when a process died")
        barred = {r.candidate for r in cache.read(Rejection, *self._scope)} | self._suspects.barred
        self._runner = Runner(adapter, pool, self._if_writable(journal), writer.add, barred)

    def plan(self) -> None:
        """Choose the token counts, and look them up."""
        adapter, server = self.adapter, self._server
        if self._mode is Mode.OBSERVE:
            return
        known = self._cache.read(Decision, *self._scope)
        known = [d for d in known if d.low <= min(d.tokens, adapter.max_tokens)]
        lookup = Lookup.of(known, adapter.stock, self._runner.may_run, self._suspects.released)
        self.decisions = dict(lookup.usable)
        workloads = self._cache.read(Workload, shape=adapter.shape)
        traffic = summarize(
            (w for w in workloads if w.name == self._settings.workload), time.time()
        )
        self._plan = [
            Bucket(tokens, tokens, 1 / len(server.token_counts)) for tokens in server.token_counts
        ] or plan_buckets(
            adapter.shape,
            traffic,
            server.capture_sizes,
            adapter.max_tokens,
            adapter.stock,
            decided=self.decisions,
        )
        if self._mode is Mode.TUNE:
            self.to_race = lookup.to_race(self._plan, self._starts)

    def race(self, deadline: Deadline) -> None:
        """Propose, compile, race and promote. Each result is saved as it comes."""
        adapter = self.adapter
        counts = ", ".join(str(bucket.tokens) for bucket in self.to_race)
        log.info(f"tuning [{adapter.shape}] for up to {deadline.left_s:.0f} s at tokens {counts}")
        if self._starts < SETTLED_AFTER_STARTS:
            self._writer.add([Start(*self._scope, self._writer.id, time.time())])
        for decision in self.decisions.values():
            self._compile_for_serving(decision, deadline)
        examples = gather_examples(adapter.environment, self._cache, self._server.config_folders)
        prior = Prior(adapter.family, adapter.shape, adapter.environment.device, examples)
        stocks = {bucket: adapter.stock(bucket.tokens) for bucket in self.to_race}
        seeds = {bucket: self._seeds(bucket) for bucket in self.to_race}
        bench = LiveBench(self._runner, deadline)
        rounds = QUICK_SEARCH if adapter.environment.interpreted else FULL_SEARCH
        progress = Deadline.after(0)
        try:
            for result in search(bench, adapter.family, prior, stocks, seeds, rounds):
                self._persist(result, deadline)
                if progress.passed:
                    progress = Deadline.after(_PROGRESS_EVERY_S)
                    log.info(
                        f"{len(self._raced)} of {len(stocks)} token counts have a result, after "
                        f"{bench.samples} timings; {deadline.left_s:.0f} s left to improve on them"
                    )
        finally:
            self._samples = bench.samples
            bench.release()

    def install(self, deadline: Deadline) -> None:
        adapter = self.adapter
        allowed = [d for d in self.decisions.values() if self._runner.may_run(d.winner, d.tokens)]
        table = serving_table(allowed, adapter.max_tokens, adapter.stock)
        urgent = [bucket.tokens for bucket in self._plan]
        self._installed = install.install(self._runner, table, urgent, deadline)

    def profile(self, deadline: Deadline) -> None:
        """Measure what is now served, wherever the cache has no latency for it."""
        if self._mode is Mode.USE:
            return
        adapter, tuned = self.adapter, self._mode is Mode.TUNE
        known = {
            (m.tokens, m.distribution): m
            for m in self._cache.read(Measurement, *self._scope)
            if m.tuned == tuned and m.latency_ms is not None
        }
        counts = sorted(t for t in {*TOKEN_GRID, *self.decisions} if t <= adapter.max_tokens)
        missing = [
            (tokens, distribution)
            for tokens in counts
            for distribution in POWER_LAWS
            if (m := known.get((tokens, distribution))) is None
            or m.candidate != self._served(tokens)
        ]
        # A new winner's rows replace the old ones even if there is no time to measure them.
        self._writer.add(self._measurement(*point, None) for point in missing if point in known)
        if tuned and self._starts >= SETTLED_AFTER_STARTS and not self.to_race:
            return
        for tokens, _ in missing:
            self._runner.prepare(self._served(tokens), tokens, Priority.SERVING)
        for tokens, distribution in missing:
            candidate = self._served(tokens)
            if install.wait_until_built(self._runner, candidate, tokens, deadline) and (
                latency_ms := profile_latency_ms(self._runner, candidate, tokens, distribution)
            ):
                self._writer.add([self._measurement(tokens, distribution, latency_ms)])
                self._profiled += 1

    def remember_model(self) -> None:
        shape, name = self.adapter.shape, self._server.model
        named = any(model.name == name for model in self._cache.read(ModelName, shape=shape))
        if name and not named and self._mode is not Mode.USE:
            self._writer.add([ModelName(shape, name, time.time())])

    def uninstall(self) -> None:
        self.adapter.install({})
        self._installed = install.Installed({}, Variants())

    def close(self) -> None:
        self._runner.close(self._installed.variants)

    def report(self, *, leads: bool, seconds: float) -> None:
        """The leader gives the verdict. Another rank speaks only if it could not follow."""
        winners = self._installed.winners
        missed = [t for t, d in self.decisions.items() if not d.stock_won and t not in winners]
        if leads:
            log.info(self._verdict(seconds))
        elif missed:
            log.warn_once(f"this rank did not install the winners at {missed} tokens")

    def _verdict(self, seconds: float) -> str:
        shape, winners = self.adapter.shape, self._installed.winners
        spent = f"{self._samples} timings and {self._profiled} latency rows in {seconds:.1f} s"
        if self._mode is Mode.OBSERVE:
            return f"not tuned [{shape}]: mode observe only counts and measures ({spent})"
        if not self.decisions:
            return f"not tuned [{shape}]: {self._why_nothing()}"
        decisions = list(self.decisions.values())
        won = [d for d in decisions if not d.stock_won and d.tokens <= self.adapter.max_tokens]
        serving = sum(winners.get(d.tokens) == d.winner for d in won)
        lines = [
            f"{'tuned' if self._samples else 'cached'} [{shape}]: {serving} of {len(decisions)} "
            f"buckets serve a winner; {spent}",
            decision_table(self.adapter.family, decisions, winners, self._raced),
        ]
        unfinished = [
            b for b in self.to_race if not (d := self.decisions.get(b.tokens)) or not d.final
        ]
        if unfinished or serving < len(won):
            lines.append("some buckets are unfinished; restart, or raise MOE_AUTOTUNE_BUDGET")
        return "\n".join(lines)

    def _why_nothing(self) -> str:
        if self._mode is Mode.USE:
            fix = "start once with MOE_AUTOTUNE_MODE=tune and a cache that can be written"
            return f"the cache has no decision for this layer on this engine and device; {fix}"
        return "no race finished; see any warning above, or raise MOE_AUTOTUNE_BUDGET"

    def _if_writable(self, journal: Journal) -> Journal | None:
        """Without a journal, only winners run: they have been raced in this environment."""
        try:
            journal.verify_writable()
        except CacheError as error:
            if self._mode is Mode.TUNE:
                log.warn_once(f"{describe(error)}; only applying what the cache holds")
                self._mode = Mode.USE
            return None
        return journal

    def _seeds(self, bucket: Bucket) -> list[Candidate]:
        earlier = self.decisions.get(bucket.tokens)
        return [*([earlier.winner] if earlier else []), *self._suspects.released]

    def _persist(self, result: Result, deadline: Deadline) -> None:
        bucket = result.bucket
        earlier = self.decisions.get(bucket.tokens)
        decision = Decision(
            *self._scope,
            bucket.tokens,
            bucket.real_tokens,
            *token_range(bucket.tokens),
            stock=result.stock,
            winner=result.winner,
            stock_ms=result.stock_ms,
            winner_ms=result.winner_ms,
            routing=RACE_ROUTING,
            final=result.final,
            # Later than the one it replaces, even if that came from a host whose clock is ahead.
            at=max(time.time(), earlier.at + 0.001 if earlier else 0),
        )
        self.decisions[bucket.tokens] = decision
        self._raced.add(bucket.tokens)
        self._writer.add([decision])
        if result.final:
            self._compile_for_serving(decision, deadline)

    def _compile_for_serving(self, decision: Decision, deadline: Deadline) -> None:
        """Ahead of the install step, so that the rest of the race cannot crowd it out."""
        if not decision.stock_won:
            counts = list(serving_table([decision], self.adapter.max_tokens, self.adapter.stock))
            install.request_variants(self._runner, decision.winner, counts, deadline)

    def _served(self, tokens: int) -> Candidate:
        return self._installed.winners.get(tokens) or self.adapter.stock(tokens)

    def _measurement(self, tokens: int, distribution: str, latency_ms: float | None) -> Measurement:
        return Measurement(
            *self._scope,
            self._mode is Mode.TUNE,
            tokens,
            distribution,
            self._served(tokens),
            self.adapter.kernel_source,
            latency_ms,
            time.time(),
        )

"""The second step of a start: race the planned buckets on the live device, and save decisions."""

import time
from collections.abc import Iterator

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.live import LiveBench, race_routing, race_skew
from moe_autotune.policy.buckets import token_range
from moe_autotune.records import Bucket, Candidate, Decision, after
from moe_autotune.search.prior import Prior
from moe_autotune.search.race import Result
from moe_autotune.search.schedule import FULL_SEARCH, QUICK_SEARCH, Search
from moe_autotune.warmup.examples import gather_examples
from moe_autotune.warmup.group import Context, GroupState
from moe_autotune.warmup.install import compile_ahead
from moe_autotune.warmup.interpreted import wide_tiles
from moe_autotune.warmup.ranks import Team

_PROGRESS_EVERY_S = 5.0
_LEAST_UNSTABLE = 3
"""The device counts as busy once this many buckets, and most of those raced, are unstable."""
_BUSY = (
    "stock's own timings are unstable at most token counts, so something else may be using the "
    "GPU; promoting nothing more until the next start"
)


def race(team: Team, context: Context) -> None:
    """Race every group's buckets. Every bucket is decided before any has a second round.

    The groups then share the remaining time evenly, and the leaders collect all ranks' decisions.
    """
    budget, races = context.budget, []
    will_race = any(group.to_race for group in team.groups)
    for group in team.groups:
        if will_race or not group.leads:
            compile_ahead(group, group.decisions.values(), budget.end_of_opening)
        if group.to_race:
            races.append(_GroupRace(group, context))
            races[-1].open(budget.end_of_opening)
    for done, each in enumerate(races):
        each.finish(Deadline.after(budget.end_of_race.left_s / (len(races) - done)))
    team.hand_in()
    for each in races:
        compile_ahead(each.group, each.group.decisions.values(), budget.end)
    team.gather()


class _GroupRace:
    """Runs the search for one layer group, and turns each sound result into a decision."""

    def __init__(self, group: GroupState, context: Context) -> None:
        adapter, counts = group.adapter, ", ".join(str(b.tokens) for b in group.to_race)
        seconds = context.budget.end_of_opening.left_s
        log.info(f"tuning [{adapter.shape}] for up to {seconds:.0f} s at tokens {counts}")
        self.group, self._context = group, context
        self._bench = LiveBench(group.runner, Deadline.after(0))
        examples = gather_examples(adapter.environment, group.cache, context.server.config_folders)
        prior = Prior(adapter.family, adapter.shape, adapter.environment.device, examples)
        stocks = {bucket: adapter.stock(bucket.tokens) for bucket in group.to_race}
        seeds = {bucket: self._seeds(bucket) for bucket in group.to_race}
        effort = QUICK_SEARCH if adapter.environment.interpreted else FULL_SEARCH
        self._search = Search(self._bench, adapter.family, prior, stocks, seeds, effort)
        self._done = dict.fromkeys(group.to_race, 0.0)
        self._next_report = Deadline.after(0)

    def open(self, deadline: Deadline) -> None:
        """Decide the buckets that have no decision yet."""
        self._context.server.progress("racing", 0, len(self._done))
        undecided = [b for b in self.group.to_race if b.tokens not in self.group.decisions]
        self._run(self._search.open(undecided), deadline)

    def finish(self, deadline: Deadline) -> None:
        """Improve on the decisions, including those that came from the cache."""
        self._run(self._search.finish(), deadline)
        # Candidates that still wait for a compiler would hold up those of the next group.
        self.group.runner.pool.cancel(Priority.RACE)

    def _seeds(self, bucket: Bucket) -> list[Candidate]:
        """Returns the candidates that are raced whatever the prior thinks of them."""
        group, earlier = self.group, self.group.decisions.get(bucket.tokens)
        imported = group.imports.seeds(group.adapter.family, bucket.tokens)
        wide = wide_tiles(group.adapter)
        return [*([earlier.winner] if earlier else []), *imported, *group.released, *wide]

    def _run(self, results: Iterator[Result], deadline: Deadline) -> None:
        self._bench.deadline = deadline
        try:
            while not self.group.device_is_busy and (result := next(results, None)):
                if self._bench.is_steady(result.bucket):
                    self._keep(result)
                    self._report_progress(result)
                else:
                    self._drop(result.bucket)
        finally:
            self.group.summary.timings = self._bench.samples
            self._bench.release()

    def _keep(self, result: Result) -> None:
        group, tokens = self.group, result.bucket.tokens
        group.decisions[tokens] = decision = self._decision_of(result)
        group.summary.raced.add(tokens)
        group.summary.unstable.discard(tokens)
        self._context.writer.add([decision])
        if result.final:
            compile_ahead(group, [decision], self._context.budget.end_of_opening)

    def _drop(self, bucket: Bucket) -> None:
        """Discard an unstable bucket's result, and stop racing if the device seems to be busy."""
        self._search.withdraw(bucket)
        unstable = self.group.summary.unstable
        unstable.add(bucket.tokens)
        steady = sum(done > 0 and b.tokens not in unstable for b, done in self._done.items())
        if len(unstable) >= max(min(_LEAST_UNSTABLE, len(self._done)), steady + 1):
            self.group.device_is_busy = True
            log.warn_once(_BUSY)

    def _report_progress(self, result: Result) -> None:
        done = self._done
        done[result.bucket] = 1 if result.final else (1 + done[result.bucket]) / 2
        self._context.server.progress("racing", sum(done.values()), len(done))
        if self._next_report.passed:
            self._next_report = Deadline.after(_PROGRESS_EVERY_S)
            decided, timings = sum(map(bool, done.values())), self._bench.samples
            log.info(f"{decided} of {len(done)} token counts have a result after {timings} timings")

    def _decision_of(self, result: Result) -> Decision:
        bucket, unsplit, runner = result.bucket, result.unsplit, self.group.runner
        earlier = self.group.decisions.get(bucket.tokens)
        if earlier and result.winner.up != result.winner.down:
            # The search may have begun from the earlier winner, and not have met its unsplit form.
            unsplit = unsplit or earlier.unsplit
        known = [*self.group.cache.read(Decision, *self.group.scope), *filter(None, [earlier])]
        replaced = [decision.at for decision in known if decision.tokens == bucket.tokens]
        active_experts, busiest_load = race_skew(runner, bucket)
        return Decision(
            *self.group.scope,
            bucket.tokens,
            bucket.real_tokens,
            *token_range(bucket.tokens),
            stock=result.stock,
            winner=result.winner,
            stock_ms=result.stock_ms,
            winner_ms=result.winner_ms,
            routing=race_routing(runner, bucket),
            final=result.final,
            at=after(time.time(), [*replaced, *self.group.untried.values()]),
            active_experts=active_experts,
            busiest_load=busiest_load,
            workload=self._context.settings.workload,
            unsplit=unsplit,
        )

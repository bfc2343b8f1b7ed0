"""The second step of a start: race the planned buckets on the live device, and save decisions."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.engine.own_group import as_own
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.live import LiveBench, race_routing, race_skew
from moe_autotune.measure.own_bench import OwnBench
from moe_autotune.policy.buckets import own_token_range, token_range
from moe_autotune.policy.roofline import roofline_of
from moe_autotune.records import Bucket, Candidate, Decision, Environment, after
from moe_autotune.search.race import Result
from moe_autotune.search.seeds import imported_seeds, inherited_seeds, origin_of
from moe_autotune.search.stats import MIN_GAIN
from moe_autotune.warmup.group import Context, GroupState
from moe_autotune.warmup.install import compile_ahead
from moe_autotune.warmup.interpreted import wide_tiles
from moe_autotune.warmup.searches import search_for
from moe_autotune.warmup.team import Team

_PROGRESS_EVERY_S = 5.0
_LEAST_UNSTABLE = 3
"""The device counts as busy once this many buckets, and most of those raced, are unstable."""
_BUSY = (
    "stock's own timings are unstable at most token counts, so something else may be using the "
    "GPU; promoting nothing more until the next start"
)


def race(team: Team, context: Context) -> None:
    """Race every group's buckets. Our own kernels go first, as they have most to give.

    The backends' groups then race the buckets that ours leave to them, and decide every one before
    any has a second round. They share the remaining time evenly: first to finish their searches,
    and then to go on while that pays. In the end the leaders collect all ranks' decisions.
    """
    budget, will_race = context.budget, any(group.to_race for group in team.groups)
    for group in team.groups:
        if will_race or not group.leads:
            compile_ahead(group, group.decisions.values(), budget.end_of_opening)
    backends = [group for group in team.groups if not group.adapter.environment.is_ours]
    ours = _open([group for group in team.groups if group not in backends], context)
    is_waiting = any(
        not (bucket.tokens in group.decisions or group.is_covered(bucket.tokens))
        for group in backends
        for bucket in group.to_race
    )
    _in_turn(_GroupRace.finish, ours, budget.end_of_own_share if is_waiting else budget.end_of_race)
    for group in backends:
        group.to_race = [bucket for bucket in group.to_race if not group.is_covered(bucket.tokens)]
    theirs = _open(backends, context)
    races = ours + theirs
    _in_turn(_GroupRace.finish, [race for race in races if not race.is_over], budget.end_of_race)
    _in_turn(_GroupRace.go_on, theirs, budget.end_of_race)
    team.hand_in()
    if races:
        # The queue may hold winners that have been beaten since, and is in the order of the races.
        races[0].group.runner.pool.cancel(Priority.SERVING)
        for group in team.groups:
            compile_ahead(group, _busiest_first(group), budget.end)
    team.gather()
    for group in backends:
        covered = set(filter(group.is_covered, group.summary.planned)) - group.summary.raced
        group.summary.planned = [t for t in group.summary.planned if t not in covered]
        group.summary.wanted -= covered


def _open(groups: Iterable[GroupState], context: Context) -> list["_GroupRace"]:
    races = []
    for group in (group for group in groups if group.to_race):
        if own := as_own(group.adapter):
            with context.budget.engine_may_build():
                own.before_race()
        races.append(_GroupRace(group, context))
        races[-1].open(context.budget.end_of_opening)
    return races


def _in_turn(
    stage: Callable[["_GroupRace", Deadline], None], races: Sequence["_GroupRace"], end: Deadline
) -> None:
    for done, each in enumerate(races):
        stage(each, Deadline.after(end.left_s / (len(races) - done)))


def _busiest_first(group: GroupState) -> list[Decision]:
    order = [*group.summary.planned, *(bucket.tokens for bucket in group.to_race), *group.decisions]
    return [group.decisions[tokens] for tokens in dict.fromkeys(order) if tokens in group.decisions]


class _GroupRace:
    """Runs the search for one layer group, and turns each sound result into a decision."""

    def __init__(self, group: GroupState, context: Context) -> None:
        adapter, counts = group.adapter, ", ".join(str(b.tokens) for b in group.to_race)
        seconds = context.budget.end_of_opening.left_s
        log.info(f"tuning [{group.name}] for up to {seconds:.0f} s at tokens {counts}")
        assert group.forecast.leads
        self.group, self._context, self._leads = group, context, group.forecast.leads
        bench_class = OwnBench if adapter.environment.is_ours else LiveBench
        self._bench = bench_class(group.runner, Deadline.after(0))
        self._inherited = {bucket: self._inherited_at(bucket) for bucket in group.to_race}
        self._log_inherited()
        seeds = {bucket: self._seeds(bucket) for bucket in group.to_race}
        self._search = search_for(group, self._bench, seeds)
        self.is_over = False
        """Whether `finish` has had all the time that it needed."""
        self._done = dict.fromkeys(group.to_race, 0.0)
        self._next_report = Deadline.after(0)

    def open(self, deadline: Deadline) -> None:
        """Decide the buckets that have no decision yet."""
        self._context.server.progress("racing", 0, len(self._done))
        undecided = [b for b in self.group.to_race if b.tokens not in self.group.decisions]
        self._run(self._search.open(undecided), deadline)

    def finish(self, deadline: Deadline) -> None:
        """Improve on the decisions, including those that came from the cache."""
        with_traffic = (b.tokens for b, seeds in self._inherited.items() if seeds and b.share)
        # Serving the old winners again comes before looking for better ones.
        compile_ahead(
            self.group, filter(None, map(self.group.decisions.get, with_traffic)), deadline
        )
        self._run(self._search.finish(), deadline)
        self.is_over = not deadline.passed
        self._drop_waiting_candidates()

    def go_on(self, deadline: Deadline) -> None:
        """Spend the time that is left, for as long as the search still finds something."""
        self._run(self._search.go_on(), deadline)
        self._drop_waiting_candidates()

    def _drop_waiting_candidates(self) -> None:
        """Candidates that still wait for a compiler would hold up those of the next group."""
        self.group.runner.pool.cancel(Priority.RACE)

    def _inherited_at(self, bucket: Bucket) -> dict[Candidate, Environment]:
        """Returns other versions' winners, unless this version has finished a search here."""
        group, tokens = self.group, bucket.tokens
        if (own := group.decisions.get(tokens)) and own.final:
            return {}
        rules, workload = group.runner.rules, self._context.settings.workload
        seeds = inherited_seeds(self._leads.inherited, rules.family, tokens, workload)
        return {
            seed: origin
            for seed, origin in seeds.items()
            if rules.may_run(seed, tokens) and seed != rules.stock(tokens)
        }

    def _log_inherited(self) -> None:
        counts: dict[Environment, list[str]] = defaultdict(list)
        for bucket, seeds in self._inherited.items():
            for origin in dict.fromkeys(seeds.values()):
                counts[origin].append(str(bucket.tokens))
        for origin, tokens in counts.items():
            source = origin_of(origin, self.group.adapter.environment)
            log.info(f"racing the winners from {source} first, at tokens {', '.join(tokens)}")

    def _seeds(self, bucket: Bucket) -> list[Candidate]:
        """Returns the candidates that are raced whatever the prior thinks of them."""
        group, earlier = self.group, self.group.decisions.get(bucket.tokens)
        imported = imported_seeds(self._leads.imports, group.adapter.family, bucket.tokens)
        wide = wide_tiles(group.adapter)
        winners = [*([earlier.winner] if earlier else []), *self._inherited[bucket]]
        return [*winners, *imported, *self._leads.released, *wide]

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
        group.decisions[tokens] = decision = self._decision_of(self._against_backend(result))
        if self._is_at_roofline(decision):
            self._search.close(result.bucket)
        group.summary.raced.add(tokens)
        group.summary.unstable.discard(tokens)
        group.save([decision])
        if result.final or self._is_urgent(result):
            compile_ahead(group, [decision], self._context.budget.end_of_opening)

    def _against_backend(self, result: Result) -> Result:
        """Our kernels must also beat a winner that the backend has from an earlier start."""
        beneath = self.group.beneath
        theirs = beneath.winner_at(result.bucket.tokens) if beneath else None
        if theirs and result.stock_ms / result.winner_ms < theirs.gain * math.exp(MIN_GAIN):
            return dataclasses.replace(result, winner=result.stock, winner_ms=result.stock_ms)
        return result

    def _is_at_roofline(self, decision: Decision) -> bool:
        roofline = roofline_of(decision.environment.device, decision.shape)
        active = decision.active_experts + decision.shape.fused_shared
        return bool(
            roofline and roofline.is_reached(decision.winner_ms, decision.real_tokens, active)
        )

    def _is_urgent(self, result: Result) -> bool:
        """Whether an old winner has won again in a bucket that the traffic singles out.

        On a slow host, the rest of the opening could use up the time for compiling what it serves.
        """
        bucket, shares = result.bucket, {other.share for other in self._done}
        return result.winner in self._inherited[bucket] and bucket.share > 0 and len(shares) > 1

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
        earlier, is_ours = self.group.decisions.get(bucket.tokens), self.group.scope[0].is_ours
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
            *(own_token_range if is_ours else token_range)(bucket.tokens),
            stock=result.stock,
            winner=result.winner,
            stock_ms=result.stock_ms,
            winner_ms=result.winner_ms,
            routing=race_routing(runner, bucket),
            final=result.final,
            at=after(time.time(), [*replaced, *self._leads.untried.values()]),
            active_experts=active_experts,
            busiest_load=busiest_load,
            workload=self._context.settings.workload,
            unsplit=unsplit,
            spread=self._bench.spread_of(bucket, result.winner),
        )

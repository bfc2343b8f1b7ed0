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
from moe_autotune.warmup.install import compile_ahead
from moe_autotune.warmup.interpreted import wide_tiles
from moe_autotune.warmup.searches import search_for
from moe_autotune.warmup.team import Team
from moe_autotune.warmup.tuning import Context, Tuning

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
    budget, will_race = context.budget, any(tuning.to_race for tuning in team.tunings)
    for tuning in team.tunings:
        if will_race or not tuning.leads:
            compile_ahead(tuning, tuning.decisions.values(), budget.end_of_opening)
    backends = [tuning for tuning in team.tunings if not tuning.group.environment.is_ours]
    ours = _open([tuning for tuning in team.tunings if tuning not in backends], context)
    is_waiting = any(
        not (bucket.tokens in tuning.decisions or tuning.is_covered(bucket.tokens))
        for tuning in backends
        for bucket in tuning.to_race
    )
    _in_turn(_GroupRace.finish, ours, budget.end_of_own_share if is_waiting else budget.end_of_race)
    for tuning in backends:
        tuning.to_race = [b for b in tuning.to_race if not tuning.is_covered(b.tokens)]
    theirs = _open(backends, context)
    races = ours + theirs
    _in_turn(_GroupRace.finish, [race for race in races if not race.is_over], budget.end_of_race)
    _in_turn(_GroupRace.go_on, theirs, budget.end_of_race)
    team.hand_in()
    if races:
        # The queue may hold winners that have been beaten since, and is in the order of the races.
        races[0].tuning.runner.pool.cancel(Priority.SERVING)
        for tuning in team.tunings:
            compile_ahead(tuning, _busiest_first(tuning), budget.end)
    team.gather()
    for tuning in backends:
        covered = set(filter(tuning.is_covered, tuning.summary.planned)) - tuning.summary.raced
        tuning.summary.planned = [t for t in tuning.summary.planned if t not in covered]
        tuning.summary.wanted -= covered


def _open(tunings: Iterable[Tuning], context: Context) -> list["_GroupRace"]:
    races = []
    for tuning in (tuning for tuning in tunings if tuning.to_race):
        if own := as_own(tuning.group):
            with context.budget.engine_may_build():
                own.before_race()
        races.append(_GroupRace(tuning, context))
        races[-1].open(context.budget.end_of_opening)
    return races


def _in_turn(
    stage: Callable[["_GroupRace", Deadline], None], races: Sequence["_GroupRace"], end: Deadline
) -> None:
    for done, each in enumerate(races):
        stage(each, Deadline.after(end.left_s / (len(races) - done)))


def _busiest_first(tuning: Tuning) -> list[Decision]:
    order = [*tuning.summary.planned, *(b.tokens for b in tuning.to_race), *tuning.decisions]
    return [tuning.decisions[t] for t in dict.fromkeys(order) if t in tuning.decisions]


class _GroupRace:
    """Runs the search for one layer group, and turns each sound result into a decision."""

    def __init__(self, tuning: Tuning, context: Context) -> None:
        group, counts = tuning.group, ", ".join(str(b.tokens) for b in tuning.to_race)
        seconds = context.budget.end_of_opening.left_s
        log.info(f"tuning [{tuning.name}] for up to {seconds:.0f} s at tokens {counts}")
        assert tuning.forecast.leads
        self.tuning, self._context, self._leads = tuning, context, tuning.forecast.leads
        bench_class = OwnBench if group.environment.is_ours else LiveBench
        self._bench = bench_class(tuning.runner, Deadline.after(0))
        self._inherited = {bucket: self._inherited_at(bucket) for bucket in tuning.to_race}
        self._log_inherited()
        seeds = {bucket: self._seeds(bucket) for bucket in tuning.to_race}
        self._search = search_for(tuning, self._bench, seeds)
        self.is_over = False
        """Whether `finish` has had all the time that it needed."""
        self._done = dict.fromkeys(tuning.to_race, 0.0)
        self._next_report = Deadline.after(0)

    def open(self, deadline: Deadline) -> None:
        """Decide the buckets that have no decision yet."""
        self._context.server.progress("racing", 0, len(self._done))
        undecided = [b for b in self.tuning.to_race if b.tokens not in self.tuning.decisions]
        self._run(self._search.open(undecided), deadline)

    def finish(self, deadline: Deadline) -> None:
        """Improve on the decisions, including those that came from the cache."""
        with_traffic = (b.tokens for b, seeds in self._inherited.items() if seeds and b.share)
        # Serving the old winners again comes before looking for better ones.
        compile_ahead(
            self.tuning, filter(None, map(self.tuning.decisions.get, with_traffic)), deadline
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
        self.tuning.runner.pool.cancel(Priority.RACE)

    def _inherited_at(self, bucket: Bucket) -> dict[Candidate, Environment]:
        """Returns other versions' winners, unless this version has finished a search here."""
        tuning, tokens = self.tuning, bucket.tokens
        if (own := tuning.decisions.get(tokens)) and own.final:
            return {}
        rules, workload = tuning.runner.rules, self._context.settings.workload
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
            source = origin_of(origin, self.tuning.group.environment)
            log.info(f"racing the winners from {source} first, at tokens {', '.join(tokens)}")

    def _seeds(self, bucket: Bucket) -> list[Candidate]:
        """Returns the candidates that are raced whatever the prior thinks of them."""
        tuning, earlier = self.tuning, self.tuning.decisions.get(bucket.tokens)
        imported = imported_seeds(self._leads.imports, tuning.group.family, bucket.tokens)
        wide = wide_tiles(tuning.group)
        winners = [*([earlier.winner] if earlier else []), *self._inherited[bucket]]
        return [*winners, *imported, *self._leads.released, *wide]

    def _run(self, results: Iterator[Result], deadline: Deadline) -> None:
        self._bench.deadline = deadline
        try:
            while not self.tuning.device_is_busy and (result := next(results, None)):
                if self._bench.is_steady(result.bucket):
                    self._keep(result)
                    self._report_progress(result)
                else:
                    self._drop(result.bucket)
        finally:
            self.tuning.summary.timings = self._bench.samples
            self._bench.release()

    def _keep(self, result: Result) -> None:
        tuning, tokens = self.tuning, result.bucket.tokens
        tuning.decisions[tokens] = decision = self._decision_of(self._against_backend(result))
        if self._is_at_roofline(decision):
            self._search.close(result.bucket)
        tuning.summary.raced.add(tokens)
        tuning.summary.unstable.discard(tokens)
        tuning.save([decision])
        if result.final or self._is_urgent(result):
            compile_ahead(tuning, [decision], self._context.budget.end_of_opening)

    def _against_backend(self, result: Result) -> Result:
        """Our kernels must also beat a winner that the backend has from an earlier start."""
        beneath = self.tuning.beneath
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
        unstable = self.tuning.summary.unstable
        unstable.add(bucket.tokens)
        steady = sum(done > 0 and b.tokens not in unstable for b, done in self._done.items())
        if len(unstable) >= max(min(_LEAST_UNSTABLE, len(self._done)), steady + 1):
            self.tuning.device_is_busy = True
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
        bucket, unsplit, runner = result.bucket, result.unsplit, self.tuning.runner
        earlier, is_ours = self.tuning.decisions.get(bucket.tokens), self.tuning.scope[0].is_ours
        if earlier and result.winner.up != result.winner.down:
            # The search may have begun from the earlier winner, and not have met its unsplit form.
            unsplit = unsplit or earlier.unsplit
        known = [*self.tuning.cache.read(Decision, *self.tuning.scope), *filter(None, [earlier])]
        replaced = [decision.at for decision in known if decision.tokens == bucket.tokens]
        active_experts, busiest_load = race_skew(runner, bucket)
        return Decision(
            *self.tuning.scope,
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

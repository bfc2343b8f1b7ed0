"""The bench that the search sees in a server: timings on the live weights."""

from collections import defaultdict

import numpy as np

from moe_autotune.deadline import Deadline
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.inputs import Inputs, RaceInputs
from moe_autotune.measure.routing import RACE_ROUTING, draws_per_timing
from moe_autotune.measure.runner import Runner
from moe_autotune.measure.timers import Stopwatch
from moe_autotune.policy.observed import OBSERVED
from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import HEATS, State

_SKEW_DRAWS = 32
_STEADY_TIMINGS, _STALLS_FORGIVEN = 6, 2
_MAX_SPREAD, _INTERPRETER_SPREAD = 1.2, 3.0


def race_routing(runner: Runner, bucket: Bucket) -> str:
    """Returns the name of the routing to race on: the observed one if it is known here."""
    return OBSERVED if runner.observed.at(bucket.real_tokens) else RACE_ROUTING


def race_skew(runner: Runner, bucket: Bucket) -> tuple[float, float]:
    """Returns this rank's mean active experts and busiest load in a race at this bucket."""
    group, tokens = runner.group, bucket.real_tokens
    if skew := runner.observed.at(tokens):
        return skew.active, skew.loads[0]
    inputs = Inputs(group, bucket.tokens)
    draws = (inputs.draw(tokens, RACE_ROUTING).flatten() for _ in range(_SKEW_DRAWS))
    loads = [np.bincount(ids)[: group.shape.local_experts] for ids in draws]
    return float(np.mean([(each > 0).sum() for each in loads])), float(np.mean([*map(max, loads)]))


class LiveBench:
    """The `Bench` that times candidates on a server's own layers.

    It holds inputs and graphs for one bucket at a time, which bounds its memory.
    """

    def __init__(self, runner: Runner, deadline: Deadline, distribution: str = "") -> None:
        """Without a `distribution`, each bucket has that of `race_routing`."""
        self.samples, self._distribution = 0, distribution
        self._runner, self.deadline = runner, deadline
        self._bucket: Bucket | None = None
        self._inputs: RaceInputs | None = None
        self._launched: set[tuple[Candidate, int]] = set()
        """The candidates that have run on these inputs, each with the number of its routing."""
        self._stopwatches: dict[Candidate, Stopwatch] = {}
        self._stock_ms: dict[Bucket, list[float]] = defaultdict(list)

    def prepare(self, bucket: Bucket, candidate: Candidate) -> bool:
        return self._runner.prepare(candidate, bucket.tokens, Priority.RACE) is not None

    def state(self, bucket: Bucket, candidate: Candidate) -> State:
        return self._runner.state(candidate, bucket.tokens)

    def wait(self) -> None:
        self._runner.pool.wait(self.deadline.left_s)

    def sample(self, bucket: Bucket, candidate: Candidate, routing: int = HEATS) -> float | None:
        if not self.samples:
            # This raises on dummy weights, before "stock won" is recorded for servers with real
            # ones.
            self.check(bucket, self._runner.group.stock(bucket.tokens))
        self.samples += 1
        return self.time(bucket, candidate, routing)

    def time(self, bucket: Bucket, candidate: Candidate, routing: int) -> float | None:
        """Returns the milliseconds of one call, as `sample` does, without counting the timing."""
        if bucket != self._bucket:
            self.release()
            self._bucket = bucket

        def timed() -> float:
            inputs = self._inputs = self._inputs or self._make_inputs(bucket)
            inputs.select(routing)
            if candidate not in self._stopwatches:
                self._stopwatches[candidate] = self._stopwatch(inputs, candidate)
            return self._stopwatches[candidate]() / self.calls(bucket)

        first = candidate not in self._stopwatches or (candidate, routing) not in self._launched
        self._launched.add((candidate, routing))
        latency_ms = self._runner.attempt(candidate, bucket.tokens, timed, first=first)
        if latency_ms and candidate == self._runner.group.stock(bucket.tokens):
            self._stock_ms[bucket].append(latency_ms)
        return latency_ms

    def is_steady(self, bucket: Bucket) -> bool:
        """Whether stock's latest timings agree, if need be at a second attempt.

        If they do not, something else is using the device.
        """
        timings, group = self._stock_ms[bucket], self._runner.group
        spread = _INTERPRETER_SPREAD if group.environment.interpreted else _MAX_SPREAD
        for fresh in (_STEADY_TIMINGS - len(timings), _STEADY_TIMINGS):
            for _ in range(fresh):
                self.sample(bucket, group.stock(bucket.tokens))
            fastest = sorted(timings[-_STEADY_TIMINGS:])[:-_STALLS_FORGIVEN]
            if not fastest or fastest[-1] <= spread * fastest[0]:
                return True
        return False

    def check(self, bucket: Bucket, candidate: Candidate) -> bool:
        return self._runner.check(candidate, bucket.tokens, bucket.real_tokens)

    def spread_of(self, bucket: Bucket, winner: Candidate) -> bool | None:
        """Returns `Decision.spread` for this winner. Only our own kernels depend on it."""
        return None

    def time_left_s(self) -> float:
        return 0 if self._runner.failure else self.deadline.left_s

    def release(self) -> None:
        self._stopwatches.clear()
        self._launched.clear()
        self._bucket = self._inputs = None

    def _make_inputs(self, bucket: Bucket) -> RaceInputs:
        runner = self._runner
        distribution = self._distribution or race_routing(runner, bucket)
        return RaceInputs(runner.group, runner.observed, bucket, distribution, self.calls(bucket))

    def _stopwatch(self, inputs: RaceInputs, candidate: Candidate) -> Stopwatch:
        runner, group = self._runner, self._runner.group
        hidden, draws = inputs.hidden, inputs.draws

        def run(calls: int = len(draws)) -> None:
            for i, routing in enumerate(draws[:calls]):
                group.run(candidate, i % group.num_layers, hidden, *routing)

        if not group.environment.interpreted:
            # One eager call comes first, because a capture cannot load a kernel or survive its
            # error.
            run(calls=1)
        return runner.timer.prepare(run)

    def calls(self, bucket: Bucket) -> int:
        """Returns the number of layer calls in one timing."""
        group = self._runner.group
        if group.environment.interpreted:
            return 1
        return draws_per_timing(group.shape, group.limits.l2_bytes, bucket.real_tokens)

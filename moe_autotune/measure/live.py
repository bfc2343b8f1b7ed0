"""The bench that the search sees in a server: timings on the live weights."""

import math

import torch

from moe_autotune.deadline import Deadline
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.inputs import Inputs, Routing
from moe_autotune.measure.runner import Runner
from moe_autotune.measure.timers import Stopwatch
from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import State
from moe_autotune.workload.routing import RACE_ROUTING

_MIN_CALLS, _MAX_CALLS = 4, 32
_L2_TURNOVERS = 4
_WAIT_S = 0.2


class LiveBench:
    """Holds inputs and graphs for one bucket at a time, which bounds its memory."""

    def __init__(self, runner: Runner, deadline: Deadline) -> None:
        self.samples = 0
        self._runner, self._deadline = runner, deadline
        self._bucket: Bucket | None = None
        self._inputs: tuple[torch.Tensor, list[Routing]] | None = None
        self._stopwatches: dict[Candidate, Stopwatch] = {}

    def prepare(self, bucket: Bucket, candidate: Candidate) -> bool:
        return self._runner.prepare(candidate, bucket.tokens, Priority.RACE) is not None

    def state(self, bucket: Bucket, candidate: Candidate) -> State:
        return self._runner.state(candidate, bucket.tokens)

    def wait(self) -> None:
        self._runner.pool.wait(min(_WAIT_S, self._deadline.left_s))

    def sample(self, bucket: Bucket, candidate: Candidate) -> float | None:
        if bucket != self._bucket:
            self.release()
            self._bucket = bucket

        def timed() -> float:
            if candidate not in self._stopwatches:
                self._stopwatches[candidate] = self._stopwatch(bucket, candidate)
            return self._stopwatches[candidate]() / self.calls(bucket)

        if not self.samples:
            # Raises on dummy weights, before "stock won" is recorded for servers with real ones.
            self.check(bucket, self._runner.adapter.stock(bucket.tokens))
        self.samples += 1
        first = candidate not in self._stopwatches
        return self._runner.attempt(candidate, bucket.tokens, timed, first=first)

    def check(self, bucket: Bucket, candidate: Candidate) -> bool:
        return self._runner.check(candidate, bucket.tokens, bucket.real_tokens)

    def time_left_s(self) -> float:
        return self._deadline.left_s

    def forget(self, candidate: Candidate) -> None:
        self._stopwatches.pop(candidate, None)

    def release(self) -> None:
        self._stopwatches.clear()
        self._bucket = self._inputs = None

    def _stopwatch(self, bucket: Bucket, candidate: Candidate) -> Stopwatch:
        runner, adapter = self._runner, self._runner.adapter
        if self._inputs is None:
            # The same draws whenever the search returns here, so that its timings compare.
            inputs = Inputs(adapter, seed=bucket.tokens)
            hidden = inputs.hidden(bucket.tokens)
            draws = [
                inputs.routing(hidden, RACE_ROUTING, bucket.real_tokens)
                for _ in range(self.calls(bucket))
            ]
            self._inputs = hidden, draws
        hidden, draws = self._inputs

        def run(calls: int = len(draws)) -> None:
            for i, routing in enumerate(draws[:calls]):
                adapter.run(candidate, i % adapter.num_layers, hidden, routing.weights, routing.ids)

        if not adapter.environment.interpreted:
            run(calls=1)  # eagerly first: a capture cannot load a kernel, or survive its error
        return runner.timer.prepare(run)

    def calls(self, bucket: Bucket) -> int:
        """Layers and routing draws per sample: enough to leave L2 as cold as serving does."""
        adapter = self._runner.adapter
        if adapter.environment.interpreted:
            return 1
        bytes_read = adapter.shape.active_experts(bucket.real_tokens) * adapter.shape.expert_bytes
        calls = math.ceil(_L2_TURNOVERS * adapter.limits.l2_bytes / bytes_read)
        return min(max(calls, _MIN_CALLS), _MAX_CALLS)

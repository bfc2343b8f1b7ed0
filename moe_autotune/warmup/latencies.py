"""Keeps a layer's latency rows in step with what it serves."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from moe_autotune.deadline import Deadline
from moe_autotune.measure.builder import Priority
from moe_autotune.measure.profile import profile_latency_ms
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Candidate, Decision, Measurement
from moe_autotune.warmup.install import wait_until_built
from moe_autotune.warmup.server import Progress
from moe_autotune.workload.observed import OBSERVED
from moe_autotune.workload.plan import TOKEN_GRID
from moe_autotune.workload.routing import POWER_LAWS

Point = tuple[int, str]
"""A token count and a distribution."""


class LatencyRows:
    def __init__(
        self,
        runner: Runner,
        winners: Mapping[int, Candidate],
        save: Callable[[Iterable[Measurement]], None],
        *,
        tuned: bool,
    ) -> None:
        self._runner, self._winners, self._save, self._tuned = runner, winners, save, tuned

    def refresh(
        self,
        cached: Iterable[Measurement],
        buckets: Iterable[int],
        raced: Collection[int],
        elsewhere: Sequence[Decision],
    ) -> list[Point]:
        """Withdraw the rows of candidates that are no longer served. Returns what lacks a row.

        So a new winner's rows replace the old ones even if there is no time to measure them.
        `elsewhere` are the decisions that other pools serve. Their rows stand.
        """
        known = {
            (m.tokens, m.distribution): m.candidate
            for m in cached
            if m.tuned == self._tuned
            and m.latency_ms is not None
            # A race may have been opened by a change in routing.
            and not (m.distribution == OBSERVED and m.tokens in raced)
        }
        counts = sorted(t for t in {*TOKEN_GRID, *buckets} if t <= self._runner.adapter.max_tokens)
        points = [(tokens, distribution) for tokens in counts for distribution in POWER_LAWS]
        points += [(tokens, OBSERVED) for tokens in counts if self._runner.observed.at(tokens)]
        missing = [
            (tokens, distribution)
            for tokens, distribution in points
            if (measured := known.get((tokens, distribution))) != self._served(tokens)
            and not any(d.winner == measured and d.low <= tokens <= d.high for d in elsewhere)
        ]
        self._save(self._row(*point, None) for point in missing if point in known)
        return missing

    def measure(self, points: Sequence[Point], deadline: Deadline, progress: Progress) -> int:
        """Returns how many there was time for."""
        runner, measured = self._runner, 0
        for tokens, _ in points:
            if not deadline.passed:
                runner.prepare(self._served(tokens), tokens, Priority.SERVING)
        for tokens, distribution in points:
            candidate = self._served(tokens)
            if wait_until_built(runner, candidate, tokens, deadline) and (
                latency_ms := profile_latency_ms(runner, candidate, tokens, distribution)
            ):
                self._save([self._row(tokens, distribution, latency_ms)])
                measured += 1
                progress("measuring", measured, len(points))
        return measured

    def _served(self, tokens: int) -> Candidate:
        return self._winners.get(tokens) or self._runner.adapter.stock(tokens)

    def _row(self, tokens: int, distribution: str, latency_ms: float | None) -> Measurement:
        adapter = self._runner.adapter
        return Measurement(
            adapter.environment,
            adapter.shape,
            self._tuned,
            tokens,
            distribution,
            self._served(tokens),
            adapter.kernel_source,
            latency_ms,
            time.time(),
        )

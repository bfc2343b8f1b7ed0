"""The race in one bucket: heats find a leader, and a final against stock may promote it."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import Bench
from moe_autotune.search.stats import MIN_PAIRS, Estimate, Noise, judge

MIN_RIVALS = 2
_CONTENDER_SIGMAS = 1.3
_TIE = 0.004
"""Differences below this are not worth a sample, or another kernel to serve with."""
_MAX_PAIRS = 24
_TRIES = 3
"""A timing that looks stalled is taken again, until there have been this many."""
_FAR_BEHIND = math.log(1.6)
"""A candidate's first timing looks stalled if it is this much slower than the best so far."""


@dataclass(frozen=True)
class Result:
    """What a race has found so far: the winner, which may be stock, and both timings."""

    bucket: Bucket
    stock: Candidate
    winner: Candidate
    stock_ms: float
    winner_ms: float
    final: bool = False
    unsplit: Candidate | None = None
    """If the winner's two configs differ, this is the last winner that had one config for both."""


class Race:
    """The timings and the standings of the candidates in one bucket.

    `result` is safe to serve at every moment: it is stock, or a candidate that passed the output
    check and a final against stock.
    """

    def __init__(self, bench: Bench, bucket: Bucket, stock: Candidate, pooled: Noise) -> None:
        self.bucket, self.stock = bucket, stock
        self.leader = stock
        self.result: Result | None = None
        self.estimates: dict[Candidate, Estimate] = {}
        self.tried: set[Candidate] = {stock}
        self.rivals: set[Candidate] = set()
        """The candidates that have been timed beside stock."""
        self.out_of_rivals = False
        """Whether no further candidate is on offer."""
        self.abandoned = False
        """Whether the race was given up, because stock cannot be timed at this bucket."""
        self.samples = 0
        self._bench = bench
        self._noise = Noise(pooled)
        self._latest: dict[Candidate, float] = {}
        self._correct = {stock}
        self._lost_finals = 0
        self._unsplit: Candidate | None = None

    @property
    def is_decided(self) -> bool:
        """Whether stock has met two rivals, or all that there are, as Marlin may offer only one."""
        met_all = self.out_of_rivals and self.tried == {self.stock, *self.rivals}
        return not self.abandoned and (len(self.rivals) >= MIN_RIVALS or met_all)

    def standings(self) -> list[Candidate]:
        return sorted(self.estimates, key=lambda candidate: self.estimates[candidate].mean)

    def withdraw(self) -> None:
        """Forget the result, so that the leader must win a fresh final to be promoted again."""
        self.result = self._unsplit = None

    def run(
        self,
        entrants: Sequence[Candidate],
        in_use: Collection[Candidate],
        heat_samples: int,
        max_samples: int,
    ) -> None:
        """Run a heat among the leader and `entrants`, and then a final if there is a new leader."""
        heat_limit, limit = self.samples + heat_samples, self.samples + max_samples
        self._latest.clear()
        for estimate in self.estimates.values():
            estimate.age(self._noise.sigma)
        for candidate in [self.leader, *entrants][:heat_samples]:
            self._sample(candidate)
        self._settle_close_calls(heat_limit)
        self.leader = self._best_correct(in_use)
        if self.abandoned or self.stock not in self.estimates:
            return
        promoted = self.result is not None and self.result.winner != self.stock
        if self.result and self.result.winner not in self.estimates:
            # The winner has failed since it was promoted, so it is withdrawn.
            self.result, promoted = None, False
        if self.leader != self.stock and not (self.result and self.result.winner == self.leader):
            promoted = self._final(self.leader, limit) or promoted
        if not promoted and not self.abandoned and self._bench.time_left_s() > 0:
            stock_ms = math.exp(self.estimates[self.stock].mean)
            self.result = Result(self.bucket, self.stock, self.stock, stock_ms, stock_ms)

    def _settle_close_calls(self, limit: int) -> None:
        while self.samples < limit and self._can_sample():
            contenders = self._contenders()
            least_known = min(contenders, key=lambda c: self.estimates[c].samples)
            error = self._noise.sigma / math.sqrt(self.estimates[least_known].samples)
            if len(contenders) == 1 or error < _TIE:
                return
            self._sample(least_known)

    def _contenders(self) -> list[Candidate]:
        """Returns the candidates that may still be the fastest, best first."""
        standings = self.standings()
        best, sigma = self.estimates[standings[0]], self._noise.sigma

        def contends(other: Estimate) -> bool:
            error = sigma * math.sqrt(1 / best.samples + 1 / other.samples)
            return other.mean - best.mean <= _CONTENDER_SIGMAS * error

        return [candidate for candidate in standings if contends(self.estimates[candidate])]

    def _best_correct(self, in_use: Collection[Candidate]) -> Candidate:
        """Returns the fastest candidate whose output matches stock's, and drops any that differ."""

        def handicapped(candidate: Candidate) -> float:
            # A lead from few samples is partly luck.
            estimate = self.estimates[candidate]
            luck = self._noise.sigma / math.sqrt(estimate.samples)
            return estimate.mean + luck - _TIE * (candidate in in_use)

        for candidate in sorted(self.estimates, key=handicapped):
            if candidate in self._correct:
                return candidate
            if self._can_sample():
                if self._bench.check(self.bucket, candidate):
                    self._correct.add(candidate)
                    return candidate
                del self.estimates[candidate]
        return self.stock

    def _final(self, challenger: Candidate, limit: int) -> bool:
        """Time the challenger against stock in pairs, and return whether it is promoted.

        Only fresh timings count, because those that made it the leader are biased in its favour.
        """
        pairs: list[tuple[float, float]] = []
        allowed = min(_MAX_PAIRS, (limit - self.samples) // 2)
        verdict = None if allowed >= MIN_PAIRS else False
        while verdict is None and len(pairs) < allowed:
            # Each goes first in turn, so that a steady drift cancels.
            order = (self.stock, challenger)[:: -1 if len(pairs) % 2 else 1]
            times = {candidate: self._sample(candidate) for candidate in order}
            stock, ours = times[self.stock], times[challenger]
            if stock is None or ours is None:
                return False
            pairs.append((stock, ours))
            verdict = judge([stock - ours for stock, ours in pairs], self._noise, self._lost_finals)
        if verdict:
            stock_ms, winner_ms = (math.exp(statistics.fmean(t)) for t in zip(*pairs, strict=True))
            if challenger.up == challenger.down:
                self._unsplit = challenger
            unsplit = None if self._unsplit == challenger else self._unsplit
            self.result = Result(
                self.bucket, self.stock, challenger, stock_ms, winner_ms, unsplit=unsplit
            )
        elif pairs:
            self._lost_finals += 1
        return bool(verdict)

    def _can_sample(self) -> bool:
        return not self.abandoned and self._bench.time_left_s() > 0

    def _sample(self, candidate: Candidate) -> float | None:
        """Returns one timing in log units, or None if the candidate failed or time has run out.

        A stall can only lengthen a timing. So one that is far too long is taken again, and one that
        is far too short shows that the earlier ones were stalled.
        """
        known, outlier = self.estimates.get(candidate), self._noise.outlier
        best = min((estimate.mean for estimate in self.estimates.values()), default=math.inf)
        longest = known.mean + outlier if known else best + _FAR_BEHIND
        values: list[float] = []
        while len(values) < (_TRIES if known else 2) and self._can_sample():
            latency_ms = self._bench.sample(self.bucket, candidate)
            self.samples += 1
            if latency_ms is None:
                self.estimates.pop(candidate, None)
                self.abandoned = candidate == self.stock
                return None
            values.append(math.log(latency_ms))
            if values[-1] <= longest:
                break
        if not values:
            return None
        value = min(values)
        if known and value < known.mean - outlier:
            del self.estimates[candidate]
        elif candidate in self._latest:
            self._noise.add_repeat(self._latest[candidate], value)
        self._latest[candidate] = value
        self.estimates.setdefault(candidate, Estimate()).add(value)
        if candidate != self.stock:
            self.rivals.add(candidate)
        return value

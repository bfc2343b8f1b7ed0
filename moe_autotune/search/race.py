"""The race in one bucket: heats find a leader, and a final against stock may promote it."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from moe_autotune.records import Bucket, Candidate
from moe_autotune.search.bench import HEATS, Bench
from moe_autotune.search.final import Final
from moe_autotune.search.stats import MIN_PAIRS, Estimate, Noise, reconcile

MIN_RIVALS = 2
_CONTENDER_SIGMAS = 1.3
_TIE = 0.004
"""Differences below this are not worth a sample, or another kernel to serve with."""
_MOST_DEFEATS = 2
"""A candidate leaves the race once this many finals have shown that it gains too little."""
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
        self.refused: set[Candidate] = set()
        """The candidates that have failed their check."""
        self.out_of_rivals = False
        """Whether no further candidate is on offer."""
        self.abandoned = False
        """Whether the race was given up, because stock cannot be timed at this bucket."""
        self.samples = 0
        self.progress = 0.0
        """The largest gain on stock that has won a final, in log units."""
        self._bench = bench
        self._noise = Noise(pooled)
        self._latest: dict[Candidate, float] = {}
        self._correct = {stock}
        self._routings = itertools.count(HEATS + 1)
        self._lost_finals = 0
        self._defeats = Counter[Candidate]()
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
        if self.result and self.result.winner not in self.estimates:
            # The winner has failed since it was promoted, so it is withdrawn.
            self.result = None
        if self._may_replace_winner(self.leader):
            self._final(self.leader, (limit - self.samples) // 2)
        if self._winner == self.stock and self._can_sample():
            stock_ms = math.exp(self.estimates[self.stock].mean)
            self.result = Result(self.bucket, self.stock, self.stock, stock_ms, stock_ms)

    @property
    def _winner(self) -> Candidate:
        return self.result.winner if self.result else self.stock

    def _may_replace_winner(self, candidate: Candidate) -> bool:
        return candidate != self.stock and self._lead(candidate) > 0

    def _lead(self, candidate: Candidate) -> float:
        return self.estimates[self._winner].mean - self.estimates[candidate].mean

    def _settle_close_calls(self, limit: int) -> None:
        while self.samples < limit and self._can_sample():
            contenders = self._contenders()
            fewest = min(estimate.samples for _, estimate in contenders)
            if len(contenders) == 1 or self._noise.sigma / math.sqrt(fewest) < _TIE:
                return
            least_known = [c for c, estimate in contenders if estimate.samples < fewest + 0.5]
            for candidate in least_known[: limit - self.samples]:
                self._sample(candidate)

    def _contenders(self) -> list[tuple[Candidate, Estimate]]:
        """Returns the candidates that may still be the fastest, best first."""
        standings = sorted(self.estimates.items(), key=lambda item: item[1].mean)
        best, sigma = standings[0][1], self._noise.sigma

        def contends(other: Estimate) -> bool:
            error = sigma * math.sqrt(1 / best.samples + 1 / other.samples)
            return other.mean - best.mean <= _CONTENDER_SIGMAS * error

        return [(candidate, estimate) for candidate, estimate in standings if contends(estimate)]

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
                self.refused.add(candidate)
                del self.estimates[candidate]
        return self.stock

    def _final(self, challenger: Candidate, pairs: int) -> None:
        """Time the challenger against stock, and promote it if it wins."""
        if pairs < MIN_PAIRS:
            return
        both = self.stock, challenger
        final = Final(self._time, self._noise, {c: self.estimates[c].mean for c in both})
        verdict = final.run(self._routings, pairs, self._lost_finals)
        if not final.gains or not all(candidate in self.estimates for candidate in both):
            return
        self._learn_from(final, challenger)
        if not verdict:
            self._lost_finals += 1
            self._defeats[challenger] += verdict is False
            if self._defeats[challenger] >= _MOST_DEFEATS:
                # The heats' routing may favour it for good, and it would keep others from a final.
                del self.estimates[challenger]
                self.leader = self._winner
        elif self._may_replace_winner(challenger) or self._winner == self.stock:
            self._promote(challenger, final)

    def _learn_from(self, final: Final, challenger: Candidate) -> None:
        stock, ours = self.estimates[self.stock], self.estimates[challenger]
        if abs(final.gain - (stock.mean - ours.mean)) <= self._noise.outlier:
            reconcile(stock, ours, final.gain, len(final.gains))
        else:
            # One of the two was timed wrongly in the heats.
            self.estimates[self.stock] = Estimate(final.stock_time, 1)
            self.estimates[challenger] = Estimate(final.stock_time - final.gain, 1)

    def _promote(self, challenger: Candidate, final: Final) -> None:
        self.progress = max(self.progress, final.gain)
        if challenger.up == challenger.down:
            self._unsplit = challenger
        unsplit = None if self._unsplit == challenger else self._unsplit
        times_ms = math.exp(final.stock_time), math.exp(final.stock_time - final.gain)
        self.result = Result(self.bucket, self.stock, challenger, *times_ms, unsplit=unsplit)

    def _can_sample(self) -> bool:
        return not self.abandoned and self._bench.time_left_s() > 0

    def _time(self, candidate: Candidate, routing: int) -> float | None:
        """Returns one timing in log units, or None if the candidate failed or time has run out."""
        if not self._can_sample():
            return None
        self.samples += 1
        if (latency_ms := self._bench.sample(self.bucket, candidate, routing)) is None:
            self.estimates.pop(candidate, None)
            self.abandoned = candidate == self.stock
            return None
        return math.log(latency_ms)

    def _sample(self, candidate: Candidate) -> None:
        """Add one timing on the heats' routing to the candidate's estimate.

        A stall can only lengthen a timing. So one that is far too long is taken again, and one that
        is far too short shows that the earlier ones were stalled.
        """
        known, outlier = self.estimates.get(candidate), self._noise.outlier
        means = (estimate.mean for estimate in self.estimates.values())
        longest = known.mean + outlier if known else min(means, default=math.inf) + _FAR_BEHIND
        values: list[float] = []
        while len(values) < (_TRIES if known else 2) and self._can_sample():
            if (value := self._time(candidate, HEATS)) is None:
                return
            values.append(value)
            if value <= longest:
                break
        if not values:
            return
        value = min(values)
        if known and value < known.mean - outlier:
            del self.estimates[candidate]
        elif candidate in self._latest:
            self._noise.add_repeat(self._latest[candidate], value)
        self._latest[candidate] = value
        self.estimates.setdefault(candidate, Estimate()).add(value)
        if candidate != self.stock:
            self.rivals.add(candidate)

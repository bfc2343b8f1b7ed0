"""A final: a challenger against stock, in pairs of timings. Times are in log units throughout."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping

from moe_autotune.records import Candidate
from moe_autotune.search.stats import Noise, judge

MAX_PAIRS = 24
_RETAKES = 4
"""The timings of one pair that look stalled are taken again, up to this many times in all."""

Timer = Callable[[Candidate, int], float | None]
"""A function that times a candidate on a numbered routing, or returns None if it cannot."""


class Final:
    """One challenger's timings against stock.

    The heats do not count, because the timings and the routing that made it the leader are biased
    in its favour. Each pair has a routing of its own, so the luck of a routing shows as noise.
    """

    def __init__(self, time: Timer, noise: Noise, expected: Mapping[Candidate, float]) -> None:
        """`expected` has the mean times in the heats: stock's, and then the challenger's."""
        self._time, self._noise, self._expected = time, noise, expected
        self._stock_times: list[float] = []
        self.gains: list[float] = []

    @property
    def gain(self) -> float:
        return statistics.fmean(self.gains)

    @property
    def stock_time(self) -> float:
        return statistics.median(self._stock_times)

    def run(self, routings: Iterator[int], pairs: int, lost_finals: int) -> bool | None:
        """Returns whether the challenger is clearly faster, or None if the pairs do not tell."""
        verdict = None
        while verdict is None and len(self.gains) < min(pairs, MAX_PAIRS):
            if (pair := self._time_pair(next(routings))) is None:
                return None
            stock, challenger = pair
            if earlier := len(self.gains):
                # Two timings share a gain's variance, and the earlier gains' mean has its own.
                spread = math.sqrt(2 * (1 + 1 / earlier))
                self._noise.add_deviation((stock - challenger - self.gain) / spread)
            self._stock_times.append(stock)
            self.gains.append(stock - challenger)
            verdict = judge(self.gains, self._noise, lost_finals)
        return verdict

    def _time_pair(self, routing: int) -> list[float] | None:
        """Returns stock's time and the challenger's, or None if either cannot be timed.

        A heavy routing lengthens both timings, and a stall only one, which is then taken again.
        """
        times: dict[Candidate, float] = {}
        # Each goes first in turn, so that a steady drift cancels.
        for candidate in list(self._expected)[:: -1 if len(self.gains) % 2 else 1]:
            if (time := self._time(candidate, routing)) is None:
                return None
            times[candidate] = time
        for _ in range(_RETAKES):
            excess = {c: max(0, time - self._expected[c]) for c, time in times.items()}
            prompt, late = sorted(excess, key=excess.__getitem__)
            if excess[late] - excess[prompt] <= self._noise.outlier:
                break
            if (time := self._time(late, routing)) is None:
                return None
            if abs(time - times[late]) <= self._noise.outlier / 2:
                break  # It is really this slow, and the shorter of the two would flatter it.
            times[late] = min(time, times[late])
        return [times[candidate] for candidate in self._expected]

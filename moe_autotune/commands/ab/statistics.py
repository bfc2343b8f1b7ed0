"""Whether two sets of throughputs differ: Welch's t interval on their logarithms."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

_CONFIDENCE = 0.95
_STEPS = 200
_MOST_STARTS = 10_000


@dataclass(frozen=True)
class Difference:
    """B's throughput over A's, with its 95% interval."""

    ratio: float
    low: float
    high: float
    smallest_shown: float
    """The smallest difference that these runs could have shown, such as 0.02 for 2%."""
    starts_for_half: int
    """The starts a side that would show half of that, at the same noise."""

    @property
    def verdict(self) -> str:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "no difference shown"


def difference(a: Sequence[float], b: Sequence[float]) -> Difference:
    """Both sides have the same number of values, which is at least 2."""
    logs, count = [[math.log(value) for value in side] for side in (a, b)], len(a)
    first, second = (variance(side) for side in logs)
    # Welch's degrees of freedom are between once and twice those of one side.
    balance = (first + second) ** 2 / (first**2 + second**2) if first or second else 2

    def half_width(starts: int) -> float:
        return t_quantile(round(balance * (starts - 1), 1)) * math.sqrt((first + second) / starts)

    middle, half = fmean(logs[1]) - fmean(logs[0]), half_width(count)
    more = (n for n in range(count, _MOST_STARTS) if half_width(n) <= half / 2)
    ratios = (math.exp(each) for each in (middle, middle - half, middle + half))
    return Difference(next(ratios), next(ratios), next(ratios), math.expm1(half), next(more))


@functools.cache
def t_quantile(freedom: float) -> float:
    """Returns the value within which Student's t lies with 95% probability.

    With t = sqrt(freedom) * tan(angle), the density of the angle is cos(angle) ** (freedom - 1).
    """
    scale = (
        2 * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    )

    def within(thousandths: int) -> float:
        step = math.atan(thousandths / 1000 / math.sqrt(freedom)) / _STEPS
        heights = (math.pow(math.cos((i + 0.5) * step), freedom - 1) for i in range(_STEPS))
        return scale * step * sum(heights)

    return bisect.bisect(range(13_000), _CONFIDENCE, key=within) / 1000

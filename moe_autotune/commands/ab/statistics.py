"""Whether B's figures differ from A's: a t interval on the logarithms of paired runs' ratios."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_FALSE_CLAIMS = 0.04
"""The chance that any interval of a set lies wholly above the truth. Its intervals divide it."""
_LEAST_PAIRS_FOR_DRIFT = 5
"""With fewer pairs, estimating the drift would cost more precision than it brings."""
_STEPS = 200
_ANGLES = 1 << 20


@dataclass(frozen=True)
class Difference:
    """B's figure over A's, with its interval."""

    ratio: float
    low: float
    high: float
    smallest_shown: float
    """The smallest difference that these runs could have shown, such as 0.02 for 2%."""
    starts_for_half: int
    """The starts a side that would show half of that, at the same noise."""


def order_of(starts: int) -> str:
    """Each two runs are a pair, and the pairs take turns in which side is first."""
    return ("ABBA" * starts)[: 2 * starts]


def difference(a: Sequence[float], b: Sequence[float], tests: int = 1) -> Difference:
    """Each side has a value for each pair of `order_of`, of which there are at least 2.

    `tests` is the number of intervals in this one's set, such as one for each concurrency.

    A drift of the host adds as much to the pairs that begin with A as it takes from the others.
    The mean of those two groups' means is free of it, and so is the scatter within each group.
    """
    logs = [math.log(of_b / of_a) for of_a, of_b in zip(a, b, strict=True)]
    groups = [logs[::2], logs[1::2]] if len(logs) >= _LEAST_PAIRS_FOR_DRIFT else [logs]
    means, count = [fmean(group) for group in groups], len(logs)
    squares = sum((x - mean) ** 2 for group, mean in zip(groups, means, strict=True) for x in group)
    variance = squares / (count - len(groups))
    variance_of_mean = variance * sum(1 / len(group) for group in groups) / len(groups) ** 2

    def half_width(starts: int) -> float:
        quantile = t_quantile(starts - len(groups), _FALSE_CLAIMS / tests)
        return quantile * math.sqrt(variance_of_mean * count / starts)

    middle, half = fmean(means), half_width(count)
    more = next(n for n in itertools.count(count) if half_width(n) <= half / 2)
    ratio, low, high = (math.exp(each) for each in (middle, middle - half, middle + half))
    return Difference(ratio, low, high, math.expm1(half), more)


@functools.cache
def t_quantile(freedom: int, tail: float) -> float:
    """Returns the value that Student's t exceeds with the probability `tail`.

    With t = sqrt(freedom) * tan(angle), the density of the angle is cos(angle) ** (freedom - 1).
    """
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    unit = math.pi / 2 / _ANGLES

    def from_zero_to(units: int) -> float:
        step = units * unit / _STEPS
        heights = (math.pow(math.cos((i + 0.5) * step), freedom - 1) for i in range(_STEPS))
        return scale * step * sum(heights)

    units = bisect.bisect(range(_ANGLES), 0.5 - tail, key=from_zero_to)
    return math.sqrt(freedom) * math.tan(units * unit)

"""Timing noise, and the test that a candidate has to pass. Times are in log units throughout."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

MIN_GAIN = math.log(1.02)
MIN_PAIRS = 3
_PROOF_SIGMAS = 3.5
"""The standard errors that a gain must reach. It is high, as the test runs after every pair."""
_SIGMAS_PER_LOST_FINAL = 0.35
"""The bar rises with each lost final, as each challenger is another chance of a false win."""
_GIVE_UP_SIGMAS = 1.5
_OUTLIER_SIGMAS = 6
_LEAST_OUTLIER = math.log(1.15)
_BORROWED_DEGREES = 8
_FIRST_GUESS = 0.03
_DRIFT = 0.01
"""How far clocks and temperature may move a timing between one heat and the next."""


class Noise:
    """An estimate of the spread of repeated timings.

    A bucket's estimate relies on the whole search's `pooled` one until it has enough repeats of its
    own.
    """

    def __init__(self, pooled: Noise | None = None) -> None:
        self._pooled = pooled
        self._squares = 0.0
        self._degrees = 0

    def add_repeat(self, first: float, second: float) -> None:
        self._squares += (first - second) ** 2 / 2
        self._degrees += 1
        if self._pooled:
            self._pooled.add_repeat(first, second)

    @property
    def degrees(self) -> float:
        """The degrees of freedom.

        Successive differences overlap, so each is worth less than one.
        """
        return self._pooled.degrees if self._pooled else max(1, self._degrees / 2)

    @property
    def sigma(self) -> float:
        guess, weight = (
            (self._pooled.sigma, _BORROWED_DEGREES) if self._pooled else (_FIRST_GUESS, 2)
        )
        return math.sqrt((self._squares + weight * guess**2) / (self._degrees + weight))

    @property
    def outlier(self) -> float:
        """How far from a candidate's mean a timing must be for noise not to explain it."""
        return max(_OUTLIER_SIGMAS * self.sigma, _LEAST_OUTLIER)


@dataclass
class Estimate:
    """The running mean of one candidate's log timings."""

    mean: float = 0.0
    samples: float = 0.0

    def add(self, value: float) -> None:
        self.samples += 1
        self.mean += (value - self.mean) / self.samples

    def age(self, sigma: float) -> None:
        """Count the samples so far for less, since the device may have drifted."""
        self.samples = 1 / (1 / self.samples + (_DRIFT / sigma) ** 2)


def judge(gains: Sequence[float], noise: Noise, lost_finals: int) -> bool | None:
    """Returns True to promote, False to give up, or None to time another pair against stock."""
    pairs = len(gains)
    if pairs < MIN_PAIRS:
        return None
    gain = statistics.fmean(gains)
    squares = sum((value - gain) ** 2 for value in gains) + _BORROWED_DEGREES * 2 * noise.sigma**2
    error = math.sqrt(squares / (pairs - 1 + _BORROWED_DEGREES) / pairs)
    sigmas = _PROOF_SIGMAS + _SIGMAS_PER_LOST_FINAL * lost_finals
    # This is Student's t to first order, since early in a search the noise is barely known.
    sigmas *= 1 + (sigmas**2 + 1) / (4 * noise.degrees)
    if gain >= MIN_GAIN and gain >= sigmas * error:
        return True
    return False if gain + _GIVE_UP_SIGMAS * error < MIN_GAIN else None

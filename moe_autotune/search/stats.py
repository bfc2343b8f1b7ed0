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
_ROUTING_LUCK = 0.015
"""How far one timing's draws of routing may favour a tile over another (docs/how-it-works.md)."""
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
        self._count, self._degrees = 0, 0.0

    def add_repeat(self, first: float, second: float) -> None:
        """Successive differences overlap, so each is worth less than one degree of freedom."""
        self.add_deviation((first - second) / math.sqrt(2), degrees=0.5)

    def add_deviation(self, deviation: float, degrees: float = 1) -> None:
        """Add a value that has a mean of zero, and the spread of one timing."""
        self._squares += deviation**2
        self._count += 1
        self._degrees += degrees
        if self._pooled:
            self._pooled.add_deviation(deviation, degrees)

    @property
    def degrees(self) -> float:
        """The degrees of freedom."""
        return self._pooled.degrees if self._pooled else max(1, self._degrees)

    @property
    def sigma(self) -> float:
        guess, weight = (
            (self._pooled.sigma, _BORROWED_DEGREES) if self._pooled else (_FIRST_GUESS, 2)
        )
        return math.sqrt((self._squares + weight * guess**2) / (self._count + weight))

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


def reconcile(stock: Estimate, challenger: Estimate, gain: float, pairs: int) -> None:
    """Move two estimates towards a final's gain, and the less certain of them further.

    Only the gain carries over, because a final's routing is not the heats'.
    """
    surprise = gain - (stock.mean - challenger.mean)
    variance = 1 / stock.samples + 1 / challenger.samples + 2 / pairs
    for estimate, sign in ((stock, 1), (challenger, -1)):
        share = 1 / estimate.samples / variance
        estimate.mean += sign * share * surprise
        estimate.samples /= 1 - share


def judge(gains: Sequence[float], noise: Noise, lost_finals: int) -> bool | None:
    """Returns True to promote, False to give up, or None to time another pair against stock."""
    pairs = len(gains)
    if pairs < MIN_PAIRS:
        return None
    gain = statistics.fmean(gains)
    usual_variance = 2 * noise.sigma**2 + _ROUTING_LUCK**2
    squares = sum((value - gain) ** 2 for value in gains) + _BORROWED_DEGREES * usual_variance
    error = math.sqrt(squares / (pairs - 1 + _BORROWED_DEGREES) / pairs)
    # Each final is another chance of a false win. This bar gives the n-th under 1/n² of the
    # first's chance, so that their sum stays small however long the search goes on.
    sigmas = math.sqrt(_PROOF_SIGMAS**2 + 4 * math.log(1 + lost_finals))
    # This is Student's t to first order, since early in a search the noise is barely known.
    sigmas *= 1 + (sigmas**2 + 1) / (4 * noise.degrees)
    if gain >= MIN_GAIN and gain >= sigmas * error:
        return True
    return False if gain + _GIVE_UP_SIGMAS * error < MIN_GAIN else None

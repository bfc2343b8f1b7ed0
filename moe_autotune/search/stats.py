"""Timing noise, and the test that a candidate has to pass. Times are in log units throughout."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

MIN_GAIN = math.log(1.02)
MIN_PAIRS = 3
_PROOF_SIGMAS = 3.0
"""High, because the test is repeated after every pair and for a few challengers per bucket."""
_GIVE_UP_SIGMAS = 1.5
_BORROWED_DEGREES = 8
_FIRST_GUESS = 0.02
_DRIFT = 0.01
"""How far clocks and temperature may move a timing between one heat and the next."""


class Noise:
    """The spread of repeated timings. A bucket leans on the whole search's until it has its own."""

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
    def sigma(self) -> float:
        guess, weight = (
            (self._pooled.sigma, _BORROWED_DEGREES) if self._pooled else (_FIRST_GUESS, 2)
        )
        return math.sqrt((self._squares + weight * guess**2) / (self._degrees + weight))


@dataclass
class Estimate:
    mean: float = 0.0
    samples: float = 0.0

    def add(self, value: float) -> None:
        self.samples += 1
        self.mean += (value - self.mean) / self.samples

    def age(self, sigma: float) -> None:
        """Count the samples so far for less, since the device may have drifted."""
        self.samples = 1 / (1 / self.samples + (_DRIFT / sigma) ** 2)


def judge(gains: Sequence[float], sigma: float) -> bool | None:
    """From paired timings against stock: promote, give up, or None to time another pair."""
    pairs = len(gains)
    if pairs < MIN_PAIRS:
        return None
    gain = statistics.fmean(gains)
    squares = sum((value - gain) ** 2 for value in gains) + _BORROWED_DEGREES * 2 * sigma**2
    error = math.sqrt(squares / (pairs - 1 + _BORROWED_DEGREES) / pairs)
    if gain >= MIN_GAIN and gain >= _PROOF_SIGMAS * error:
        return True
    return False if gain + _GIVE_UP_SIGMAS * error < MIN_GAIN else None

"""All that the search sees of the world: a live layer, or a recorded sweep."""

from enum import Enum, auto
from typing import Protocol

from moe_autotune.records import Bucket, Candidate

HEATS = 0
"""The number of the routing on which all of a bucket's heats are timed."""


class State(Enum):
    """Whether a candidate can be timed at a bucket."""

    COMPILING = auto()
    READY = auto()
    REJECTED = auto()


class Bench(Protocol):
    """What the search needs in order to compile, time and check candidates."""

    def prepare(self, bucket: Bucket, candidate: Candidate) -> bool:
        """Start compiling the candidate. Returns False, at no cost, if it cannot be tried here."""

    def state(self, bucket: Bucket, candidate: Candidate) -> State: ...

    def wait(self) -> None:
        """Return when a compilation has ended, or after a short while."""

    def sample(self, bucket: Bucket, candidate: Candidate, routing: int = HEATS) -> float | None:
        """Returns one timing of a ready candidate in milliseconds, or None if it cannot run.

        Timings with the same `routing` number have the same draws, and a new number has new ones.
        """

    def check(self, bucket: Bucket, candidate: Candidate) -> bool:
        """Whether the candidate's output matches stock's."""

    def time_left_s(self) -> float: ...

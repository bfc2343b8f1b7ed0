"""A warmup's allowance of time, which the engine's own first-use builds do not use up."""

import contextlib
import time
from collections.abc import Iterator

from moe_autotune.deadline import Deadline

_LEAST_BUILD_S = 0.5
"""A call into the engine that builds and loads nothing takes a hundredth of this."""


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.engine_builds_s = 0.0
        """Spent on the engine's builds, in this rank or while waiting for another."""
        self._began = Deadline.after(0)

    @property
    def spent_s(self) -> float:
        return self.at(0).overdue_s

    def at(self, share: float) -> Deadline:
        """The moment at which this share of the budget is spent."""
        return self._began.shifted(self.engine_builds_s + share * self.seconds)

    @contextlib.contextmanager
    def engine_may_build(self) -> Iterator[None]:
        """If the block is slow, the engine was building, and its time is not counted as ours."""
        began = time.monotonic()
        try:
            yield
        finally:
            if (seconds := time.monotonic() - began) >= _LEAST_BUILD_S:
                self.engine_builds_s += seconds

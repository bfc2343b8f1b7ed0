"""A start's allowance of time, which the engine's own first-use builds do not use up."""

import contextlib
import time
from collections.abc import Iterator

from moe_autotune.deadline import Deadline

_RACE_SHARE = 0.65
"""The share of the budget that the race may take. The rest is for installing and profiling."""
_OPENING_SHARE = 0.8
"""The share that the race may take while a planned bucket still has no decision at all."""
_OWN_SHARE = 0.5
"""The share after which our own kernels leave the rest to a backend that has undecided buckets."""
_LATE_SHARE = 0.1
"""The share for which a rank waits for another that is late to begin or to end its race."""
GRACE_S = 15.0
"""How long past the budget a rank waits for the others."""
_LEAST_BUILD_S = 0.5
"""A call into the engine that takes this long built something. Others take a hundredth of it."""


class Budget:
    """The seconds that a start may spend, and the deadlines of its steps."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.patience_s = seconds, _LATE_SHARE * seconds
        self.engine_builds_s = 0.0
        """The time spent on the engine's builds, in this rank or while waiting for another."""
        self._began = Deadline.after(0)

    @property
    def spent_s(self) -> float:
        return self._at(0).overdue_s

    @property
    def end_of_race(self) -> Deadline:
        return self._at(_RACE_SHARE)

    @property
    def end_of_own_share(self) -> Deadline:
        return self._at(_OWN_SHARE)

    @property
    def end_of_opening(self) -> Deadline:
        return self._at(_OPENING_SHARE)

    @property
    def start_of_install(self) -> Deadline:
        """When all waiting must end, so that there is time to install the winners."""
        return self._at(_OPENING_SHARE + _LATE_SHARE)

    @property
    def end(self) -> Deadline:
        return self._at(1)

    @property
    def end_of_grace(self) -> Deadline:
        return self.end.shifted(GRACE_S)

    def restart(self) -> None:
        """Count from now. Ranks do this when they meet, so that their deadlines agree."""
        self._began = Deadline.after(0).shifted(-self.engine_builds_s)

    @contextlib.contextmanager
    def engine_may_build(self) -> Iterator[None]:
        """If the block is slow, the engine was building, and its time is not counted as ours."""
        began = time.monotonic()
        try:
            yield
        finally:
            if (seconds := time.monotonic() - began) >= _LEAST_BUILD_S:
                self.engine_builds_s += seconds

    def _at(self, share: float) -> Deadline:
        return self._began.shifted(self.engine_builds_s + share * self.seconds)

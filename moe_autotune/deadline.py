"""Points in time that work must not run past."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

Pace = Callable[[Iterable[Any]], Iterable[Any]]
"""A function that passes items on. In a live server it pauses between them, to stall no step."""

_SPELL_S, _PAUSE_S = 0.0001, 0.001


@dataclass(frozen=True)
class Deadline:
    """A point in time on the monotonic clock."""

    monotonic_s: float

    @classmethod
    def after(cls, seconds: float) -> Deadline:
        return cls(time.monotonic() + seconds)

    def shifted(self, seconds: float) -> Deadline:
        return Deadline(self.monotonic_s + seconds)

    @property
    def left_s(self) -> float:
        return max(0.0, self.monotonic_s - time.monotonic())

    @property
    def overdue_s(self) -> float:
        return max(0.0, time.monotonic() - self.monotonic_s)

    @property
    def passed(self) -> bool:
        return self.left_s == 0


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yields the items to a background thread, with a pause after each short spell of work.

    Python lets a thread keep the GIL for 5 ms, for all of which a server's step would stall.
    """
    spell_ends = time.perf_counter() + _SPELL_S
    for item in items:
        if time.perf_counter() > spell_ends:
            time.sleep(_PAUSE_S)
            spell_ends = time.perf_counter() + _SPELL_S
        yield item


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Call a function that may block for ever, such as a read on NFS, or raise TimeoutError.

    The thread is a daemon and not an executor's, since those are joined when the process exits.
    """
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 - raised again in the caller's thread
            future.set_exception(error)

    thread = threading.Thread(target=call, name="moe-autotune-io", daemon=True)
    thread.start()
    thread.join(seconds)
    if not future.done():
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return future.result()

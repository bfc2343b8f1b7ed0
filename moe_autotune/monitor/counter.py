"""Counts a live server's steps by token count, and saves the counts in the background."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from moe_autotune import log
from moe_autotune.deadline import Pace, paced
from moe_autotune.records import DAY_S, LayerShape, Traffic
from moe_autotune.store.spool import compact

T = TypeVar("T")
TokensOf = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[int, int]]
"""A function from a step's result and arguments to its real and its padded token count."""

TICK_S = 1.0
PERIOD_S = 60.0
_BURST_SAVES = 20


class StepCounter:
    """Counts steps in the serving path, and saves the counts from a background thread.

    Engines are killed without exit hooks, so a new token count is saved within a second. Prefill
    brings new counts for hours, so after a burst of early saves they wait for the periodic save.
    """

    def __init__(
        self,
        shapes: Sequence[LayerShape],
        workload: str,
        writer: str,
        save: Callable[[list[Traffic]], None],
    ) -> None:
        self._shapes, self._workload, self._writer, self._save = shapes, workload, writer, save
        self._steps: dict[tuple[int, int], int] = {}
        self._saved: dict[tuple[int, int], int] = {}
        self._before_today: dict[tuple[int, int], int] = {}
        self._saved_at = 0.0
        self._early_saves = _BURST_SAVES
        self._saving = threading.Lock()
        self._stopped = threading.Event()
        self.pace: Pace = iter
        """How the background thread goes through the counts. It pauses only while serving."""
        self.between_steps: list[Callable[[int], None]] = []
        """Each is called in the serving path, with the real tokens of the step that ran last."""
        self.every_tick: Callable[[float], None] = lambda now: None

    def count(self, real_tokens: int, padded_tokens: int) -> None:
        """Count one step. No lock is needed, as only this method writes and readers take a copy."""
        key = (real_tokens, padded_tokens)
        self._steps[key] = self._steps.get(key, 0) + 1

    def after(
        self, step: Callable[..., T], tokens_of: TokensOf, *, ahead: bool = False
    ) -> Callable[..., T]:
        """Returns `step`, wrapped so that its calls are counted. A step of 0 tokens is left out.

        A failure to count never reaches the engine. `ahead` says that `step` only prepares the
        model's run, so the step that ran last is the previous one.
        """
        count, listeners, last_tokens = self.count, self.between_steps, 0

        @functools.wraps(step)
        def counted(*args: Any, **kwargs: Any) -> T:
            nonlocal last_tokens
            result = step(*args, **kwargs)
            try:
                real_tokens, padded_tokens = tokens_of(result, args, kwargs)
                if real_tokens:
                    count(real_tokens, padded_tokens)
                for listener in listeners:
                    listener(last_tokens if ahead else real_tokens)
                last_tokens = real_tokens
            except Exception as error:  # noqa: BLE001 - a release may rename a field
                log.warn_once(f"cannot count steps: {type(error).__name__} in {step.__name__}")
            return result

        return counted

    def steps(self) -> dict[int, int]:
        """Returns the number of steps at each token count, padding included."""
        steps = Counter[int]()
        for (_, padded_tokens), count in self.pace(self._steps.copy().items()):
            steps[padded_tokens] += count
        return steps

    def start(self) -> None:
        self.pace = paced
        threading.Thread(target=self._run, name="moe-autotune-counter", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self.pace = iter
        self._save_changes(time.time())

    def tick(self, now: float) -> None:
        if abs(now - self._saved_at) >= PERIOD_S:
            if len(self._steps) == len(self._saved):
                self._early_saves = min(self._early_saves + 1, _BURST_SAVES)
            self._save_changes(now)
        elif len(self._steps) > len(self._saved) and self._early_saves:
            self._early_saves -= 1
            self._save_changes(now)

    def _run(self) -> None:
        while not self._stopped.wait(TICK_S):
            self.tick(time.time())
            self.every_tick(time.time())

    def _save_changes(self, now: float) -> None:
        with self._saving:
            steps = self._steps.copy()
            if steps == self._saved:
                return
            day = int(now // DAY_S)
            if day != self._saved_at // DAY_S:
                self._before_today = self._saved
            today = (
                (key, count - self._before_today.get(key, 0))
                for key, count in self.pace(steps.items())
            )
            counts = compact({key: count for key, count in today if count}, self.pace)
            self._saved, self._saved_at = steps, now
            self._save(
                [
                    Traffic(shape, self._workload, self._writer, day, counts, now)
                    for shape in self._shapes
                ]
            )

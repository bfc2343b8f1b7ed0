"""Keeps tactics that break a server's start from breaking the next start too.

They act while the engine warms up, where we cannot undo them. So they have an entry in the crash
journal until the start is over.
"""

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from moe_autotune.errors import CacheError, CandidateFaultError, DeviceLostError
from moe_autotune.records import Environment, LayerShape
from moe_autotune.store.deaths import BEAT_S, Death, Ending, Tactics, in_time
from moe_autotune.store.journal import Journal
from moe_autotune.store.launcher import this_launch

_held: dict[str, tuple[TextIO, threading.Event]] = {}
"""The entries that this process has written. While one is open, replicas see that we are alive."""


@dataclasses.dataclass
class Probation:
    """The tactics of one start. Any rank of the server may be given this object, and end it."""

    cache: Path
    environment: Environment
    shape: LayerShape
    tactics: Tactics
    earlier: Sequence[Death] = ()
    entry: str = ""
    """The entry's path. Only one rank has it, and only until the probation has ended."""
    is_over: bool = False
    flags: str = dataclasses.field(default_factory=lambda: this_launch().flags)
    """The first rank's, since a rank on another node may have no launcher."""

    def begin(self) -> None:
        """Raises CacheError if the entry cannot be written."""
        file = self._journal.begin(self.tactics)
        self.entry = str(file.name)
        _held[self.entry] = file, threading.Event()
        threading.Thread(target=_beat, args=_held[self.entry], daemon=True).start()

    def on_another_rank(self, cache: Path) -> "Probation":
        return dataclasses.replace(self, cache=cache, earlier=(), entry="")

    def succeed(self) -> None:
        if self.entry:
            self._journal.record_success([self.tactics], self.earlier)
        self.withdraw()

    def fail(self, ending: Ending = Ending.RAISED) -> None:
        if not self.is_over:
            self._journal.record_failure(self.tactics, ending)
        self.withdraw()

    def withdraw(self) -> None:
        """End the probation of tactics that this start has not put to the test."""
        entry, self.entry, self.is_over = self.entry, "", True
        if entry:
            in_time(self.cache, lambda: Path(entry).unlink(missing_ok=True))
        if entry in _held:
            file, ended = _held.pop(entry)
            ended.set()
            in_time(self.cache, file.close)

    @property
    def _journal(self) -> Journal:
        return Journal(self.cache, self.environment, self.shape, self.flags)


@contextlib.contextmanager
def blaming(current: Callable[[], Probation | None]) -> Iterator[None]:
    """Hold an exception of the engine's start against the tactics, and let it go on."""
    try:
        yield
    except Exception as error:
        ending = Ending.DEVICE_FAULT if isinstance(error, DeviceLostError) else Ending.RAISED
        with contextlib.suppress(CacheError):
            if (probation := current()) and isinstance(error, CandidateFaultError):
                probation.withdraw()
            elif probation and not _comes_from_elsewhere(error):
                probation.fail(ending)
        raise


def _comes_from_elsewhere(error: BaseException | None) -> bool:
    """A collective fails when another rank has died, and a disk or a download may fail at any time.

    Such a death stays unexplained. An engine may raise its own error in the first one's place.
    """
    while error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, OSError) or any("/torch/distributed/" in f for f in files[-1:]):
            return True
        error = error.__cause__ or error.__context__
    return False


def _beat(file: TextIO, ended: threading.Event) -> None:
    # Another rank may have deleted the entry.
    with contextlib.suppress(OSError, ValueError):
        while not ended.wait(BEAT_S) and Path(file.name).exists():
            print(file=file, flush=True)

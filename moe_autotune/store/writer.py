"""Saves records in the background, so that neither a start nor a step waits for the disk."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import uuid
import weakref
from collections.abc import Iterable
from pathlib import Path

import msgpack

from moe_autotune import log
from moe_autotune.deadline import paced
from moe_autotune.errors import CacheError, describe
from moe_autotune.records import Record
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import LOCK_TIMEOUT_S

_PROGRAM = """
import sys
sys.path += sys.argv[3:]
from moe_autotune.store import saver
saver.main(*sys.argv[1:3])
"""


class CacheWriter:
    """Hands records to a saving process (`saver.py`), from a background thread.

    The thread's work depends only on the records that are not saved yet. It keeps those, and hands
    them over again with the next ones, to a new process if the last has died.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = uuid.uuid4().hex[:12]
        self.failures = 0
        self._waiting: list[Record] = []
        self._unsaved = Cache()
        self._process: _SavingProcess | None = None
        self._saving = self._failed = self._given_up = False
        self._changed = threading.Condition()

    def add(self, records: Iterable[Record]) -> None:
        wanted = list(records)
        with self._changed:
            self._waiting.extend(() if self._given_up else wanted)
            if self._waiting and not self._saving:
                threading.Thread(target=self._save, name="moe-autotune-save", daemon=True).start()
                self._saving = True

    def give_up(self) -> None:
        """Save nothing from now on, for a reason that has been logged."""
        self._given_up = True

    def flush(self, timeout_s: float = LOCK_TIMEOUT_S + 1) -> bool:
        """Wait for the pending saves, and return whether everything is on disk."""
        with self._changed:
            done = self._changed.wait_for(lambda: not self._saving, timeout_s)
            # A failed save has already had its own warning.
            if not done and not self._failed:
                log.warn_once(f"the cache {self.path} is slow; saving goes on in the background")
            return done and not (self._failed or self._given_up)

    def _save(self) -> None:
        while records := self._take():
            try:
                self._keep(records)
                self._hand_over(self._unsaved.to_bytes())
            except Exception as error:  # noqa: BLE001 - this thread must live on, to save later
                log.warn_once(f"{describe(error)}; what this server learns is not being saved")
                self._failed = True
                self.failures += 1
            else:
                self._unsaved, self._failed = Cache(), False

    def _keep(self, records: list[Record]) -> None:
        for record in paced(records):
            try:
                # A record that cannot be packed must not stay here, or it would fail every save.
                (alone := Cache([record])).to_bytes()
            except (TypeError, ValueError, OverflowError) as error:
                log.warn_once(f"cannot save a {type(record).__name__}: {describe(error)}")
            else:
                self._unsaved.merge(alone)

    def _hand_over(self, packed: bytes) -> None:
        """If the process has died since the last save, a new one gets the records at once."""
        for is_last_try in (self._process is None, True):
            self._process = self._process or _SavingProcess(self.path)
            if (problem := self._process.save(packed)) is not None:
                break
            self._process = None
            if is_last_try:
                raise CacheError(f"the process that saves the cache {self.path} has died")
        if problem:
            raise CacheError(problem)

    def _take(self) -> list[Record]:
        with self._changed:
            records, self._waiting = self._waiting, []
            self._saving = bool(records)
            self._changed.notify_all()
            return records


class _SavingProcess:
    """A plain subprocess, since an engine's workers are daemonic and may not use `multiprocessing`.

    It starts without `site`, whose hooks could import torch, and ends when this object is dropped.
    """

    def __init__(self, path: Path) -> None:
        folders = [Path(__file__).parents[2], Path(msgpack.__file__).parents[1]]
        command = [sys.executable, "-S", "-P", "-c", _PROGRAM, path.absolute(), str(os.getpid())]
        self.child = subprocess.Popen(
            [*map(str, command + folders)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        # At exit the last save is still to come, so the process is left to notice the end itself.
        weakref.finalize(self, _end, self.child, os.getpid()).atexit = False

    def save(self, packed: bytes) -> str | None:
        """Returns "" once it is saved, the reason why it is not, or None if the process died."""
        assert self.child.stdin and self.child.stdout
        try:
            pickle.dump(packed, self.child.stdin)
            self.child.stdin.flush()
            return str(pickle.load(self.child.stdout))
        except (OSError, EOFError, pickle.UnpicklingError):
            return None


def _end(child: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        child.kill()
        # Leaving the block closes the pipes, and waits for the process.
        with contextlib.suppress(OSError), child:
            pass

"""The saving process, which merges a server's records into the cache file and writes it.

That work grows with the cache. In a thread of the server it would hold the GIL, and so stall steps.
The process reads packed caches from its standard input, and answers each with "" once it is saved,
or with the reason why it is not. It imports neither torch nor numpy.
"""

import contextlib
import os
import pickle
import select
import signal
import sys
import threading
import time
from pathlib import Path

from moe_autotune.deadline import Deadline
from moe_autotune.errors import CacheError, describe
from moe_autotune.records import Routing, Traffic
from moe_autotune.store.cache import Cache, without_collection
from moe_autotune.store.file import PATIENT, read_cache, update_cache
from moe_autotune.store.spool import Counted, Spool

_KEEP_ALL_S = 600
_WATCH_S = 0.5
_SHORT_REST_S = 1.0


class Saver:
    """Saves traffic and routing to the spool, and all other records to the cache itself.

    Where locks do not work, another writer may overwrite a save. So for ten minutes, each later
    save checks that the file still has those records.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._given, self._spool = path, Cache(), Spool(path)
        self._keep_all_until = Deadline.after(0)
        self.fold_in_s: float | None = None
        """How long until `fold` should be called, or None if the cache has all our traffic."""

    @without_collection()
    def save(self, changes: Cache) -> None:
        counted: list[Counted] = [*changes.take_out(Traffic), *changes.take_out(Routing)]
        if has_others := bool(changes.size()):
            self._keep_all_until = Deadline.after(_KEEP_ALL_S)
            self._given.merge(changes)
        if counted:
            self._spool.write(counted)
            self.fold_in_s = 0
        if has_others or (self._given.size() and not read_cache(self._path).covers(self._given)):
            update_cache(self._path, self._given, PATIENT)
        if self._keep_all_until.passed:
            self._given = Cache()
        self.fold()
        # This may be a server's last save, so a short rest is waited out.
        if self.fold_in_s and self.fold_in_s <= _SHORT_REST_S:
            time.sleep(self.fold_in_s)
            self.fold()

    @without_collection()
    def fold(self) -> None:
        if self.fold_in_s is not None:
            # If this fails, the next save tries again.
            self.fold_in_s = None
            self.fold_in_s = self._spool.fold_if_due() or None


def main(path: str, server: str) -> None:
    # Ctrl-C and a service manager signal all of a server's processes, before its last save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(int(server),), daemon=True).start()
    saver = Saver(Path(path))
    while True:
        try:
            # The server sends nothing until it has our answer, so no input is ever buffered here.
            if not select.select([sys.stdin], [], [], saver.fold_in_s)[0]:
                with contextlib.suppress(CacheError, OSError):
                    saver.fold()
                continue
            packed = pickle.load(sys.stdin.buffer)
            os.write(sys.stdout.fileno(), pickle.dumps(_answer(saver, packed)))
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            return


def _answer(saver: Saver, packed: bytes) -> str:
    try:
        saver.save(Cache.from_bytes(packed))
    except Exception as error:  # noqa: BLE001 - the server logs it, and the next save may succeed
        return describe(error)[:1000]
    return ""


def _end_with(server: int) -> None:
    """The input's end is not enough: a fork of the server may hold the pipe, or a save may hang."""
    while os.getppid() == server:
        time.sleep(_WATCH_S)
    os._exit(0)

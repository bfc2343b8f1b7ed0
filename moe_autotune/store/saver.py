"""The saving process, which merges a server's records into the cache file and writes it.

That work grows with the cache. In a thread of the server it would hold the GIL, and so stall steps.
The process reads packed caches from its standard input, and answers each with "" once it is saved,
or with the reason why it is not. It imports neither torch nor numpy.
"""

import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

from moe_autotune.deadline import Deadline
from moe_autotune.errors import describe
from moe_autotune.store.cache import Cache, without_collection
from moe_autotune.store.file import update_cache

_KEEP_ALL_S = 600
_WATCH_S = 0.5
_PATIENCE = 10
"""No step waits for this process, and a rank's last save has no later one to make up for it."""


class Saver:
    """Merges into the file all that it has been given, which makes up for an overwritten save.

    After ten minutes with nothing but traffic and routing it keeps only those, so that a live
    server's saves stay light.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._given = path, Cache()
        self._keep_all_until = Deadline.after(0)

    @without_collection()
    def save(self, changes: Cache) -> None:
        if changes.size() > changes.only_traffic().size():
            self._keep_all_until = Deadline.after(_KEEP_ALL_S)
        self._given.merge(changes)
        update_cache(self._path, self._given, _PATIENCE)
        if self._keep_all_until.passed:
            self._given = self._given.only_traffic()


def main(path: str, server: str) -> None:
    # Ctrl-C and a service manager signal all of a server's processes, before its last save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(int(server),), daemon=True).start()
    saver = Saver(Path(path))
    while True:
        try:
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

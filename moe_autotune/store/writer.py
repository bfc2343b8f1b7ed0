"""Saves records in the background, so that neither a start nor a step waits for the disk."""

import threading
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.errors import CacheError, describe
from moe_autotune.records import RETENTION_S, Record, Routing, Traffic
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import LOCK_TIMEOUT_S, update_cache

_KEEP_ALL_S = 600


class CacheWriter:
    """Merges records into the cache file from a background thread.

    Every save merges all the records that this writer was given, which makes up for a save that
    failed or was overwritten. After ten minutes with nothing but traffic and routing, it keeps only
    those, so that a live server's saves stay light.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = uuid.uuid4().hex[:12]
        self._written = Cache()
        self._waiting: list[Record] = []
        self._traffic = Cache()
        self._keep_all_until = Deadline.after(0)
        self._saving = self._failed = self._given_up = False
        self._changed = threading.Condition()

    def add(self, records: Iterable[Record]) -> None:
        with self._changed:
            self._waiting.extend(() if self._given_up else records)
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
            traffic = [record for record in records if isinstance(record, Traffic | Routing)]
            if len(traffic) < len(records):
                self._keep_all_until = Deadline.after(_KEEP_ALL_S)
            self._written.add(records)
            self._traffic.add(traffic)
            try:
                update_cache(self.path, self._written)
            except CacheError as error:
                log.warn_once(f"{describe(error)}; what this server learns is not being saved")
                self._failed = True
            else:
                self._failed = False
                if self._keep_all_until.passed:
                    self._traffic.trim(time.time() - RETENTION_S)
                    self._written = Cache()
                    self._written.merge(self._traffic)

    def _take(self) -> list[Record]:
        with self._changed:
            records, self._waiting = self._waiting, []
            self._saving = bool(records)
            self._changed.notify_all()
            return records

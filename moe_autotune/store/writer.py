"""Saves records in the background, so that neither a start nor a step waits for the disk."""

import threading
import uuid
from collections.abc import Iterable
from pathlib import Path

from moe_autotune import log
from moe_autotune.errors import CacheError, describe
from moe_autotune.records import Record
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache


class CacheWriter:
    """Every save merges all that this writer was given, which makes up for any failed save."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = uuid.uuid4().hex[:12]
        self._written = Cache()
        self._waiting: list[Record] = []
        self._saving = False
        self._changed = threading.Condition()

    def add(self, records: Iterable[Record]) -> None:
        with self._changed:
            self._waiting.extend(records)
            if self._waiting and not self._saving:
                threading.Thread(target=self._save, name="moe-autotune-save", daemon=True).start()
                self._saving = True

    def flush(self, timeout_s: float) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._saving, timeout_s):
                log.warn_once(f"the cache {self.path} is slow; saving goes on in the background")

    def _save(self) -> None:
        while records := self._take():
            self._written.add(records)
            try:
                update_cache(self.path, self._written)
            except CacheError as error:
                log.warn_once(f"{describe(error)}; what this server learns is not being saved")

    def _take(self) -> list[Record]:
        with self._changed:
            records, self._waiting = self._waiting, []
            self._saving = bool(records)
            self._changed.notify_all()
            return records

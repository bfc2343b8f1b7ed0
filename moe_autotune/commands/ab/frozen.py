"""The cache as B gets it: a copy, so that B's made-up load never reaches the real one."""

import os
import shutil
from pathlib import Path

from moe_autotune.store.deaths import PROVEN, STOPPED, Deaths, journal_of
from moe_autotune.store.file import read_cache


class FrozenCache:
    """A cache and its crash journal, as they were when the comparison began."""

    def __init__(self, cache: Path, scratch: Path) -> None:
        self._kept, self._lent = scratch / "kept", scratch / "lent"
        self.path = self._kept / "cache.msgpack"
        (journal := journal_of(self.path)).mkdir(parents=True)
        self.path.write_bytes(read_cache(cache).to_bytes())
        # The entries of living servers stay behind: without their locks they would be deaths.
        files = [death.entry for deaths in Deaths(cache).by_scope.values() for death in deaths]
        for ending in (PROVEN, STOPPED):
            files += journal_of(os.path.realpath(cache)).glob(f"*{ending}")
        for file in files:
            shutil.copyfile(file, journal / file.name)

    def lend(self) -> Path:
        """Returns a fresh copy for one start. Its path stays, as an engine may hash its flags."""
        shutil.rmtree(self._lent, ignore_errors=True)
        shutil.copytree(self._kept, self._lent)
        return self._lent / self.path.name

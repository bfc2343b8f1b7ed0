"""Agreement between a server's ranks, through the engine's `torch.distributed` store.

There are no collectives, and every wait has a deadline, so a slow or dead rank hangs no other.
"""

import contextlib
import json
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from moe_autotune import log
from moe_autotune.deadline import Deadline

_POLL_S = 0.05


class Ranks:
    def __init__(self, store: Any = None, rank: int = 0, size: int = 1, on_host: int = 1) -> None:
        """With the defaults, a process that is alone."""
        self._store, self.rank, self.size, self.on_host = store, rank, size, on_host
        self._announced: Mapping[str, bool] | None = None

    def announce(self, topics: Mapping[str, bool]) -> None:
        """Only a rank's first announcement counts."""
        if self._announced is None:
            self._announced = topics
            self.publish(f"present/{self.rank}", json.dumps(topics).encode())

    def roll_call(self, to_enter: Deadline, to_announce: Deadline) -> dict[str, dict[int, bool]]:
        """By topic, the ranks that have announced it, and what each said.

        A rank has until `to_enter` to enter `together`. One that has entered may be busy with the
        engine's builds, and has until `to_announce`.
        """
        present = {topic: {self.rank: said} for topic, said in (self._announced or {}).items()}
        for rank in set(range(self.size)) - {self.rank}:
            deadline = to_announce if self.receive(f"entered/{rank}", to_enter) else to_enter
            topics = json.loads(self.receive(f"present/{rank}", deadline) or "{}")
            for topic, said in topics.items():
                present.setdefault(topic, {})[rank] = said
        return present

    def elect(self, topic: str, proposal: int) -> bool:
        """True in the one rank that is proposed first."""
        return self.size == 1 or self._agree(f"leader/{topic}", str(proposal)) == str(self.rank)

    def publish(self, topic: str, data: bytes) -> None:
        """Only the first data on a topic counts."""
        if self.size > 1 and not self._store.check([f"data/{topic}"]):
            self._store.set(f"data/{topic}", data)

    def receive(self, topic: str, deadline: Deadline) -> bytes | None:
        key = f"data/{topic}"
        return bytes(self._store.get(key)) if self._wait([key], deadline) else None

    @contextlib.contextmanager
    def together(self, deadline: Callable[[], Deadline]) -> Iterator[Path | None]:
        """All ranks leave this block at once, however it ends, or at the deadline.

        One that ran ahead would wait in collectives, some of which time out in 100 s.
        Gives a scratch folder that the ranks of this host share, if there are several.
        """
        self.publish(f"entered/{self.rank}", b"1")
        folder = Path(tempfile.mkdtemp(prefix="moe-autotune-")) if self.on_host > 1 else None
        try:
            yield folder and Path(self._agree(f"folder/{socket.gethostname()}", str(folder)))
        finally:
            if self.size > 1:
                self._store.set(f"done/{self.rank}", b"1")
                if not self._wait([f"done/{rank}" for rank in range(self.size)], deadline()):
                    log.warn_once("another rank has not finished tuning; going on without it")
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _agree(self, key: str, proposal: str) -> str:
        return bytes(self._store.compare_set(key, "", proposal)).decode()

    def _wait(self, keys: list[str], deadline: Deadline) -> bool:
        while not self._store.check(keys):
            if deadline.passed:
                return False
            time.sleep(_POLL_S)
        return True

"""Messages between the ranks of one server.

They go through the engine's `torch.distributed` store, pickled as the engines' own are. There are
no collectives, and every wait has a deadline, so a slow or dead rank cannot make another hang.
"""

import collections
import contextlib
import os
import pickle
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.distributed as dist

from moe_autotune import log
from moe_autotune.deadline import Deadline

T = TypeVar("T")

_POLL_S = 0.05
_meetings = collections.Counter[str]()


class Ranks:
    """This process's place among a server's ranks, and its messages to and from them."""

    def __init__(self, store: Any = None, rank: int = 0, size: int = 1, on_host: int = 1) -> None:
        """The defaults describe a process that is alone."""
        self._store, self.rank, self.size, self.on_host = store, rank, size, on_host
        self.have_all_finished = True
        """Whether every rank has reached the end of `together`."""

    def roll_call(
        self, topics: Mapping[str, T], to_enter: Deadline, to_announce: Deadline
    ) -> dict[str, dict[int, T]]:
        """Announce our topics. Returns, by topic, what each rank that has it said about it.

        A rank has until `to_enter` to enter `together`. One that has entered may be busy with the
        engine's builds, and has until `to_announce`.
        """
        self.publish(f"present/{self.rank}", topics)
        present = {topic: {self.rank: said} for topic, said in topics.items()}
        for rank in set(range(self.size)) - {self.rank}:
            deadline = to_announce if self.receive(f"entered/{rank}", to_enter) else to_enter
            theirs = self.receive(f"present/{rank}", deadline) or {}
            for topic, said in theirs.items():
                present.setdefault(topic, {})[rank] = said
        return present

    def agree(self, topic: str, proposal: T) -> T:
        """Returns the first proposal that any rank has made for the topic."""
        if self.size == 1:
            return proposal
        held = self._store.compare_set(f"agreed/{topic}", "", pickle.dumps(proposal))
        return cast(T, pickle.loads(held))

    def await_agreement(self, topic: str, otherwise: T, deadline: Deadline) -> T:
        """Returns another rank's proposal, or at the deadline makes `otherwise` hold for all."""
        self._wait([f"agreed/{topic}"], deadline)
        return self.agree(topic, otherwise)

    def publish(self, topic: str, message: object) -> None:
        """Send a message. Only the first on a topic counts, and later ones are dropped."""
        if self.size > 1 and not self._store.check([f"data/{topic}"]):
            self._store.set(f"data/{topic}", pickle.dumps(message))

    def receive(self, topic: str, deadline: Deadline) -> Any:
        """Returns None if there is no message by the deadline."""
        key = f"data/{topic}"
        return pickle.loads(self._store.get(key)) if self._wait([key], deadline) else None

    @contextlib.contextmanager
    def together(self, deadline: Callable[[], Deadline]) -> Iterator[Path | None]:
        """All ranks leave this block at once, however it ends, or at the deadline.

        A rank that ran ahead would wait in the engine's collectives, some of which time out in
        100 s. This gives a scratch folder that the ranks of this host share, if there are several.
        """
        self.publish(f"entered/{self.rank}", True)
        folder = Path(tempfile.mkdtemp(prefix="moe-autotune-")) if self.on_host > 1 else None
        try:
            yield folder and self.agree(f"folder/{socket.gethostname()}", folder)
        finally:
            if self.size > 1:
                self._store.set(f"done/{self.rank}", b"1")
                if not self._wait([f"done/{rank}" for rank in range(self.size)], deadline()):
                    self.have_all_finished = False
                    log.warn_once("another rank has not finished tuning; going on without it")
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _wait(self, keys: list[str], deadline: Deadline) -> bool:
        while not self._store.check(keys):
            if deadline.passed:
                return False
            time.sleep(_POLL_S)
        return True


def server_ranks(on_host: int, members: Sequence[int] | None = None, step: str = "") -> Ranks:
    """Returns the ranks of one start: `members`, or else all.

    Each must call this once per start, and once for each `step` that comes before the start.
    """
    if not dist.is_initialized():
        return Ranks()
    members = members or range(dist.get_world_size())
    name = f"{step}{members[0]}-{members[-1]}-{len(members)}"
    # A process may warm up several models on one store, so each start gets its own prefix.
    _meetings[name] += 1
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"moe_autotune/{name}/{_meetings[name]}", c10d._get_default_store())
    return Ranks(store, members.index(dist.get_rank()), len(members), min(on_host, len(members)))


def torchrun_ranks() -> Ranks:
    """Returns the processes of a `tune` under torchrun. Each builds the layers of rank 0."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Ranks()
    c10d: Any = dist
    store, rank, size = next(c10d.rendezvous("env://"))
    attempt = f"moe_autotune/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    return Ranks(c10d.PrefixStore(attempt, store), rank, size, int(os.environ["LOCAL_WORLD_SIZE"]))

"""What the crash journal needs to know from a server's launcher, which is its first process.

Only the launcher can tell a stop from a crash. An engine ends its workers with SIGTERM or SIGKILL
in both cases, but the launcher gets SIGTERM or SIGINT only from outside.
"""

import contextlib
import functools
import hashlib
import os
import re
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

VARIABLE = "_MOE_AUTOTUNE_LAUNCH"
_PER_REPLICA = re.compile(
    r"--(.*-)?(host|port|addr|address|uds|rank|gpu-id|api-key|seed|served-model-name)"
    r"|--moe-autotune.*"
)
"""The options in which the replicas of one configuration may differ."""


class Launch(NamedTuple):
    """One run of a server. Both fields are empty in a process that has no known launcher."""

    id: str = ""
    flags: str = ""
    """A digest of the command line."""


def this_launch() -> Launch:
    return Launch(*os.environ.get(VARIABLE, "").split()[1:3])


def flags_digest(arguments: Sequence[str]) -> str:
    kept, is_kept = [], True
    for word in arguments:
        name, *value = word.split("=", 1) if word.startswith("--") else [word]
        if word.startswith("-"):
            name = name.replace("_", "-")
            is_kept = not _PER_REPLICA.fullmatch(name)
        if is_kept:
            kept += [name, *value]
    return hashlib.sha256(ascii(kept).encode()).hexdigest()[:8]


def watch_for_stops(on_stop: Callable[[], None]) -> None:
    """Call this before the workers start. It does nothing in a process that a launcher has started.

    The signal then calls `on_stop`, and goes on to do what it would have done.
    """
    launch = f"{os.getpid()} {uuid.uuid4().hex[:12]} {flags_digest(sys.argv[1:])}"
    is_launcher = os.environ.setdefault(VARIABLE, launch).split()[:1] == [str(os.getpid())]
    if is_launcher and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            previous = signal.getsignal(number)
            if previous not in (None, signal.SIG_IGN):
                signal.signal(number, functools.partial(_stop, on_stop, os.getpid(), previous))


def _stop(
    on_stop: Callable[[], None], launcher: int, previous: Any, number: int, frame: FrameType | None
) -> None:
    # A forked worker inherits this handler.
    if os.getpid() == launcher:
        with contextlib.suppress(Exception):
            on_stop()
    if callable(previous):
        previous(number, frame)
    else:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

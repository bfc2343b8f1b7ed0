"""Runs a command such that all which it starts ends with it, or with this process.

A process group is not enough, as ninja gives each compiler one of its own. They do stay in the
command's session. This file is also the program that ends the session if we are killed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_POLL_S, _KILL_TRIES = 0.05, 100


@contextlib.contextmanager
def in_own_session(
    command: Sequence[str], output: Path, variables: Mapping[str, str] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    with output.open("wb") as file:
        process = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        guard = [sys.executable, "-I", "-S", __file__, str(process.pid)]
        # Leaving this block closes the guard's input, as our death would, and waits for it.
        with subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True):
            yield process
    finally:
        end_session(process.pid)
        process.wait()


def members(session: int) -> dict[int, str]:
    """Returns the names of the session's live processes, by their ids."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            name, _, rest = (path / "stat").read_text(errors="replace").rpartition(")")
            state, _, _, its_session, *_ = rest.split()
            if int(its_session) == session and state != "Z":
                found[int(path.name)] = name.partition("(")[2]
    return found


def end_session(session: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(session, signal.SIGKILL)
    # A process may start another before the signal reaches it.
    for _ in range(_KILL_TRIES):
        if not (left := members(session)):
            return
        for process in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        time.sleep(_POLL_S)


if __name__ == "__main__":
    sys.stdin.read()
    end_session(int(sys.argv[1]))

"""A backend race: runs each backend's trial in a child process, one after another."""

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

from moe_autotune import log
from moe_autotune.backends.ahead import Job
from moe_autotune.backends.rule import against_untuned_default
from moe_autotune.backends.trial import OUTCOME, TASK, Outcome, Task
from moe_autotune.deadline import Deadline
from moe_autotune.errors import UnsupportedError
from moe_autotune.records import DEFAULT_BACKEND, BackendCurve
from moe_autotune.server import Progress

COMMAND = [sys.executable, "-P", "-m", "moe_autotune.backends.trial"]
LEAST_BUILD_S = 600.0
"""A trial may overrun its share of the budget by this much, or by that share if it is larger.

The time is for importing the engine, building the backend's kernels, and timing it.
"""
_DEFAULTS_SHARE = 0.3
"""The default's share of the budget. How many rivals there are is known only after its trial."""
_POLL_S = 0.2
_STAGE = "trying backends"


def race_backends(job: Job, progress: Progress) -> list[Outcome]:
    """Returns the default's outcome, and then one for each rival that is another kernel."""
    budget = Deadline.after(job.settings.budget_s)
    with tempfile.TemporaryDirectory(prefix="moe-autotune-") as name:
        folder = Path(name)
        first = _trial(folder, job, DEFAULT_BACKEND, [], _DEFAULTS_SHARE * budget.left_s)
        if isinstance(first, str):
            raise UnsupportedError(f"the engine's own backend could not be timed: {first}")
        outcomes, default, rivals = [first], first.curve, first.rivals
        # A rival must treat shared experts as the default does, or it would time other work.
        target = job.target._replace(fuse_shared=bool(default.shape.fused_shared))
        job = dataclasses.replace(job, target=target)
        # A slow build must not leave the later backends without time to tune themselves.
        least_s = (1 - _DEFAULTS_SHARE) * job.settings.budget_s / max(1, len(rivals))
        for done, rival in enumerate(rivals):
            progress(_STAGE, 1 + done, 1 + len(rivals))
            share_s = max(least_s, budget.left_s / (len(rivals) - done))
            outcome = _trial(folder, job, rival, [each.curve for each in outcomes], share_s)
            if isinstance(outcome, str):
                log.info(f"{rival} loses, because {outcome}")
                outcomes.append(Outcome(_lost(default, rival, outcome)))
            elif outcome.same_as:
                log.info(
                    f"leaving out {rival}, for which the engine runs {outcome.curve.kernel} too"
                )
            else:
                outcomes.append(outcome)
        progress(_STAGE, 1 + len(rivals), 1 + len(rivals))
    if first.is_tuned:
        return outcomes
    return [each._replace(curve=against_untuned_default(each.curve)) for each in outcomes]


def _trial(
    folder: Path, job: Job, backend: str, earlier: list[BackendCurve], share_s: float
) -> Outcome | str:
    """Returns the outcome, or why there is none."""
    log.info(f"trying the backend {backend}")
    limit_s = share_s + max(share_s, LEAST_BUILD_S)
    job = dataclasses.replace(
        job,
        target=job.target._replace(moe_backend=backend),
        settings=dataclasses.replace(job.settings, budget_s=share_s),
    )
    (folder / TASK).write_bytes(pickle.dumps(Task(job, earlier, limit_s)))
    (folder / OUTCOME).unlink(missing_ok=True)
    deadline, last_line = Deadline.after(limit_s), ""
    with _child(folder) as (process, output):
        for line in _lines(process, output, deadline):
            last_line = line.strip() or last_line
            if line.startswith(log.PREFIX):
                log.info(line.removeprefix(log.PREFIX))
        code = process.poll()
    if (folder / OUTCOME).exists():
        result: Outcome | str = pickle.loads((folder / OUTCOME).read_bytes())
        return textwrap.shorten(result, 300) if isinstance(result, str) else result
    if code is None:
        return f"it did not finish in {limit_s:.0f} s"
    ending = f"signal {-code}" if code < 0 else f"exit code {code}"
    return textwrap.shorten(f"it crashed with {ending}; its last line was: {last_line}", 300)


@contextlib.contextmanager
def _child(folder: Path) -> Iterator[tuple["subprocess.Popen[bytes]", Path]]:
    """Yields the trial's process and the file of its output. It ends with all that it started."""
    output = folder / "output.log"
    with output.open("wb") as file:
        process = subprocess.Popen(
            [*COMMAND, str(folder)],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process, output
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _lines(process: "subprocess.Popen[bytes]", output: Path, deadline: Deadline) -> Iterator[str]:
    """Yields the process's output as it comes, until the process ends or the deadline passes."""
    with output.open(errors="replace") as file:
        while process.poll() is None and not deadline.passed:
            yield from file.readlines()
            time.sleep(_POLL_S)
        yield from file.readlines()


def _lost(default: BackendCurve, backend: str, problem: str) -> BackendCurve:
    race = default.environment, default.shape, default.checkpoint, default.libraries
    return BackendCurve(*race, backend, default.at, problem)

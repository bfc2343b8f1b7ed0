"""A backend race: runs each backend's trial in a child process, one after another."""

import contextlib
import dataclasses
import pickle
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_autotune import log
from moe_autotune.backends import flashinfer
from moe_autotune.backends.ahead import Job
from moe_autotune.backends.rule import against_untuned_default
from moe_autotune.backends.trial import OUTCOME, TASK, NoRace, Outcome, Task
from moe_autotune.deadline import Deadline
from moe_autotune.errors import UnsupportedError, describe
from moe_autotune.records import DAY_S, DEFAULT_BACKEND, BackendCurve, PendingCurve, after
from moe_autotune.server import Progress
from moe_autotune.session import in_own_session, members
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import PATIENT, read_cache, update_cache

COMMAND = [sys.executable, "-P", "-m", "moe_autotune.backends.trial"]
LEAST_BUILD_S = 600.0
"""A trial may overrun its share of the budget by this much, or by that share if it is larger.

The time is for importing the engine, building the backend's kernels, and timing it.
"""
_DEFAULTS_SHARE = 0.3
"""The default's share of the budget. How many rivals there are is known only after its trial."""
_POLL_S, _TICK_S = 0.2, 0.001
_RESUMABLE_S = 7 * DAY_S
_COMPILERS = {"ninja", "nvcc", "cicc", "ptxas", "cc1plus"}
_STAGE = "trying backends"


class Raced(NamedTuple):
    """The outcome of a backend race, which has been saved."""

    curves: list[BackendCurve]
    """The default's curve, and then one for each rival that is another kernel."""
    unfinished: dict[str, int]
    """By backend, how many buckets and latency rows are left. One that is not built has 1."""


class _StillBuildingError(UnsupportedError):
    """A trial ran out of time while it compiled, which says nothing about the backend."""


def race_backends(job: Job, progress: Progress) -> Raced | NoRace:
    """Each rival's curve is saved as it comes. The default is always timed anew."""
    budget, path = Deadline.after(job.settings.budget_s), job.settings.cache
    with tempfile.TemporaryDirectory(prefix="moe-autotune-") as name:
        first = _trial(Path(name), job, DEFAULT_BACKEND, [], _DEFAULTS_SHARE * budget.left_s)
        if isinstance(first, NoRace):
            return first
        if isinstance(first, str):
            raise UnsupportedError(f"the engine's own backend could not be timed: {first}")
        began, pending = _earlier_runs(read_cache(path), first.curve)
        curves, rivals, unfinished = (
            [first.curve],
            first.rivals,
            {DEFAULT_BACKEND: first.unfinished},
        )
        if any("flashinfer_cutlass" in rival for rival in {*rivals} - {*pending}):
            flashinfer.warn_of_long_build()
        # A rival must treat shared experts as the default does, or it would time other work.
        target = job.target._replace(fuse_shared=bool(first.curve.shape.fused_shared))
        job = dataclasses.replace(job, target=target)
        # A slow build must not leave the later backends without time to tune themselves.
        least_s = (1 - _DEFAULTS_SHARE) * job.settings.budget_s / max(1, len(rivals))
        for done, rival in enumerate(rivals):
            progress(_STAGE, 1 + done, 1 + len(rivals))
            share_s = max(least_s, budget.left_s / (len(rivals) - done))
            if rival in pending:
                log.info(f"taking the curve of {rival} from the run that was not finished")
            try:
                outcome = pending.get(rival) or _trial(Path(name), job, rival, curves, share_s)
            except _StillBuildingError as error:
                log.warn_once(describe(error))
                unfinished[rival] = 1
                continue
            assert not isinstance(outcome, NoRace)
            if isinstance(outcome, str):
                log.info(f"{rival} loses, because {outcome}")
                outcome = Outcome(_lost(first.curve, rival, outcome))
            if outcome.same_as:
                kernel = outcome.curve.kernel
                log.info(f"leaving out {rival}, for which the engine runs {kernel} too")
                continue
            curves.append(outcome.curve)
            unfinished[rival] = outcome.unfinished
            if outcome.is_tuned:
                kept = dataclasses.replace(PendingCurve(**vars(outcome.curve)), at=began + _TICK_S)
                update_cache(path, Cache([kept]), PATIENT)
        progress(_STAGE, 1 + len(rivals), 1 + len(rivals))
    # A race that is dated after the pending curves puts an end to them.
    at = began if any(unfinished.values()) else began + 2 * _TICK_S
    curves = [dataclasses.replace(curve, at=at) for curve in curves]
    curves = curves if first.is_tuned else [*map(against_untuned_default, curves)]
    update_cache(path, Cache(curves), PATIENT)
    return Raced(curves, unfinished)


def _earlier_runs(cache: Cache, default: BackendCurve) -> tuple[float, dict[str, Outcome]]:
    """Returns a date that is after every earlier run's, and the outcomes that they have left."""

    def own(kind: type[BackendCurve]) -> list[BackendCurve]:
        key = default.checkpoint, default.libraries
        return [
            c for c in cache.read(kind, default.environment) if (c.checkpoint, c.libraries) == key
        ]

    finished, pending = [curve.at for curve in own(BackendCurve)], own(PendingCurve)
    since = max([time.time() - _RESUMABLE_S, *finished])
    alike = (default.tokens, default.memory_tokens), ((), ())
    usable = (c for c in pending if c.at > since and (c.tokens, c.memory_tokens) in alike)
    began = after(time.time(), [*finished, *(curve.at for curve in pending)])
    return began, {curve.backend: Outcome(BackendCurve(**vars(curve))) for curve in usable}


def _trial(
    folder: Path, job: Job, backend: str, earlier: list[BackendCurve], share_s: float
) -> Outcome | NoRace | str:
    """Returns the outcome, or why there is none."""
    log.info(f"trying the backend {backend}")
    limit_s = share_s + max(share_s, LEAST_BUILD_S)
    job = dataclasses.replace(
        job,
        target=job.target._replace(moe_backend=backend),
        settings=dataclasses.replace(job.settings, budget_s=share_s),
    )
    (folder / TASK).write_bytes(pickle.dumps(Task(job, earlier)))
    (folder / OUTCOME).unlink(missing_ok=True)
    deadline, last_line, output = Deadline.after(limit_s), "", folder / "output.log"
    with in_own_session([*COMMAND, str(folder)], output) as process:
        for line in _lines(process, output, deadline):
            last_line = line.strip() or last_line
            if line.startswith(log.PREFIX):
                log.info(line.removeprefix(log.PREFIX))
        code, running = process.poll(), members(process.pid).values()
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
        result: Outcome | NoRace | str = pickle.loads((folder / OUTCOME).read_bytes())
        return textwrap.shorten(result, 300) if isinstance(result, str) else result
    if code is None and _COMPILERS.intersection(running):
        raise _StillBuildingError(
            f"{backend} was still building its kernels after {limit_s:.0f} s, so it has not raced",
            fix="the same command goes on with the build, and a larger --budget gives it longer",
        )
    if code is None:
        return f"it did not finish in {limit_s:.0f} s"
    ending = f"signal {-code}" if code < 0 else f"exit code {code}"
    return textwrap.shorten(f"it crashed with {ending}; its last line was: {last_line}", 300)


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

"""A backend race: runs each backend's trial in a child process, one after another."""

import contextlib
import dataclasses
import hashlib
import pickle
import re
import signal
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
from moe_autotune.backends.forecast import BackendRace, backend_races
from moe_autotune.backends.rule import DEFAULT_UNTUNED, has_times, with_problem
from moe_autotune.backends.succession import sound_backends, subject_of, would_erase
from moe_autotune.backends.trial import OUTCOME, TASK, NoRace, Outcome, Task
from moe_autotune.deadline import Deadline
from moe_autotune.errors import UnsupportedError
from moe_autotune.offline.ahead import Job
from moe_autotune.records import DAY_S, DEFAULT_BACKEND, BackendCurve, PendingCurve, after
from moe_autotune.server import Progress
from moe_autotune.session import in_own_session, members
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import PATIENT, changing, read_cache, replace_file, update_cache
from moe_autotune.store.sharing import make_folders, share_folder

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
_KILLS = {-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP}
"""The exit codes of a trial that was ended from outside, as by the OOM killer."""
_MOST_STORED_CHARACTERS = 2000
"""The log has an error whole. The cache is spared the pages that a compiler's error can fill."""
_STAGE = "trying backends"


class Raced(NamedTuple):
    """The backend race that the cache now holds. It is the earlier one if this was not whole."""

    curves: BackendRace
    """The default's curve, and then one for each rival that is another kernel."""
    unfinished: dict[str, int]
    """By backend, how many buckets and latency rows its own tuning has left."""
    unjudged: set[str]
    """The backends on which this run owes a verdict."""


class _Failure(NamedTuple):
    """Why a trial has no outcome."""

    problem: str
    where: str
    """Says where its log is. A path is of no use on another host, so it is not stored."""
    was_cut_off: bool = False
    """It was killed or was still compiling, which says nothing about the backend."""


def race_backends(job: Job, progress: Progress) -> Raced | NoRace:
    """Each rival's curve is saved as it comes. The default is always timed anew."""
    budget, path = Deadline.after(job.settings.budget_s), job.settings.cache
    with tempfile.TemporaryDirectory(prefix="moe-autotune-") as name:
        first = _trial(Path(name), job, DEFAULT_BACKEND, [], _DEFAULTS_SHARE * budget.left_s)
        if isinstance(first, NoRace):
            return first
        if isinstance(first, _Failure):
            raise UnsupportedError(
                f"the engine's own backend could not be timed: {first.problem}; {first.where}"
            )
        began, pending = _earlier_runs(cache := read_cache(path), first.curve)
        has_raced, unjudged = sound_backends(_saved_race(cache, first.curve)), set[str]()
        pending = {b: o for b, o in pending.items() if has_times(o.curve) or b not in has_raced}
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
            outcome = pending.get(rival) or _trial(Path(name), job, rival, curves, share_s)
            assert not isinstance(outcome, NoRace)
            if isinstance(outcome, _Failure):
                why = f"because {outcome.problem}; {outcome.where}"
                lost = _lost(first.curve, rival, outcome.problem)
                # A backend that has raced on these versions may have met a full disk or a busy GPU.
                if outcome.was_cut_off or rival in has_raced:
                    log.warn_once(f"{rival} has not raced, {why}")
                    curves.append(lost)
                    unjudged.add(rival)
                    continue
                log.info(f"{rival} loses, {why}")
                outcome = Outcome(lost)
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
    at = began if unjudged or any(unfinished.values()) else began + 2 * _TICK_S
    curves = [dataclasses.replace(curve, at=at) for curve in curves]
    curves = curves if first.is_tuned else with_problem(curves, DEFAULT_UNTUNED)
    unjudged |= {curve.backend for curve in curves if curve.problem == DEFAULT_UNTUNED}
    return Raced(_save(path, curves), unfinished, unjudged)


def _save(path: Path, race: BackendRace) -> BackendRace:
    """Returns the race that the cache then holds."""
    with changing(path, patience=PATIENT) as cache:
        if would_erase(race, earlier := _saved_race(cache, race[0])):
            log.warn_once("this race is not whole, so the cache keeps the earlier one")
            return earlier
        cache.add(race)
    return race


def _saved_race(cache: Cache, default: BackendCurve) -> BackendRace:
    return next((r for r in backend_races(cache) if subject_of(r[0]) == subject_of(default)), [])


def _earlier_runs(cache: Cache, default: BackendCurve) -> tuple[float, dict[str, Outcome]]:
    """Returns a date that is after every earlier run's, and the outcomes that they have left."""

    def own(kind: type[BackendCurve]) -> list[BackendCurve]:
        return [curve for curve in cache.read(kind) if subject_of(curve) == subject_of(default)]

    finished, pending = [curve.at for curve in own(BackendCurve)], own(PendingCurve)
    since = max([time.time() - _RESUMABLE_S, *finished])
    alike = (default.tokens, default.memory_tokens), ((), ())
    recent = (c for c in pending if c.at > since and c.own_kernels == default.own_kernels)
    usable = (c for c in recent if (c.tokens, c.memory_tokens) in alike)
    began = after(time.time(), [*finished, *(curve.at for curve in pending)])
    return began, {curve.backend: Outcome(BackendCurve(**vars(curve))) for curve in usable}


def _trial(
    folder: Path, job: Job, backend: str, earlier: list[BackendCurve], share_s: float
) -> Outcome | NoRace | _Failure:
    log.info(f"trying the backend {backend}")
    limit_s = share_s + max(share_s, LEAST_BUILD_S)
    job = dataclasses.replace(
        job,
        target=job.target._replace(moe_backend=backend),
        settings=dataclasses.replace(job.settings, budget_s=share_s),
    )
    (folder / TASK).write_bytes(pickle.dumps(Task(job, earlier)))
    (folder / OUTCOME).unlink(missing_ok=True)
    deadline, output = Deadline.after(limit_s), folder / "output.log"
    with in_own_session([*COMMAND, str(folder)], output) as process:
        for line in _lines(process, output, deadline):
            if line.startswith(log.PREFIX):
                log.info(line.removeprefix(log.PREFIX))
        code, running = process.poll(), members(process.pid).values()
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
        result: Outcome | NoRace | str = pickle.loads((folder / OUTCOME).read_bytes())
        return _Failure(result, _keep_log(output, job)) if isinstance(result, str) else result
    where = _keep_log(output, job)
    if code is None and _COMPILERS.intersection(running):
        return _Failure(
            f"it was still building its kernels after {limit_s:.0f} s",
            f"the same command goes on with the build, and --budget gives it longer; {where}",
            was_cut_off=True,
        )
    if code is None:
        return _Failure(f"it did not finish in {limit_s:.0f} s", where)
    if code in _KILLS:
        hint = ", as when the host runs out of memory" if code == -signal.SIGKILL else ""
        return _Failure(f"it was killed by signal {-code}{hint}", where, was_cut_off=True)
    ending = f"signal {-code}" if code < 0 else f"exit code {code}"
    last_line = output.read_text(errors="replace").strip().rpartition("\n")[2].strip()
    return _Failure(f"it crashed with {ending}; its last line was: {last_line}", where)


def _keep_log(output: Path, job: Job) -> str:
    """Copy a trial's log beside the cache, where it outlives a pod, and say where it is.

    It replaces the last log of this command and backend, so retries do not fill the disk.
    """
    cache, target = job.settings.cache.resolve(), job.target
    digest = hashlib.sha256(ascii(target).encode()).hexdigest()[:8]
    name = re.sub(r"\W", "_", target.moe_backend)
    path = Path(f"{cache}.trials", f"{name}-{digest}.log")
    try:
        make_folders(path.parent)
        share_folder(path.parent, cache)
        replace_file(path, output.read_bytes())
    except OSError as error:
        return f"its log could not be kept in {path.parent}: {error.strerror}"
    return f"its log is {path}"


def _lines(process: "subprocess.Popen[bytes]", output: Path, deadline: Deadline) -> Iterator[str]:
    """Yields the process's output as it comes, until the process ends or the deadline passes."""
    with output.open(errors="replace") as file:
        while process.poll() is None and not deadline.passed:
            yield from file.readlines()
            time.sleep(_POLL_S)
        yield from file.readlines()


def _lost(default: BackendCurve, backend: str, problem: str) -> BackendCurve:
    race = default.environment, default.shape, default.checkpoint, default.libraries
    stored = textwrap.shorten(problem, _MOST_STORED_CHARACTERS)
    return BackendCurve(*race, backend, default.at, stored, own_kernels=default.own_kernels)

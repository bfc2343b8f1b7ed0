"""Compiler processes that can be killed.

They are plain subprocesses. An engine's workers are daemonic and may not use `multiprocessing`,
and a compiler that aborts in a thread would take the server with it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_autotune.errors import describe
from moe_autotune.measure.builds import Build, note_of, recall, remember

JOB_TIMEOUT_S = 60.0
_WAIT_S = 0.2
"""The longest wait, because the job that the caller needs may have ended just before it."""
_HIDE_GPUS = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")


class CompilerPool:
    """A queue of compile jobs, and the processes that work on it.

    A process starts with its first job, and is replaced if it dies.
    """

    def __init__(self, workers: int, exchange: Path | None = None) -> None:
        """`exchange` is a folder through which the ranks of one host share what they compile."""
        self.builds: dict[str, Build] = {}
        self.workers, self._exchange = workers, exchange
        self._queue: dict[str, tuple[int, str, str, Path]] = {}
        """Each waiting job's priority, line, Triton cache and note, in the order of arrival."""
        self._running: set[str] = set()
        self._threads: list[threading.Thread] = []
        self._children: set[subprocess.Popen[str]] = set()
        self._closed = False
        self._changed = threading.Condition()

    def submit(self, key: str, job: Mapping[str, Any], triton_cache: str, priority: int) -> None:
        """Queue a job. Lower priorities run first, and resubmitting can only move a job forward."""
        with self._changed:
            is_ahead = key in self._queue and self._queue[key][0] <= priority
            if is_ahead or key in self._running or key in self.builds:
                return
            self._queue.pop(key, None)
            if build := recall(note := note_of(json.dumps(job), triton_cache)):
                self.builds[key] = build
                return
            line = json.dumps({**job, "exchange": self._exchange and str(self._exchange)})
            self._queue[key] = priority, line, triton_cache, note
            # A process takes a second to start, so none is added while others have nothing to do.
            if len(self._threads) < min(self.workers, len(self._running) + len(self._queue)):
                self._threads.append(threading.Thread(target=self._serve, daemon=True))
                self._threads[-1].start()
            self._changed.notify_all()

    def cancel(self, priority: int) -> None:
        """Forget the jobs of this priority that have not begun. They can be submitted again."""
        with self._changed:
            self._queue = {key: job for key, job in self._queue.items() if job[0] != priority}

    def wait(self, timeout_s: float) -> None:
        """Wait until some job ends, or until the timeout."""
        with self._changed:
            done = len(self.builds)
            self._changed.wait_for(lambda: len(self.builds) > done, min(timeout_s, _WAIT_S))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for child in self._children:
                _kill(child)
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(1)

    def _serve(self) -> None:
        child: subprocess.Popen[str] | None = None
        while job := self._take():
            key, line, triton_cache, note = job
            try:
                child = child or self._spawn(triton_cache)
                remember(note, build := _ask(child, line))
            except (OSError, ValueError) as error:
                build = Build(error=f"the compiler process failed: {describe(error)}")
                self._reap(child)
                child = None
            with self._changed:
                self.builds[key] = build
                self._running.remove(key)
                self._changed.notify_all()
        self._reap(child)

    def _take(self) -> tuple[str, str, str, Path] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._queue)
            if self._closed:
                return None
            self._running.add(key := min(self._queue, key=lambda key: self._queue[key][0]))
            return key, *self._queue.pop(key)[1:]

    def _spawn(self, triton_cache: str) -> subprocess.Popen[str]:
        paths = {"TRITON_CACHE_DIR": triton_cache, "PYTHONPATH": os.pathsep.join(sys.path)}
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "moe_autotune.measure.compile_worker"],
            env=os.environ | _HIDE_GPUS | paths | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            # In a process group of its own, killing the compiler also kills its assembler.
            start_new_session=True,
        )
        with self._changed:
            self._children.add(child)
            if self._closed:
                _kill(child)
        return child

    def _reap(self, child: subprocess.Popen[str] | None) -> None:
        if child is not None:
            with self._changed:
                self._children.remove(child)
            _kill(child)
            with contextlib.suppress(OSError), child:
                pass  # Leaving the block closes the pipes and waits for the process.


def _ask(child: subprocess.Popen[str], line: str) -> Build:
    assert child.stdin and child.stdout
    alarm = threading.Timer(JOB_TIMEOUT_S, _kill, [child])
    alarm.daemon = True
    alarm.start()
    try:
        print(line, file=child.stdin, flush=True)
        answer = child.stdout.readline()
    finally:
        alarm.cancel()
    if not answer:
        raise ChildProcessError(f"it crashed or ran for over {JOB_TIMEOUT_S:.0f} s")
    return Build(**json.loads(answer))


def _kill(child: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)

"""Servers as the crash journal sees them: a launcher with flags, and a worker that may die."""

import multiprocessing
import os
import signal
import sys
import time

from moe_autotune.store.journal import record_stops

HOUR_S = 3600


def launch(cache, work, flags=("--tp", "2")):
    """Returns the launcher's exit code, once `work` has run in a worker under it."""

    def launcher():
        sys.argv = ["serve", *flags, "--port", str(os.getpid())]
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        record_stops(cache)
        if not (worker := os.fork()):
            try:
                work()
                os._exit(0)
            finally:
                os._exit(1)
        os._exit(os.waitpid(worker, 0)[1] != 0)

    # The worker holds the pipe, so this waits for it too.
    reading, writing = os.pipe()
    process = multiprocessing.get_context("fork").Process(target=launcher)
    process.start()
    os.close(writing)
    with os.fdopen(reading) as pipe:
        pipe.read()
    process.join()
    return process.exitcode


def stop(number=signal.SIGTERM):
    """In a worker: the launcher gets the signal, and its end takes the worker with it."""
    launcher = os.getppid()
    os.kill(launcher, number)
    while os.getppid() == launcher:
        time.sleep(0.002)
    kill()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


class Calendar:
    """Moves `time.time` on, in this process and those that it forks."""

    def __init__(self, monkeypatch):
        self.ahead_s, real = 0.0, time.time
        monkeypatch.setattr(time, "time", lambda: real() + self.ahead_s)

    def wait(self, hours):
        self.ahead_s += hours * HOUR_S

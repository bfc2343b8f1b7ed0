"""Runs work in a process group of its own, and ends all that it started."""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

TIMEOUT_S = 1800


def in_fork(work, log_file):
    """Returns the exit code. Everything printed goes to `log_file`."""
    process = multiprocessing.get_context("fork").Process(target=_run, args=(work, log_file))
    process.start()
    try:
        process.join(TIMEOUT_S)
    finally:
        _end_group(process.pid)
    process.join()
    return process.exitcode


def forked(test):
    """For a test that changes the engine's global state."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with tempfile.TemporaryDirectory() as folder:
            log_file = Path(folder, "log")
            exit_code = in_fork(functools.partial(test, *args, **kwargs), log_file)
            assert exit_code == 0, log_file.read_text()[-6000:]

    return run


def run(command, variables, **options):
    process = subprocess.Popen(
        [str(word) for word in command],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )
    try:
        output, _ = process.communicate(timeout=TIMEOUT_S)
    finally:
        _end_group(process.pid)
    return process.returncode, output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _run(work, log_file):
    os.setsid()
    gc.freeze()  # or each of the engine's many collections walks all that was imported
    sys.stdout = sys.stderr = Path(log_file).open("a", buffering=1)  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    logging.root.handlers = []
    for handler in logging.getLogger("vllm").handlers:
        handler.stream = sys.stdout
    try:
        work()
    except BaseException:  # noqa: BLE001 - reported through the log and the exit code
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # the engine's own children would be waited for


def _end_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)

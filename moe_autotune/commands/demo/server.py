"""A real engine's HTTP server in a child process, on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.errors import AutotuneError
from moe_autotune.monitor.metrics import PREFIX
from moe_autotune.offline.plugin import Launch

_TIMEOUT_S = 3600
"""The limit for a start and for a request. A checkpoint on a CPU needs many minutes for each."""
_STOP_TIMEOUT_S = 20
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    """A client for a running server, with the lines that the plugin has logged in it."""

    url: str
    plugin_log: list[str]

    def complete(self, prompt: str, tokens: int) -> str:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        request = urllib.request.Request(
            f"{self.url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with _direct.open(request, timeout=_TIMEOUT_S) as response:
                return str(json.load(response)["choices"][0]["text"])
        except urllib.error.HTTPError as error:
            answer = error.read().decode(errors="replace")
            raise AutotuneError(f"the server refused the prompt: {answer}") from None

    def metrics(self) -> list[str]:
        """Returns the plugin's lines of /metrics."""
        with _direct.open(f"{self.url}/metrics", timeout=_TIMEOUT_S) as response:
            return [
                line for line in response.read().decode().splitlines() if line.startswith(PREFIX)
            ]

    def is_healthy(self) -> bool:
        try:
            with _direct.open(f"{self.url}/health", timeout=5):
                return True
        except OSError:
            return False


@contextlib.contextmanager
def serving(launch: Launch, log_file: Path, echo: Callable[[str], None]) -> Iterator[Server]:
    """Run the server for this block. Its log goes to `log_file`, and our lines also to `echo`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}", [])
    with log_file.open("w", buffering=1) as file:
        process = subprocess.Popen(
            [*launch.command, "--host", "127.0.0.1", "--port", str(port)],
            env={**launch.environment, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        reader = threading.Thread(target=_relay, args=(process.stdout, file, server, echo))
        reader.start()
        try:
            deadline = Deadline.after(_TIMEOUT_S)
            while not server.is_healthy():
                if process.poll() is not None or deadline.passed:
                    raise AutotuneError(f"the server did not start; its log is {log_file}")
                time.sleep(0.25)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            reader.join(_STOP_TIMEOUT_S)


def _relay(output: IO[str], file: IO[str], server: Server, echo: Callable[[str], None]) -> None:
    with output:
        for line in output:
            file.write(line)
            if message := line.partition(log.PREFIX)[2].rstrip():
                server.plugin_log.append(message)
                echo(f"    {message}")

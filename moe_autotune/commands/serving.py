"""A real engine's HTTP server: a client for one, and a way to run one on loopback."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.errors import AutotuneError, describe
from moe_autotune.monitor.metrics import PREFIX
from moe_autotune.offline.plugin import Launch
from moe_autotune.session import in_own_session

_TIMEOUT_S = 3600
"""The limit for a start and for a request. A checkpoint on a CPU needs many minutes for each."""
_STOP_TIMEOUT_S = 20
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Client:
    """A client for a running server, with the lines that the plugin has logged while it started."""

    url: str
    api_key: str = ""
    plugin_log: list[str] = field(default_factory=list)

    def complete(self, prompt: str, tokens: int, model: str = "") -> str:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"model": model} if model else {}
        return str(json.loads(self._ask("/v1/completions", body))["choices"][0]["text"])

    def model(self) -> dict[str, Any]:
        """Returns the server's description of its model."""
        try:
            model = dict(json.loads(self._ask("/v1/models"))["data"][0])
            return model | {"id": str(model["id"])}
        except (ValueError, LookupError, TypeError):
            raise AutotuneError(f"{self.url}/v1/models names no model") from None

    def metrics(self) -> list[str]:
        """Returns the plugin's lines of /metrics."""
        return [line for line in self._ask("/metrics").splitlines() if line.startswith(PREFIX)]

    def is_healthy(self) -> bool:
        with contextlib.suppress(AutotuneError):
            return self._ask("/health", timeout_s=5) is not None
        return False

    def _ask(self, path: str, body: object = None, timeout_s: float = _TIMEOUT_S) -> str:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        data = json.dumps(body).encode() if body else None
        try:
            request = urllib.request.Request(self.url + path, data, headers)
            with _direct.open(request, timeout=timeout_s) as response:
                return str(response.read().decode())
        except urllib.error.HTTPError as error:
            answer = error.read().decode(errors="replace")
            raise AutotuneError(f"the server refused {path}: {answer}") from None
        except (OSError, ValueError) as error:
            raise AutotuneError(f"{self.url} does not answer ({describe(error)})") from None


@contextlib.contextmanager
def serving(
    launch: Launch, log_file: Path, echo: Callable[[str], None], api_key: str = ""
) -> Iterator[Client]:
    """Run the server for this block. Its log goes to `log_file`, and our lines also to `echo`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = Client(f"http://127.0.0.1:{port}", api_key)
    command = [*launch.command, "--host", "127.0.0.1", "--port", str(port)]
    variables = {**launch.environment, "PYTHONUNBUFFERED": "1"}
    with in_own_session(command, log_file, variables) as process:
        try:
            deadline, is_up = Deadline.after(_TIMEOUT_S), False
            with log_file.open(errors="replace") as output:
                while not is_up:
                    time.sleep(0.25)
                    is_up, has_ended = client.is_healthy(), process.poll() is not None
                    messages = (line.partition(log.PREFIX)[2].rstrip() for line in output)
                    for message in filter(None, messages):
                        client.plugin_log.append(message)
                        echo(f"    {message}")
                    if has_ended or deadline.passed:
                        raise AutotuneError(f"the server did not start; its log is {log_file}")
            yield client
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)

"""A real engine's HTTP server: a client for one, and a way to run one on loopback."""

import contextlib
import http.client
import json
import socket
import subprocess
import textwrap
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_autotune import log
from moe_autotune.deadline import Deadline, call_within
from moe_autotune.errors import AutotuneError, describe
from moe_autotune.masking import masked, secrets_in
from moe_autotune.monitor.metrics import PREFIX
from moe_autotune.offline.plugin import Launch
from moe_autotune.session import in_own_session

COMPLETIONS = "/v1/completions"
PROGRESS_S = 30.0
"""A long wait is reported this often."""
_TIMEOUT_S = 3600
"""The limit for a start and for a completion. A checkpoint on a CPU needs many minutes for each."""
_LOOKUP_TIMEOUT_S = 30.0
_HEALTH_TIMEOUT_S = 5
_STOP_TIMEOUT_S = 20
_LONGEST_QUOTE = 300


@dataclass(frozen=True)
class Client:
    """A client for a running server, with the lines that the plugin has logged while it started.

    It uses no proxy and follows no redirect, so its key goes to `url` alone.
    """

    url: str
    api_key: str = field(default="", repr=False)
    plugin_log: list[str] = field(default_factory=list)

    def complete(self, prompt: str, tokens: int) -> str:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        reply = self._ask(COMPLETIONS, _TIMEOUT_S, body)
        try:
            return str(json.loads(reply)["choices"][0]["text"])
        except (ValueError, LookupError, TypeError):
            raise AutotuneError(f"{self.url} gave no completion: {self.quote(reply)}") from None

    def model(self) -> dict[str, Any]:
        """Returns the server's description of its model."""
        try:
            model = dict(json.loads(self._ask("/v1/models", _LOOKUP_TIMEOUT_S))["data"][0])
            return model | {"id": str(model["id"])}
        except (ValueError, LookupError, TypeError):
            raise AutotuneError(f"{self.url}/v1/models names no model") from None

    def metrics(self) -> list[str]:
        """Returns the plugin's lines of /metrics."""
        lines = self._ask("/metrics", _LOOKUP_TIMEOUT_S).splitlines()
        return [line for line in lines if line.startswith(PREFIX)]

    def is_healthy(self) -> bool:
        with contextlib.suppress(AutotuneError):
            return self._ask("/health", _HEALTH_TIMEOUT_S) is not None
        return False

    def quote(self, reply: str) -> str:
        """Returns a reply as an error may show it: on one short line, and without the key."""
        return " ".join(masked(reply, [self.api_key]).split())[:_LONGEST_QUOTE]

    @contextlib.contextmanager
    def response(
        self, path: str, body: object = None, timeout_s: float | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Yields the server's response. A failure to get or to read it is an AutotuneError."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        url = urllib.parse.urlsplit(self.url + path)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        method, data = ("POST", json.dumps(body).encode()) if body else ("GET", None)
        try:
            with contextlib.closing(kind(url.netloc, timeout=timeout_s)) as connection:
                connection.request(method, url.path, data, headers)
                with connection.getresponse() as response:
                    self._raise_for_status(path, response)
                    yield response
        except http.client.IncompleteRead:
            raise AutotuneError(f"a reply of {self.url} was cut off") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = self.quote(describe(error))
            raise AutotuneError(f"{self.url} does not answer ({cause})") from None

    def _raise_for_status(self, path: str, response: http.client.HTTPResponse) -> None:
        if target := response.getheader("Location"):
            raise AutotuneError(
                f"{self.url} redirects {path} to {self.quote(target)}",
                fix="no redirect is followed, so give the server's own address",
            )
        if response.status != http.HTTPStatus.OK:
            reply = self.quote(response.read().decode(errors="replace"))
            raise AutotuneError(f"{self.url} refused {path} with {response.status}: {reply}")

    def _ask(self, path: str, timeout_s: float, body: object = None) -> str:
        def ask() -> str:
            with self.response(path, body, timeout_s) as response:
                return response.read().decode(errors="replace")

        try:
            # A socket's timeout alone would begin anew with every byte.
            return call_within(timeout_s, ask)
        except TimeoutError as error:
            raise AutotuneError(f"{self.url} does not answer ({describe(error)})") from None


@contextlib.contextmanager
def serving(
    launch: Launch,
    log_file: Path,
    echo: Callable[[str], None],
    api_key: str = "",
    progress: Callable[[str], None] = lambda line: None,
) -> Iterator[Client]:
    """Run the server for this block. Its log goes to `log_file`, and our lines also to `echo`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = Client(f"http://127.0.0.1:{port}", api_key)
    command = [*launch.command, "--host", "127.0.0.1", "--port", str(port)]
    variables = {**launch.environment, "PYTHONUNBUFFERED": "1"}
    with in_own_session(command, log_file, variables) as process:
        try:
            secrets = secrets_in(command, variables)
            _wait_for_start(client, process, log_file, secrets, echo, progress)
            yield client
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT_S)


def _wait_for_start(
    client: Client,
    process: "subprocess.Popen[bytes]",
    log_file: Path,
    secrets: Collection[str],
    echo: Callable[[str], None],
    progress: Callable[[str], None],
) -> None:
    deadline, next_report = Deadline.after(_TIMEOUT_S), Deadline.after(PROGRESS_S)
    is_up, last_line = False, ""
    with log_file.open(errors="replace") as output:
        while not is_up:
            time.sleep(0.1)
            is_up, has_ended = client.is_healthy(), process.poll() is not None
            for line in filter(str.strip, output):
                last_line = line
                if message := line.partition(log.PREFIX)[2].rstrip():
                    client.plugin_log.append(message)
                    echo(f"    {message}")
            # Half of a secret could not be found any more, so the line is masked before it is cut.
            shown = client.quote(masked(last_line, secrets))
            if has_ended or deadline.passed:
                how = f"exited with {process.returncode}" if has_ended else "took over an hour"
                raise AutotuneError(
                    f"the server did not start, as it {how}; {log_file} ends with: {shown}"
                )
            if next_report.passed:
                next_report, waited_s = Deadline.after(PROGRESS_S), _TIMEOUT_S - deadline.left_s
                doing = textwrap.shorten(shown, 100)
                progress(f"the server has been starting for {waited_s:.0f} s; its log: {doing}")

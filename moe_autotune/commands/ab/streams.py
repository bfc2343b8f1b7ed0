"""Sends completion requests to a server, a number at a time, and reads their streams."""

import collections
import contextlib
import json
import math
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_autotune.commands import serving
from moe_autotune.deadline import Deadline
from moe_autotune.errors import AutotuneError
from moe_autotune.offline.plugin import TOP_TOKENS

_POLL_S = 0.2
_EVENTS_BEYOND_TOKENS = 8
"""A stream has an event for each token at most, and a few more, such as the one for its usage."""


@dataclass
class Answer:
    """A server's greedy answer to one prompt."""

    text: str = ""
    prompt_tokens: int = 0
    token_count: int = 0
    tokens: list[str] = field(default_factory=list)
    logprobs: list[dict[str, float]] = field(default_factory=list)
    """At each of `tokens`, the finite log-probabilities of it and of its likeliest rivals.

    Both lists are empty unless they were asked for.
    """

    @property
    def has_logprobs(self) -> bool:
        steps = zip(self.tokens, self.logprobs, strict=True)
        return bool(self.tokens) and all(token in listed for token, listed in steps)


@dataclass(frozen=True)
class Reply:
    """An answer, with the times on the monotonic clock at which it was asked for and came."""

    answer: Answer
    sent_s: float
    first_token_s: float
    last_token_s: float


@dataclass
class Sender:
    """Sends requests to one server, and gives up when it stalls."""

    client: serving.Client
    fields: Mapping[str, object]
    """These go into every request."""
    stall_s: float
    progress: Callable[[str], None]
    _heard_s: float = 0

    def send(
        self, prompts: Sequence[str], tokens: int, concurrency: int, *, logprobs: bool = False
    ) -> list[Reply]:
        """Returns a reply to each prompt, in their order."""
        waiting = collections.deque(enumerate(self._bodies(prompts, tokens, logprobs)))
        ended = queue.SimpleQueue[tuple[int, Reply] | Exception]()

        def work() -> None:
            while True:
                try:
                    number, body = waiting.popleft()
                except IndexError:
                    return
                try:
                    ended.put((number, self._request(body, tokens)))
                except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
                    waiting.clear()
                    ended.put(error)

        self._heard_s = time.monotonic()
        try:
            for _ in range(concurrency):
                # An executor's threads are joined at exit, which a stalled request would prevent.
                threading.Thread(target=work, name="moe-autotune-request", daemon=True).start()
            return self._gather(ended, len(prompts))
        finally:
            waiting.clear()

    def _bodies(
        self, prompts: Sequence[str], tokens: int, logprobs: bool
    ) -> Iterator[dict[str, object]]:
        """The prefix cache serves only requests with one salt, and a repeat gets a new salt.

        Different prompts still share what they begin with, as they do in real traffic.
        """
        salt, repeats = uuid.uuid4().hex, collections.Counter[str]()
        body = {**self.fields, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"logprobs": TOP_TOKENS} if logprobs else {}
        for prompt in prompts:
            repeats[prompt] += 1
            yield body | {"prompt": prompt, "cache_salt": f"{salt}-{repeats[prompt]}"}

    def _gather(
        self, ended: "queue.SimpleQueue[tuple[int, Reply] | Exception]", count: int
    ) -> list[Reply]:
        replies, next_report = dict[int, Reply](), Deadline.after(serving.PROGRESS_S)
        while len(replies) < count:
            with contextlib.suppress(queue.Empty):
                result = ended.get(timeout=_POLL_S)
                if isinstance(result, Exception):
                    raise result
                replies[result[0]] = result[1]
            # One request may wait long for its turn, so only the silence of all is a stall.
            silent_s = time.monotonic() - self._heard_s
            state = f"{len(replies)} of {count} requests are answered"
            if silent_s > self.stall_s:
                raise AutotuneError(
                    f"{self.client.url} has sent no token for {silent_s:.0f} s, and {state}"
                )
            if next_report.passed:
                next_report = Deadline.after(serving.PROGRESS_S)
                self.progress(f"{state}, and the last token came {silent_s:.0f} s ago")
        return [replies[number] for number in range(count)]

    def _request(self, body: Mapping[str, object], tokens: int) -> Reply:
        url, answer, times = self.client.url, Answer(), list[float]()
        sent_s, events = time.monotonic(), 0
        with self.client.response(serving.COMPLETIONS, body) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                if not line.endswith(b"\n") and b"[DONE]" not in line:
                    break
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    if not times:
                        raise AutotuneError(f"a reply of {url} has no choices")
                    answer.token_count = answer.token_count or len(times)
                    return Reply(answer, sent_s, times[0], times[-1])
                if self._add_event(answer, data):
                    times.append(time.monotonic())
                    self._heard_s = times[-1]
                if (events := events + 1) > 2 * tokens + _EVENTS_BEYOND_TOKENS:
                    raise AutotuneError(f"a reply of {url} goes on beyond its {tokens} tokens")
        raise AutotuneError(f"a reply of {url} was cut off, or was no stream")

    def _add_event(self, answer: Answer, data: bytes) -> bool:
        """Returns whether the event has brought tokens."""
        try:
            event = json.loads(data)
            if usage := event.get("usage"):
                answer.prompt_tokens = int(usage["prompt_tokens"])
                answer.token_count = int(usage["completion_tokens"])
            choices = event.get("choices", ()) if usage else event["choices"]
            for choice in choices:
                answer.text += choice["text"]
                if choice.get("logprobs"):
                    _add_logprobs(answer, choice["logprobs"])
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            shown = self.client.quote(data.decode(errors="replace"))
            raise AutotuneError(f"{self.client.url} sent no completion, but: {shown}") from None
        return bool(choices)


def _add_logprobs(answer: Answer, given: Mapping[str, Any]) -> None:
    columns = given["tokens"], given["token_logprobs"], given["top_logprobs"]
    for token, logprob, rivals in zip(*columns, strict=True):
        listed = {**(rivals or {}), token: logprob}
        answer.tokens.append(str(token))
        # An engine writes NaN as null.
        finite = {str(t): p for t, p in listed.items() if p is not None and math.isfinite(p)}
        answer.logprobs.append(finite)

"""One run of `ab`: a start of a server, or a round on a running one, at each concurrency."""

import dataclasses
import math
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moe_autotune.commands.ab.load import Load, Sizes, random_text
from moe_autotune.commands.ab.streams import Answer, Reply, Sender
from moe_autotune.errors import AutotuneError

_CHECKED_TOKENS = 32
_MOST_KEPT_ANSWERS = 64


@dataclass(frozen=True)
class Timings:
    """TTFT is the time to the first token, and TPOT the time per token after it."""

    tokens_per_s: float
    """The throughput in output tokens."""
    median_ttft_ms: float
    p99_ttft_ms: float
    median_tpot_ms: float
    p99_tpot_ms: float


@dataclass(frozen=True)
class Measured:
    """What a run has found at one concurrency."""

    concurrency: int
    timings: Timings
    answers: Sequence[Answer]
    """The answers to the load's `checked_prompts`."""
    miscounted: Sequence[int] = ()
    """If an answer had another number of tokens than was asked for, these are the two numbers."""
    client_busy: float = 0
    """The share of the timed load during which this process was computing."""


@dataclass(frozen=True)
class Run:
    """All that one run has found."""

    side: str
    model: str
    sizes: Sizes
    """The sizes of its requests, as they were fitted to the server."""
    measured: Sequence[Measured]
    is_real: bool = True
    """It is False if the server ran under emulation or on the dry device."""
    tables: Sequence[str] = ()
    """The digests of the config tables that the server served."""

    def openings(self, concurrency: int) -> dict[str, str]:
        """Returns the answers to our own prompts, which unlike the user's may be shown."""
        answers = next(each.answers for each in self.measured if each.concurrency == concurrency)
        texts = (answer.text for answer in answers[::2])
        return dict(zip(self.sizes.openings, texts, strict=False))

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Run":
        measured = [
            Measured(
                **each
                | {"timings": Timings(**each["timings"])}
                | {"answers": [Answer(**answer) for answer in each["answers"]]}
            )
            for each in plain["measured"]
        ]
        return cls(**{**plain, "sizes": Sizes(**plain["sizes"]), "measured": measured})


def fitted(load: Load, sender: Sender, context: int) -> Sizes:
    """Returns sizes that fit the context, which is 0 if it is not known."""
    sizes = load.sizes.within(context) if context else load.sizes
    if load.prompts:
        return sizes
    # Text is safe on any server, whereas a token id beyond the vocabulary may crash one.
    characters = sizes.input_tokens
    for _ in range(2):
        (reply,) = sender.send([random_text(characters, random.Random(0))], 1, 1)
        if reply.answer.prompt_tokens < 1:
            raise AutotuneError("the server does not count a prompt's tokens", fix="give --prompts")
        characters = max(1, characters * sizes.input_tokens // reply.answer.prompt_tokens)
    return dataclasses.replace(sizes, characters=characters)


def measure(sender: Sender, load: Load, concurrency: int, seed: int) -> Measured:
    """Warm the server up, time it, and then collect the answers that are compared.

    Those come at the same concurrency, because the kernel and its config depend on the batch.
    """
    prompts, tokens = load.timed_prompts(concurrency, seed), load.sizes.output_tokens
    few_tokens = min(tokens, _CHECKED_TOKENS)
    sender.progress(f"{len(prompts)} requests, {concurrency} at a time")
    sender.send(prompts[:concurrency], few_tokens, concurrency)

    began_s, computed_s = time.monotonic(), time.process_time()
    timed = sender.send(prompts, tokens, concurrency)
    busy = (time.process_time() - computed_s) / (time.monotonic() - began_s)

    checked = sender.send(load.checked_prompts(concurrency), few_tokens, concurrency, logprobs=True)
    answers = [reply.answer for reply in checked]
    counts = [(reply.answer.token_count, tokens) for reply in timed]
    counts += [(len(each.tokens) or each.token_count, few_tokens) for each in answers]
    miscounted = next((pair for pair in counts if pair[0] != pair[1]), ())
    return Measured(concurrency, _timings(timed), answers[:_MOST_KEPT_ANSWERS], miscounted, busy)


def _timings(replies: Sequence[Reply]) -> Timings:
    seconds = max(r.last_token_s for r in replies) - min(r.sent_s for r in replies)
    ttfts = [r.first_token_s - r.sent_s for r in replies]
    tpots = [(r.last_token_s - r.first_token_s) / max(1, r.answer.token_count - 1) for r in replies]
    tokens = sum(reply.answer.token_count for reply in replies)
    return Timings(tokens / seconds, *_median_and_p99_ms(ttfts), *_median_and_p99_ms(tpots))


def _median_and_p99_ms(seconds: Sequence[float]) -> tuple[float, float]:
    ordered = sorted(seconds)
    return 1000 * statistics.median(ordered), 1000 * ordered[math.ceil(0.99 * len(ordered)) - 1]

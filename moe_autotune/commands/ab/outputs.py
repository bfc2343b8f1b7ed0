"""Whether B's answers are A's, up to rounding.

Rounding changes a greedy answer where two tokens are nearly tied, so texts cannot be compared.
Log-probabilities can, for as long as both sides have seen the same text. They come from the
answers' own decoding steps: scoring a given text would run only the kernels for prefill.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from moe_autotune.commands.ab.run import Run
from moe_autotune.commands.ab.streams import Answer

LEAST_LIMIT = 0.75
"""A may repeat itself exactly, while a right B rounds otherwise.

In `benchmarks/ab_outputs.py`, 16-bit activations in place of fp8 give a gap of up to 0.35, and
broken kernels one of about 2.
"""
MOST_LIMIT = 2.0
"""Beyond this, a limit would let broken kernels pass."""
_TIMES_OWN_GAP = 2
_LARGEST_GAP = 3.0
"""Now and then rounding sends a token to another expert, which must not outweigh other answers."""


@dataclass(frozen=True)
class Agreement:
    """How far the sides' answers are apart. Each figure is a `gap`."""

    gap: float
    """The largest between the first run of A and a run of B, at the same concurrency."""
    run: int
    concurrency: int
    """The run of B that has it, counted from 1, and its concurrency."""
    own_gap: float
    """The largest between the first run of A and any of A, at any concurrencies."""
    limit: float


def agreement(runs: Sequence[Run]) -> Agreement:
    """The first run is A's, and at least one is B's."""
    found, number, concurrency = max(
        (gap(a.answers, b.answers), number, b.concurrency)
        for number, run in enumerate(runs, 1)
        if run.side == "B"
        for a, b in zip(runs[0].measured, run.measured, strict=True)
    )
    return Agreement(found, number, concurrency, own := own_gap(runs), limit_for(own))


def own_gap(runs: Sequence[Run]) -> float:
    """Another start or another batch changes the order of A's sums, and so its rounding."""
    of_a = [each for run in runs if run.side == "A" for each in run.measured]
    return max(gap(a.answers, b.answers) for a, b in itertools.product(runs[0].measured, of_a))


def limit_for(own: float) -> float:
    return max(LEAST_LIMIT, _TIMES_OWN_GAP * own)


def gap(ours: Sequence[Answer], theirs: Sequence[Answer]) -> float:
    """Returns the mean, over the prompts that both have answered, of `answer_gap`."""
    return fmean(map(answer_gap, ours, theirs))


def answer_gap(a: Answer, b: Answer) -> float:
    """Returns the largest difference in the log-probability of a token that either has chosen.

    It goes up to the first step in which they choose differently, and includes it.
    """
    if not (a.has_logprobs and b.has_logprobs):
        return _LARGEST_GAP
    largest = 0.0
    for token_a, token_b, of_a, of_b in zip(
        a.tokens, b.tokens, a.logprobs, b.logprobs, strict=False
    ):
        # A token that a side does not list is at most as likely there as the last that it lists.
        in_b, in_a = of_b.get(token_a, min(of_b.values())), of_a.get(token_b, min(of_a.values()))
        largest = max(largest, of_a[token_a] - in_b, of_b[token_b] - in_a)
        if token_a != token_b:
            break
    return min(largest, _LARGEST_GAP)

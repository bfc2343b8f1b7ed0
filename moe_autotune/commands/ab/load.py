"""What `ab` asks of a server: how many requests at a time, and with which prompts."""

import bisect
import dataclasses
import itertools
import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.errors import InputError
from moe_autotune.formats.text import read_nested
from moe_autotune.policy import traffic

OPENINGS = (
    "The capital of France is",
    "1, 2, 3,",
    "def main():",
    "Once upon a time, there was",
    "Water boils at a lower temperature on a mountain because",
    "Dear customer, thank you for",
    "SELECT name, COUNT(*) FROM",
    "Die Hauptstadt von Deutschland ist",
)
"""Prompts whose answers are compared, beside those of the load. Only these are ever printed."""
_WORDS = (
    "area army baby back ball band bank base bill bird blue boat body book call card care case "
    "cell city club code cold cost dark data date deal deep door draw drop east edge face fact "
    "fall farm fast file film find fire fish food foot form free game girl give goal gold good "
    "grow hair half hand hard head help high hold home hope hour idea iron join keep kind king "
    "know lake land last lead life line list long look love main make mind moon move name near "
    "news note open page park part plan play race rain read rest road rock room rule salt ship "
    "shop side sign size snow song star stop talk team test time town tree turn view walk wind"
)
"""They are equally long and common, so a tokenizer gives random texts of them equal lengths."""
_WAVES = 8
"""By default, a load has this many times as many requests as it sends at a time."""
_CHECKED_REQUESTS = 16
_LEAST_STEPS = 1000
_MOST_AT_A_TIME = 512
"""A step with more tokens than this is taken to be prefill."""
_SHARES_OF_STEPS = (0.1, 0.5, 0.9)


@dataclass(frozen=True)
class Sizes:
    """The length of a request."""

    input_tokens: int
    output_tokens: int
    characters: int = 0
    """The length of a random prompt that has `input_tokens`, once a server has counted them."""

    @property
    def openings(self) -> list[str]:
        """No tokenizer makes more than a token of a character of these, so they fit."""
        return [opening[: self.input_tokens] for opening in OPENINGS]

    def within(self, context: int) -> "Sizes":
        """The engines keep a few tokens of the context to themselves."""
        room = context - context // 8
        if self.input_tokens + self.output_tokens <= room:
            return self
        output = min(self.output_tokens, max(context // 4, room - self.input_tokens, 1))
        return Sizes(min(self.input_tokens, room - output), output)


@dataclass(frozen=True)
class Load:
    """The requests with which `ab` loads each start."""

    concurrencies: Sequence[int]
    sizes: Sizes
    requests: int = 0
    """The number of requests at each concurrency. If it is 0, it grows with the concurrency."""
    prompts: Sequence[str] = ()
    """The user's own, in place of random ones."""
    stall_s: float = 300
    """A run ends if no token comes for this long. A first request may wait for a kernel build."""

    def timed_prompts(self, concurrency: int, seed: int) -> list[str]:
        count = max(concurrency, self.requests or _WAVES * concurrency)
        return self._drawn(count, random.Random(f"{concurrency} {seed}"))

    def checked_prompts(self, concurrency: int) -> list[str]:
        """Returns the openings in the even places, and prompts of the load in all others.

        A smaller concurrency gets the first of a larger one's prompts.
        """
        count = max(concurrency, min(_CHECKED_REQUESTS, 2 * self.requests or _CHECKED_REQUESTS))
        drawn = self._drawn(count, random.Random("checked"))
        for number, opening in enumerate(self.sizes.openings[: math.ceil(count / 2)]):
            drawn[2 * number] = opening
        return drawn

    def at(self, concurrencies: Sequence[int]) -> "Load":
        return dataclasses.replace(self, concurrencies=sorted(set(concurrencies)))

    def _drawn(self, count: int, rng: random.Random) -> list[str]:
        if not self.prompts:
            return [random_text(self.sizes.characters, rng) for _ in range(count)]
        shuffled = rng.sample(self.prompts, len(self.prompts))
        return list(itertools.islice(itertools.cycle(shuffled), count))


USUAL = Load((1, 8, 32), Sizes(1024, 256))
EMULATED = Load((1,), Sizes(8, 4), requests=2, stall_s=3600)


def random_text(characters: int, rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=characters // 4 + 1))[:characters]


def concurrencies_in(counted: Mapping[int, traffic.Load]) -> list[int]:
    """Returns the quiet, the usual and the busy concurrency of this traffic, if it shows them.

    A decoding step has a token for each request. Each is rounded to a power of two.
    """
    loads = sorted((each.real_tokens, each.steps) for each in counted.values())
    decoding = [(tokens, steps) for tokens, steps in loads if 1 <= tokens <= _MOST_AT_A_TIME]
    sums = list(itertools.accumulate(steps for _, steps in decoding))
    if not sums or sums[-1] < max(_LEAST_STEPS, sum(steps for _, steps in loads) / 2):
        return []
    found = (decoding[bisect.bisect(sums, share * sums[-1])][0] for share in _SHARES_OF_STEPS)
    return sorted({2 ** round(math.log2(tokens)) for tokens in found})


def read_prompts(path: Path) -> list[str]:
    """Each line is a prompt. In a `.jsonl` file, it is an object with the field `prompt`."""
    lines = read_nested(path).split("\n")
    prompts = [line.strip() for line in lines if line.strip()]
    if path.suffix.lower() in (".jsonl", ".json"):
        try:
            prompts = [json.loads(line)["prompt"].strip() for line in prompts]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f'each line of {path} must be like {{"prompt": "text"}}') from None
    if not any(prompts):
        raise InputError(f"{path} has no prompt")
    return list(filter(None, prompts))

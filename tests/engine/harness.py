"""One start of the real engine: it serves prompts, and is then killed, as servers are."""

import contextlib
import json
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moe_autotune import log
from moe_autotune.errors import CacheError
from moe_autotune.records import Config, Decision, Traffic
from moe_autotune.store.file import read_cache
from tests.engine import watch
from tests.engine.engine import driver
from tests.engine.forks import in_fork

ROOT = Path(__file__).parents[2]
ON = {"MOE_AUTOTUNE": "1"}
ENGINES_KERNELS = {"MOE_AUTOTUNE_KERNELS": "engine"}
"""A start has this unless it says otherwise, as most tests are of the engine's own configs."""
SAVED_S = 3
"""Long enough for a new token count to reach the cache."""


@dataclass
class Start:
    output: str
    cache: object
    launches: list
    logprobs: list
    patched: list
    warnings: list

    @property
    def log(self):
        lines = (line.partition(log.PREFIX)[2] for line in self.output.splitlines())
        return [line for line in lines if line]

    @property
    def decisions(self):
        return {d.tokens: d for d in self.cache.read(Decision)}

    @property
    def counted(self):
        return [{c.padded_tokens: c.steps for c in w.counts} for w in self.cache.read(Traffic)]

    def lines_with(self, text):
        return [line for line in self.log if text in line]

    def launched(self, *, serving=True, rank=0, **only):
        """(tokens, gemm) to the configs that reached the kernel."""
        configs = {}
        for launch in self.launches:
            if launch.items() >= {"serving": serving, "rank": rank, **only}.items():
                key = launch["tokens"], launch["gemm"]
                configs.setdefault(key, set()).add(Config(launch["config"]))
        return configs

    def kernels_served(self, rank=0):
        """By token count: `decode`, `grouped`, or `backend` for the engine's two GEMMs."""
        kernels = {}
        for tokens, gemm in self.launched(rank=rank):
            kernels.setdefault(tokens, set()).add("backend" if gemm in ("up", "down") else gemm)
        return {tokens: " ".join(names) for tokens, names in kernels.items()}

    def assert_serves_its_winners(self, rank=0):
        served = self.launched(rank=rank)
        assert served
        for (tokens, gemm), configs in served.items():
            assert not self.decisions[tokens].stock_won
            assert configs == {getattr(self.decisions[tokens].winner, gemm)}

    def assert_answers_as(self, other, tolerance=0.02):
        ours, theirs = np.array(self.logprobs), np.array(other.logprobs)[: len(self.logprobs)]
        assert theirs.std() > 0.5, "flat log-probabilities would match anything"
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


def _read_if_possible(cache):
    with contextlib.suppress(CacheError):
        return read_cache(cache) if cache.is_file() else None


def prompt_of(length):
    return [(7 * i + length) % 250 + 3 for i in range(length)]


def start(
    model,
    folder,
    variables=ON,
    *,
    prompts=(),
    steps=3,
    faults=(),
    linger_s=0,
    before=lambda: None,
    dies=False,
    max_tokens=16,
    **options,
):
    """The cache is `folder/cache.msgpack`. `before` runs ahead of the engine, in its process.

    A prompt is a list of tokens, or the length of one to make up.
    """
    cache, notes = folder / "cache.msgpack", folder / f"start-{time.time_ns()}"
    notes.mkdir(parents=True)

    def serve():
        # The budget is long, so that a slow machine changes no result.
        os.environ.update({"MOE_AUTOTUNE_CACHE": str(cache), "MOE_AUTOTUNE_BUDGET": "600"})
        os.environ.update(ENGINES_KERNELS | dict(variables))
        watch.use_virtual_clock()
        watch.watch_kernels(watch.record_in(notes), faults)
        handler = logging.FileHandler(notes / "warnings.log")
        handler.setLevel(logging.WARNING)
        log.logger.addHandler(handler)
        before()
        server = driver.Server(model, max_tokens, **options)
        (notes / "serving").touch()
        given = (each if isinstance(each, list) else prompt_of(each) for each in prompts)
        logprobs = [step for prompt in given for step in server.logprobs(prompt, steps)]
        time.sleep(linger_s)
        (notes / "logprobs.json").write_text(json.dumps(logprobs))

    def read(name):
        return (notes / name).read_text() if (notes / name).exists() else ""

    in_fork(serve, notes / "output.log")
    assert bool(read("logprobs.json")) != dies, read("output.log")[-6000:]
    return Start(
        read("output.log"),
        _read_if_possible(cache),
        [json.loads(line) for line in read("launches.jsonl").splitlines()],
        json.loads(read("logprobs.json") or "[]"),
        json.loads(read("patched.json") or "null"),
        read("warnings.log").splitlines(),
    )

"""A device and a layer in arithmetic, so that whole starts take a fraction of a second."""

import contextlib
import dataclasses
import functools
import threading
import zlib

import torch

from moe_autotune.families import marlin
from moe_autotune.families.base import H100
from moe_autotune.measure import timers
from moe_autotune.records import INTERPRETER_DEVICE, LayerShape
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.tuner import LoadedModel
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from tests.samples import ENVIRONMENT

SHAPE = LayerShape(16, 2, 16, 16, "float16", quantization="int4_wo")


class Simulated:
    """It stands for a `LayerGroup`. It is no engine: the tests of those are in `tests/engine`."""

    environment = dataclasses.replace(ENVIRONMENT, device=INTERPRETER_DEVICE)
    shape, limits, device = SHAPE, H100, torch.device("cpu")
    kernels, kernel_source, declined = (), "simulated", ""
    family = marlin.MarlinFamily(SHAPE, H100, has_tiles=False)
    num_layers, local_expert_ids = 1, range(16)
    skips_padding, why_untuned, runs_alone = True, "", True

    def __init__(self, max_tokens=8, noise=lambda: 1):
        self.max_tokens, self.noise = max_tokens, noise
        self.timed, self.winners = [], {}

    def stock(self, tokens):
        return marlin.of_size(64)

    def config_file(self):
        return ""

    def fits(self, candidate, tokens):
        return True

    def select(self, hidden, logits):
        return logits.topk(SHAPE.topk)

    def run(self, candidate, layer, hidden, weights, ids):
        usual = 10 if candidate == self.stock(0) else 1 + zlib.crc32(repr(candidate).encode()) % 8
        CLOCK.last = self, len(hidden), usual
        return hidden

    def install(self, winners):
        self.winners = winners

    def as_model(self, ranks=lambda step: Ranks()):
        return LoadedModel(lambda: [self], Server(), ranks, contextlib.nullcontext)

    def start(self, cache, ranks=None, budget_s=60, **settings):
        settings = Settings(cache, budget_s, **settings)
        self.led = warm_up(lambda: [self], Server(), settings, ranks or Ranks())
        return self


CLOCK = threading.local()


def use_clock(monkeypatch):
    def stopwatch(work):
        work()
        adapter, tokens, usual = CLOCK.last
        adapter.timed.append(tokens)
        return usual * adapter.noise()

    monkeypatch.setattr(timers.Timer, "prepare", lambda _, work: functools.partial(stopwatch, work))

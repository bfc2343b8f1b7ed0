"""Our kernels' group in front of a simulated backend. Both compute a tiny layer in float32."""

import dataclasses
import time
import zlib

import numpy as np
import torch

from moe_autotune.families import own_families
from moe_autotune.families.base import H100
from moe_autotune.families.own_names import DECODE, GROUPED, NAMES, kernel_source
from moe_autotune.kernels.experts import Experts, Matrices
from moe_autotune.kernels.reference import in_float32
from moe_autotune.policy.observed import band_of, step_sums
from moe_autotune.records import OWN_KERNELS, LayerShape, Routing
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from tests.core.simulated import CLOCK, Simulated

SHAPE = LayerShape(64, 2, 64, 64, "float16")
_GENERATOR = torch.Generator().manual_seed(0)
EXPERTS = Experts(
    *(Matrices((torch.randn(64, n, 64, generator=_GENERATOR) / 8).half()) for n in (128, 64))
)


def luck(candidate):
    return zlib.crc32(repr(candidate).encode()) % 8


class Backend(Simulated):
    """As on a GPU, its time grows with the distinct experts of a call."""

    shape, local_expert_ids, gain = SHAPE, range(64), 1.1

    def run(self, candidate, layer, hidden, weights, ids):
        ms = 4 + len(ids[ids >= 0].unique())
        CLOCK.last = self, len(hidden), ms if candidate == self.stock(0) else ms / self.gain
        return in_float32(EXPERTS, hidden, weights, ids).half()

    def select(self, hidden, logits):
        return logits.softmax(-1).topk(SHAPE.topk)


class Ours(Backend):
    """On spread tokens the decode kernel wins up to 4, and the grouped one at 8 but not at 16.

    On shared experts the backend takes 7 ms, so that the decode kernel then loses at 4 tokens.
    """

    family, backend_bytes, before_race = own_families(SHAPE, H100), 0, staticmethod(lambda: None)
    source_of, experts = staticmethod(kernel_source), staticmethod(lambda layer: EXPERTS)

    def __init__(self, max_tokens=16, source="1"):
        super().__init__(max_tokens)
        self.backend = Backend(max_tokens)
        switch = f"{self.environment.kernel_hash}+{OWN_KERNELS} {source} before simulated"
        self.environment = dataclasses.replace(self.environment, kernel_hash=switch)
        self.launched = set()

    def ms(self, family, tokens):
        return 2.1 * tokens if family == DECODE else 12 if tokens <= 8 else 100

    def fits(self, candidate, tokens):
        return candidate.family != DECODE or tokens <= 16

    def run(self, candidate, layer, hidden, weights, ids, as_served=False):
        output = super().run(candidate, layer, hidden, weights, ids)
        if candidate.family in NAMES:
            self.launched.add(candidate)
            ms = self.ms(candidate.family, len(hidden)) + luck(candidate) / 100
            CLOCK.last = self, len(hidden), ms
        return output

    def start(self, cache, ranks=None, **settings):
        settings = Settings(cache, 60, **settings)
        groups = [self, self.backend] if settings.has_own_kernels else [self.backend]
        self.led = warm_up(lambda: groups, Server(), settings, ranks or Ranks())
        return self

    def served(self):
        """Returns which of our kernels serves each count that any does."""
        return {tokens: winner.family for tokens, winner in self.winners.items()}


SAFE = {1: DECODE, 2: DECODE} | dict.fromkeys(range(5, 9), GROUPED)
"""What is served unless samples show spread tokens."""


def sample_routing(cache, active, workload="default"):
    """Save steps of 4 tokens that reach this many experts."""
    loads = np.bincount(np.arange(4 * SHAPE.topk) % active)
    sums, now = tuple((1000 * step_sums(4, loads)).tolist()), time.time()
    update_cache(
        cache, Cache([Routing(SHAPE, workload, f"{active} experts", 1, band_of(4), sums, now)])
    )

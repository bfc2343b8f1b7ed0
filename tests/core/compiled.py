"""A simulated layer whose kernel has to be compiled and loaded, and that notes every launch.

The kernel, the compilers and the device are stand-ins. All that lies between them is the real code.
"""

import itertools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import triton

from moe_autotune.families import marlin
from moe_autotune.families.base import H100
from moe_autotune.measure import timers
from moe_autotune.measure.builds import Build
from moe_autotune.policy.buckets import token_range
from moe_autotune.records import Candidate, Decision
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache
from tests.core.simulated import CLOCK, SHAPE, Simulated
from tests.samples import ENVIRONMENT, NOW

FASTEST, SECOND, STOCK = map(marlin.of_size, (8, 16, 64))
_MILLISECONDS = {FASTEST: 2, SECOND: 5, STOCK: 10}
_BINARY = object()


def variant(candidate, tokens):
    """Like Triton, the kernel is specialized on a token count of 1 and on multiples of 16."""
    kind = "one" if tokens == 1 else "even" if tokens % 16 == 0 else "any"
    return f"{marlin.label(candidate)} {kind}"


def _source():
    """The compilers are told where a kernel's source is, so there has to be one."""


class Kernel:
    """It finds its variants as a Triton kernel does: in memory, or else by compiling them."""

    fn, cache_key = staticmethod(_source), "source"

    def __init__(self):
        self.__name__ = "gemm"
        self.loaded = {}
        self.device_caches = {0: (self.loaded,)}
        self.stalls = []
        """The variants that a launch had to compile, because they had not been loaded."""

    def preload(self, specialization):
        self.loaded[specialization] = _BINARY

    def launch(self, key):
        """Returns False if launches are turned off."""
        if (found := self.device_caches[0][0].get(key)) is not None:
            return found is _BINARY
        hook, function = triton.knobs.runtime.jit_cache_hook, SimpleNamespace(jit_function=self)
        if hook and hook(key=key, fn=function, compile={"specialization_data": key}):
            return False
        self.stalls.append(key)
        self.preload(key)
        return True


class Compilers:
    """They take the place of a `CompilerPool`, and finish their jobs when they are waited for."""

    workers = 1

    def __init__(self):
        self.builds, self._queued = {}, set()
        self.outcomes = {}
        """By variant, the build where it is not a sound one. None is a build that never ends."""
        self.on_idle_wait = lambda: None

    def submit(self, key, job, triton_cache, priority):
        self._queued.add(key)

    def wait(self, timeout_s):
        waiting = self._queued - self.builds.keys()
        built = {key: build for key in waiting if (build := self.outcomes.get(key, Build()))}
        self.builds |= built
        if not built:
            self.on_idle_wait()

    def cancel(self, priority):
        """Finishing a job costs nothing here, so none needs to be dropped."""

    def close(self):
        self.builds, self._queued = {}, set()

    def give(self, candidate, build):
        """Make every variant of the candidate come out as this build."""
        self.outcomes |= {f"gemm {variant(candidate, tokens)}": build for tokens in (1, 2, 16)}


class _Family(marlin.MarlinFamily):
    def worth_compiling(self, configs, tokens):
        """All four rivals enter even the smallest bucket, so that it can do without one."""
        return np.ones(len(configs), dtype=bool)


class Launch(NamedTuple):
    candidate: Candidate
    tokens: int
    layer: int
    routing: tuple
    timing: int | None
    """The number of the timing that it was part of, if any."""


class Compiled(Simulated):
    """`on_launch` is given each launch's candidate and token count. `is_wrong` is given the same,
    and says whether the output is to differ from stock's.
    """

    environment, family = ENVIRONMENT, _Family(SHAPE, H100, has_tiles=False)

    def __init__(self, max_tokens=2, on_launch=lambda *_: None, is_wrong=lambda *_: False):
        super().__init__(max_tokens)
        self.kernel, self.launches = Kernel(), []
        self.on_launch, self.is_wrong = on_launch, is_wrong

    @property
    def kernels(self):
        return [self.kernel]

    @property
    def launched(self):
        return {launch.candidate for launch in self.launches}

    def run(self, candidate, layer, hidden, weights, ids):
        tokens = len(hidden)
        if self.kernel.launch(variant(candidate, tokens)):
            routing, timing = tuple(ids.flatten().tolist()), getattr(CLOCK, "timing", None)
            self.launches.append(Launch(candidate, tokens, layer, routing, timing))
            self.on_launch(candidate, tokens)
            CLOCK.last = self, tokens, _MILLISECONDS.get(candidate, 20)
        return -hidden if self.is_wrong(candidate, tokens) else hidden


def use_device(monkeypatch):
    """Put the stand-ins in place for one test, and return the compilers."""
    compilers, numbers = Compilers(), itertools.count()

    def prepare(timer, work):
        """As with a graph, the work is recorded once and its replays run no Python."""
        CLOCK.timing = next(numbers)
        try:
            work()
        finally:
            CLOCK.timing = None
        milliseconds = CLOCK.last[2]
        return lambda: milliseconds

    driver = SimpleNamespace(get_current_target=SimpleNamespace, get_current_device=lambda: 0)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr("moe_autotune.measure.builder.is_interpreted", lambda: False)
    monkeypatch.setattr("moe_autotune.warmup.start.CompilerPool", lambda *_: compilers)
    monkeypatch.setattr(timers.Timer, "prepare", prepare)
    return compilers


def cache_winners(cache, winners):
    """Save a finished decision for each token count in `winners`."""
    decisions = (
        Decision(
            ENVIRONMENT, SHAPE, t, t, *token_range(t), STOCK, winner, 10, 2, "made up", True, NOW
        )
        for t, winner in winners.items()
    )
    update_cache(cache, Cache(decisions))

"""A bench whose truth is known, and a search on it."""

import math
import random
import zlib

from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.records import Bucket
from moe_autotune.search.bench import State
from moe_autotune.search.prior import Prior
from sweep import search
from tests.samples import ENVIRONMENT, MIXTRAL, STOCK

FAMILY = TritonFamily(MIXTRAL, H100)
PRIOR = Prior(FAMILY, MIXTRAL, ENVIRONMENT.device, [])
ONE = Bucket(16, 16)
ONE_ALLOWANCE, START, TUNE = range(3)
"""The efforts that `search` takes."""


def scattered(candidate):
    """From 0.8 to 1.2, with stock at 1."""
    return 1.0 if candidate == STOCK else 0.8 + 0.4 * zlib.crc32(repr(candidate).encode()) / 2**32


class Bench:
    """Its clock advances by one for each sample, check and wait."""

    def __init__(
        self,
        truth=scattered,
        *,
        noise=0.01,
        ticks=math.inf,
        wrong=(),
        compile_ticks=None,
        family=FAMILY,
    ):
        self.sampled, self.checked, self.clock = [], set(), 0
        self._truth, self._noise, self._ticks, self._wrong = truth, noise, ticks, wrong
        self._compile_ticks, self._ready_at = compile_ticks or (lambda candidate: 0), {}
        self._random, self._family = random.Random(0), family

    def prepare(self, bucket, candidate):
        self._ready_at.setdefault(candidate, self.clock + self._compile_ticks(candidate))
        return True

    def state(self, bucket, candidate):
        return State.READY if self.clock >= self._ready_at[candidate] else State.COMPILING

    def wait(self):
        self.clock += 1

    def sample(self, bucket, candidate, routing):
        assert self.state(bucket, candidate) is State.READY
        assert self._family.is_valid(candidate)
        self.clock += 1
        self.sampled.append((bucket, candidate))
        truth = self._truth(candidate)
        return truth and truth * self._random.lognormvariate(0, self._noise)

    def check(self, bucket, candidate):
        self.clock += 1
        self.checked.add(candidate)
        return candidate not in self._wrong

    def time_left_s(self):
        return max(0, self._ticks - self.clock)


def results(bench, buckets=(ONE,), seeds=(), effort=ONE_ALLOWANCE, compilers=1):
    stocks = dict.fromkeys(buckets, STOCK)
    found = search(bench, FAMILY, PRIOR, stocks, dict.fromkeys(buckets, seeds), effort, compilers)
    return {result.bucket: result for result in found}

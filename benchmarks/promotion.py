"""How often the search promotes a candidate that is no faster, and one that is 10% faster.

usage: promotion.py [--buckets 2000] [--seed 0]. Each bucket is a whole search of its own, which is
the hardest case: it learns the noise from nothing. The search is the longest that there is: that of
`tune`, with no time limit.
"""

import argparse
import math
import random
import sys
import time
from collections import defaultdict
from functools import partial

from moe_autotune.families.base import H100
from moe_autotune.families.triton import NAME, TritonFamily
from moe_autotune.families.triton_knobs import BLOCK_M
from moe_autotune.records import Bucket, Candidate, LayerShape
from moe_autotune.search.bench import HEATS, State
from moe_autotune.search.prior import Prior
from sweep import DEFAULT_DEVICE, default_config, search, timing_error

SHAPE = LayerShape(64, 6, 2048, 1408, "bfloat16")
DRIFT, DRIFT_PERIOD = 0.03, 200
"""Every timing swings by this much, once in this many samples."""
LUCK = 0.02
"""How far a routing favours one M tile over another. It is more than a timing's draws leave."""
COMPILERS = 16


class SimulatedBench:
    """Every candidate takes as long as stock, except that one of the first five may be faster."""

    def __init__(
        self,
        stock: Candidate,
        speedup: float,
        noise: float,
        stalls: float,
        rng: random.Random,
        luck: float = 0,
    ) -> None:
        self._luck: dict[object, float] = defaultdict(lambda: rng.lognormvariate(0, luck / 2**0.5))
        self.fast: Candidate | None = None
        self._speedup, self._noise, self._stalls, self._rng = speedup, noise, stalls, rng
        self._seen = {stock}
        self._fast_place = 1 + rng.randint(1, 5)
        self._clock = rng.uniform(0, DRIFT_PERIOD)

    def prepare(self, bucket: Bucket, candidate: Candidate) -> bool:
        self._seen.add(candidate)
        if len(self._seen) == self._fast_place and self.fast is None:
            self.fast = candidate
        return True

    def state(self, bucket: Bucket, candidate: Candidate) -> State:
        return State.READY

    def wait(self) -> None:
        raise AssertionError("nothing compiles in a simulation")

    def sample(self, bucket: Bucket, candidate: Candidate, routing: int = HEATS) -> float | None:
        self._clock += 1
        drift = 1 + DRIFT * math.sin(2 * math.pi * self._clock / DRIFT_PERIOD)
        truth = 1 / self._speedup if candidate == self.fast else 1.0
        truth *= self._luck[routing, candidate.up[BLOCK_M]]
        return truth * drift * timing_error(self._rng, self._noise, self._stalls)

    def check(self, bucket: Bucket, candidate: Candidate) -> bool:
        return True

    def time_left_s(self) -> float:
        return math.inf


def promotion_rate(
    buckets: int,
    speedup: float,
    noise: float,
    seed: int,
    stalls: float = 0,
    luck: float = 0,
    effort: int = 2,
) -> float:
    """With no speed-up, how often anything is promoted; else how often the fast one is."""
    family = TritonFamily(SHAPE, H100)
    prior = Prior(family, SHAPE, DEFAULT_DEVICE, [])
    rng, promoted = random.Random(seed), 0
    for _ in range(buckets):
        tokens = 1 << rng.randrange(13)
        config = default_config(SHAPE, tokens)
        stock = Candidate(NAME, config, config)
        bench = SimulatedBench(stock, speedup, noise, stalls, rng, luck)
        results = search(
            bench, family, prior, {Bucket(tokens, tokens): stock}, {}, effort, COMPILERS
        )
        winners = [result.winner for result in results]
        # A start may end at any moment, so a false winner counts even if it is withdrawn later.
        promoted += set(winners) != {stock} if speedup == 1 else winners[-1] == bench.fast
    return promoted / buckets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buckets", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    met, started = True, time.perf_counter()
    for noise, stalls, luck in ((0.02, 0, 0), (0.05, 0, 0), (0.02, 0.05, 0), (0.003, 0, LUCK)):
        rate = partial(promotion_rate, noise=noise, seed=arguments.seed, stalls=stalls, luck=luck)
        # A real gain must be found within one allowance, as a start may have time for no more.
        false, true = rate(arguments.buckets, 1), rate(arguments.buckets, 1.1, effort=0)
        print(
            f"noise {noise:.1%}, stalls {stalls:.0%}, luck of routing {luck:.0%}: "
            f"promoted {false:.2%} when equal, {true:.2%} when 10% faster"
        )
        met &= false < 0.01 and true >= 0.95
    print(f"took {time.perf_counter() - started:.0f} s")
    sys.exit(0 if met else "a target was missed")


if __name__ == "__main__":
    main()

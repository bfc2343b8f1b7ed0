"""How often `ab`'s verdict on speed is false, and how often it misses a gain or a loss.

usage: ab_verdicts.py [--comparisons 4000] [--starts 6] [--seed 0]. It gives made-up timings at
three loads to the code that judges real ones. Each start has log-normal noise at each load, on its
own: noise that the loads shared would make false verdicts rarer. A drift slows the host from run to
run.
"""

import argparse
import collections
import random
from collections.abc import Sequence
from dataclasses import dataclass

from moe_autotune.commands.ab.run import Timings
from moe_autotune.commands.ab.statistics import order_of
from moe_autotune.commands.ab.verdict import Verdict, at_load, overall

CONCURRENCIES = 1, 8, 32
TTFT_NOISE, P99_NOISE = 0.05, 0.2
"""The latencies have this noise on top of the throughput's."""


@dataclass(frozen=True)
class Host:
    """How the timings of one server vary from run to run."""

    noise: float
    drift: float = 0
    wander: float = 0
    """The size of the steps of a random walk."""


HOSTS = {
    "0.5% noise": Host(0.005),
    "0.5% noise, 1% drift a run": Host(0.005, drift=0.01),
    "1% noise": Host(0.01),
    "1% noise, 1% drift a run": Host(0.01, drift=0.01),
    "1% noise, a random walk of 1% a run": Host(0.01, wander=0.01),
    "3% noise": Host(0.03),
    "3% noise, 1% drift a run": Host(0.03, drift=0.01),
}
COLUMNS = {
    "equal: called faster": ((1, 1, 1), Verdict.FASTER, True),
    "equal: called slower": ((1, 1, 1), Verdict.SLOWER, True),
    "3% at all loads: missed": ((1.03, 1.03, 1.03), Verdict.FASTER, False),
    "3% at one load: missed": ((1.03, 1, 1), Verdict.FASTER, False),
    "12, 4 and 0%: missed": ((1.12, 1.04, 1), Verdict.FASTER, False),
    "12, 4 and -5%: called faster": ((1.12, 1.04, 0.95), Verdict.FASTER, True),
}
"""For each: B's speed at each load, a verdict, and whether to count it or all the others."""


def verdict(speeds: Sequence[float], host: Host, starts: int, rng: random.Random) -> Verdict:
    timings, level = collections.defaultdict[tuple[int, str], list[Timings]](list), 1.0
    for side in order_of(starts):
        level *= (1 - host.drift) * rng.lognormvariate(0, host.wander)
        for load, of_b in zip(CONCURRENCIES, speeds, strict=True):
            speed = level * (of_b if side == "B" else 1) * rng.lognormvariate(0, host.noise)
            noises = TTFT_NOISE, P99_NOISE, 0, P99_NOISE
            latencies = (rng.lognormvariate(0, noise) / speed for noise in noises)
            timings[load, side].append(Timings(speed, *latencies))
    count = len(CONCURRENCIES)
    return overall([at_load(c, timings[c, "A"], timings[c, "B"], count) for c in CONCURRENCIES])


def rate(column: str, host: Host, starts: int, comparisons: int, seed: int = 0) -> float:
    speeds, named, counts_it = COLUMNS[column]
    rng = random.Random(seed)
    found = (verdict(speeds, host, starts, rng) for _ in range(comparisons))
    return sum((each is named) == counts_it for each in found) / comparisons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=4000)
    parser.add_argument("--starts", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    print(f"| Host | {' | '.join(COLUMNS)} |", "|---" * (1 + len(COLUMNS)) + "|", sep="\n")
    for name, host in HOSTS.items():
        rates = (rate(c, host, given.starts, given.comparisons, given.seed) for c in COLUMNS)
        print(f"| {name} | {' | '.join(f'{each:.1%}' for each in rates)} |", flush=True)


if __name__ == "__main__":
    main()

"""A recorded brute-force sweep as a bench, so that the production search can be replayed on it."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.families.base import H100, DeviceLimits
from moe_autotune.families.triton import NAME, TritonFamily
from moe_autotune.records import Bucket, Candidate, Config, LayerShape
from moe_autotune.search.bench import Bench, State
from moe_autotune.search.prior import Example, Prior
from moe_autotune.search.schedule import search

DEFAULT_DEVICE = "NVIDIA H100 80GB HBM3"


@dataclass(frozen=True)
class Sweep:
    shape: LayerShape
    microseconds: dict[int, dict[Config, float]]
    stock: dict[int, Config]
    device: str = DEFAULT_DEVICE
    limits: DeviceLimits = H100


def read_sweep(path: Path) -> Sweep:
    """JSON lines of one layer (docs/benchmarks.md). Raises ValueError, naming the line."""
    times: dict[int, dict[Config, float]] = defaultdict(dict)
    stock, layers = {}, set()
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            tokens, config = int(row["num_tokens"]), _without_split_k(row["config"])
            limits = DeviceLimits(**row["limits"]) if "limits" in row else H100
            layers.add((_shape(row), row.get("device", DEFAULT_DEVICE), limits))
            if 0 < (time := float(row["kernel_time"] or 0)) < math.inf:  # else it did not run
                times[tokens][config] = time
            if row.get("stock"):
                stock[tokens] = config
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path}:{number}: not a sweep row ({error!r})") from None
    if len(layers) != 1 or not times:
        raise ValueError(f"{path}: needs timings of exactly one layer, and has {len(layers)}")
    shape, device, limits = layers.pop()
    stock = {tokens: stock.get(tokens) or default_config(shape, tokens) for tokens in sorted(times)}
    if missing := [tokens for tokens in stock if stock[tokens] not in times[tokens]]:
        raise ValueError(f"{path}: has no timing of the stock config at {missing} tokens")
    return Sweep(shape, dict(times), stock, device, limits)


def _without_split_k(knobs: dict[str, Any]) -> Config:
    return Config({knob: value for knob, value in dict(knobs).items() if knob != "SPLIT_K"})


def _shape(row: dict[str, Any]) -> LayerShape:
    block = int(row.get("quant_block", 0))
    return LayerShape(
        num_experts=int(row["num_experts"]),
        topk=int(row["topk"]),
        hidden_size=int(row["hidden_size"]),
        inter_size=int(row["shard_intermediate_size"]) // 2,
        dtype="bfloat16",
        quantization="fp8_block" if block else "fp8" if "fp8" in str(row.get("dtype")) else "",
        quant_block=block,
    )


def default_config(shape: LayerShape, tokens: int) -> Config:
    """What vLLM 0.35 launches for 16-bit weights when it has no file. A test compares the two."""
    block_m = next(
        m for top, m in ((32, 16), (96, 32), (512, 64), (math.inf, 128)) if tokens <= top
    )
    return Config(
        {
            "BLOCK_SIZE_M": block_m,
            "BLOCK_SIZE_N": 64 if tokens <= 64 else 128,
            "BLOCK_SIZE_K": 128 if tokens <= 64 else 64,
            "GROUP_SIZE_M": 16 if tokens // shape.local_experts > 128 else 1,
            "num_warps": 4 if tokens <= 128 else 8,
            "num_stages": 4 if tokens <= 32 else 3,
        }
    )


class ReplayBench:
    """Counts what the search spends. A sweep has one config for both GEMMs, and no pairs."""

    def __init__(self, sweep: Sweep, noise: float, seed: int) -> None:
        self.compiled: set[Config] = set()
        self.timings = 0
        self._sweep, self._noise, self._random = sweep, noise, random.Random(seed)

    def prepare(self, bucket: Bucket, candidate: Candidate) -> bool:
        recorded = self._sweep.microseconds[bucket.tokens]
        if candidate.up != candidate.down or candidate.up not in recorded:
            return False
        self.compiled.add(candidate.up)
        return True

    def state(self, bucket: Bucket, candidate: Candidate) -> State:
        return State.READY if candidate.up in self.compiled else State.REJECTED

    def wait(self) -> None:
        raise AssertionError("nothing compiles in a replay, so there is nothing to wait for")

    def sample(self, bucket: Bucket, candidate: Candidate) -> float | None:
        self.compiled.add(candidate.up)
        self.timings += 1
        recorded_ms = self._sweep.microseconds[bucket.tokens][candidate.up] / 1000
        return recorded_ms * self._random.lognormvariate(0, self._noise)

    def check(self, bucket: Bucket, candidate: Candidate) -> bool:
        return True  # a sweep records no outputs

    def time_left_s(self) -> float:
        return math.inf


def replayer(sweep: Sweep, examples: Iterable[Example]) -> Callable[[Bench], dict[int, Config]]:
    """A function that runs the search on a bench, and returns its pick for each token count."""
    family = TritonFamily(sweep.shape, sweep.limits)
    prior = Prior(family, sweep.shape, sweep.device, examples)
    stocks = {
        Bucket(tokens, tokens, 1 / len(sweep.stock)): Candidate(NAME, config, config)
        for tokens, config in sweep.stock.items()
    }

    def replay(bench: Bench) -> dict[int, Config]:
        results = search(bench, family, prior, stocks)
        return sweep.stock | {result.bucket.tokens: result.winner.up for result in results}

    return replay

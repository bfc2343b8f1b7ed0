"""A recorded brute-force sweep as a bench, so that the production search can be replayed on it."""

import heapq
import json
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.families.base import H100, DeviceLimits, KernelFamily
from moe_autotune.families.triton import NAME, TritonFamily
from moe_autotune.measure.routing import draws_per_timing
from moe_autotune.records import Bucket, Candidate, Config, LayerShape
from moe_autotune.search.bench import HEATS, Bench, State
from moe_autotune.search.learned import advice_of, shipped_ranker
from moe_autotune.search.prior import Example, Prior
from moe_autotune.search.race import Result
from moe_autotune.search.schedule import Search
from moe_autotune.search.shortlist import Shortlist

DEFAULT_DEVICE = "NVIDIA H100 80GB HBM3"
COMPILE_S = 4.0
"""CPU seconds for all the kernels of one config, as `compilation.py` measures it."""
HOLD_MS, CAPTURE_MS = 1.0, 5.0
"""What a timing and the capture of a graph cost on a GPU, besides their calls of the layer."""
_WAIT_S, _USUAL_CORES = 0.2, 16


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
            limits = limits_of(**row["limits"]) if "limits" in row else H100
            layers.add((shape_of(row), row.get("device", DEFAULT_DEVICE), limits))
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


def limits_of(backend: str, **others: int) -> DeviceLimits:
    """A sweep's file calls the platform `backend`, as Triton does."""
    return DeviceLimits(backend, **others)


def shape_of(row: dict[str, Any]) -> LayerShape:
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


@dataclass(frozen=True)
class Host:
    """How the machine of a replay gets in the search's way."""

    stalls: float = 0.0
    """The probability that a timing is 2 to 10 times too long."""
    cores: int | None = None
    """How many configs compile at once. With None, compiling takes no time."""
    seconds: float = math.inf
    """When the search must stop."""
    timings: float = math.inf
    """It must also stop after this many timings."""


IDEAL_HOST = Host()


def timing_error(rng: random.Random, noise: float, stalls: float) -> float:
    """A factor: lognormal noise, and with probability `stalls` a stall on top of it."""
    error = rng.lognormvariate(0, noise)
    return error * rng.uniform(2, 10) if stalls and rng.random() < stalls else error


class ReplayBench:
    """Counts what the search spends. A sweep has one config for both GEMMs, and no pairs.

    Its clock advances while the search waits for a compiler, and by what each timing and capture
    would take on a GPU. Like the live bench, it holds the graphs of one bucket at a time.
    """

    def __init__(self, sweep: Sweep, noise: float, seed: int, host: Host = IDEAL_HOST) -> None:
        self.timings, self.clock_s = 0, 0.0
        self._sweep, self._noise, self._random = sweep, noise, random.Random(seed)
        self.host = host
        self._bucket: Bucket | None = None
        self._captured: set[Config] = set()
        self._ready_at: dict[Config, float] = {}
        self._cores_free_at = [0.0] * (host.cores or 0)

    @property
    def compiled(self) -> set[Config]:
        return {config for config, at in self._ready_at.items() if at <= self.clock_s}

    def prepare(self, bucket: Bucket, candidate: Candidate) -> bool:
        recorded = self._sweep.microseconds[bucket.tokens]
        if candidate.up != candidate.down or candidate.up not in recorded:
            return False
        if candidate.up not in self._ready_at:
            ready_at = self.clock_s
            if self._cores_free_at:
                ready_at = max(ready_at, self._cores_free_at[0]) + COMPILE_S
                heapq.heapreplace(self._cores_free_at, ready_at)
            self._ready_at[candidate.up] = ready_at
        return True

    def state(self, bucket: Bucket, candidate: Candidate) -> State:
        if candidate.up not in self._ready_at:
            return State.REJECTED
        return State.READY if self._ready_at[candidate.up] <= self.clock_s else State.COMPILING

    def wait(self) -> None:
        """Raises ValueError if nothing is compiling, since a live search would then be stuck."""
        next_ready = min(at for at in self._ready_at.values() if at > self.clock_s)
        self.clock_s = min(next_ready, self.clock_s + _WAIT_S, self.host.seconds)

    def sample(self, bucket: Bucket, candidate: Candidate, routing: int = HEATS) -> float | None:
        if self.state(bucket, candidate) is not State.READY:
            return None
        self.timings += 1
        latency_ms = self._sweep.microseconds[bucket.tokens][candidate.up] / 1000
        calls = draws_per_timing(self._sweep.shape, self._sweep.limits.l2_bytes, bucket.tokens)
        if bucket != self._bucket:
            self._bucket, self._captured = bucket, set()
        if candidate.up not in self._captured:
            self._captured.add(candidate.up)
            # One eager call comes before the capture, and one replay after it is not timed.
            self.clock_s += (CAPTURE_MS + (1 + calls) * latency_ms) / 1000
        latency_ms *= timing_error(self._random, self._noise, self.host.stalls)
        self.clock_s += (HOLD_MS + calls * latency_ms) / 1000
        return latency_ms

    def check(self, bucket: Bucket, candidate: Candidate) -> bool:
        return True  # a sweep records no outputs

    def time_left_s(self) -> float:
        is_over = self.timings >= self.host.timings
        return 0 if is_over else max(0.0, self.host.seconds - self.clock_s)


def search(
    bench: Bench,
    family: KernelFamily,
    prior: Prior,
    stocks: Mapping[Bucket, Candidate],
    seeds: Mapping[Bucket, Sequence[Candidate]] | None = None,
    effort: int = 0,
    compilers: int = 1,
) -> Iterator[Result]:
    """Run a `Search`. `effort` is 1 for a start and 2 for `tune`; with 0 it does not go on."""
    space = Shortlist(family, prior, len(stocks))
    whole = Search(bench, [space], prior.shape, stocks, seeds or {}, effort or 1, compilers)
    yield from whole.finish()
    yield from whole.go_on() if effort else ()


def prior_of(sweep: Sweep, family: KernelFamily, examples: Iterable[Example]) -> Prior:
    """The prior that a start would have on the sweep's layer and device."""
    advice = advice_of(shipped_ranker(), family, sweep.shape, sweep.limits)
    return Prior(family, sweep.shape, sweep.device, examples, advice)


def replayer(
    sweep: Sweep, examples: Iterable[Example]
) -> Callable[[ReplayBench], dict[int, Config]]:
    """A function that runs the search on a bench, and returns its pick for each token count.

    A host without a time limit gets no further rounds, and so keeps to a fixed number of configs.
    """
    family = TritonFamily(sweep.shape, sweep.limits)
    prior = prior_of(sweep, family, examples)
    stocks = {
        Bucket(tokens, tokens, 1 / len(sweep.stock)): Candidate(NAME, config, config)
        for tokens, config in sweep.stock.items()
    }

    def replay(bench: ReplayBench) -> dict[int, Config]:
        effort, compilers = int(bench.host.seconds < math.inf), bench.host.cores or _USUAL_CORES
        results = search(bench, family, prior, stocks, {}, effort, compilers)
        return sweep.stock | {result.bucket.tokens: result.winner.up for result in results}

    return replay

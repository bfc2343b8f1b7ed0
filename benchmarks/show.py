"""How long `show` takes on a fleet's cache of 2,000 pairs of a layer and an environment.

Each pair holds what a tuned server leaves. The figure is the least of five runs of the program.
"""

import itertools
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from moe_autotune.measure.routing import POWER_LAWS
from moe_autotune.policy.buckets import TOKEN_GRID, token_ladder, token_range
from moe_autotune.records import (
    DAY_S,
    Candidate,
    Config,
    Decision,
    Environment,
    LayerShape,
    Measurement,
    ModelName,
    Record,
    Rejection,
    StepCount,
    StockRange,
    Traffic,
)
from moe_autotune.store.cache import Cache
from moe_autotune.store.deaths import scope_name
from moe_autotune.store.journal import Journal

SHAPES, VERSIONS, DEVICES = 100, 5, ("NVIDIA H100", "NVIDIA H200", "NVIDIA A100", "NVIDIA L40S")
TARGET_S = 2.0
_KNOBS = {
    "BLOCK_SIZE_M": (16, 32, 64, 128),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4),
}


def scopes() -> Iterator[tuple[Environment, LayerShape]]:
    for layer, version, device in itertools.product(range(SHAPES), range(VERSIONS), DEVICES):
        environment = Environment("vllm", f"0.3{version}.0", "0123456789abcdef", "3.8.0", device)
        yield environment, LayerShape(8, 2, 4096, 128 * (layer + 1), "bfloat16")


def records() -> Iterator[Record]:
    rng, now = random.Random(0), time.time()
    configs = (
        Config(dict(zip(_KNOBS, v, strict=True))) for v in itertools.product(*_KNOBS.values())
    )
    stock, *rivals = (Candidate("triton", config, config) for config in configs)
    counts = tuple(StepCount(tokens, tokens, 1000 // tokens) for tokens in range(1, 257))
    for scope in scopes():
        yield StockRange(*scope, "E=8,N=128.json", 1, 65536, stock, now)
        yield Rejection(*scope, rng.choice(rivals), "it spills registers", now)
        for tokens in token_ladder(8192):
            (low, high), winner = token_range(tokens), rng.choice(rivals)
            yield Decision(*scope, tokens, tokens, low, high, stock, winner, 1.1, 1, "", True, now)
        for tokens, routing in itertools.product(TOKEN_GRID[:25], POWER_LAWS):
            served = rng.choice(rivals)
            yield Measurement(*scope, True, tokens, routing, served, "vllm_fused_moe", 0.5, now)
    for shape in {shape for _, shape in scopes()}:
        yield ModelName(shape, f"model-{shape.inter_size}", now)
        yield Traffic(shape, "default", "writer", int(now // DAY_S), counts, now)


def write(path: Path) -> None:
    path.write_bytes(Cache(records()).to_bytes())
    for scope in scopes():
        # Every group that was raced leaves the lock by which replicas took turns.
        folder = Journal(path, *scope).folder
        folder.mkdir(exist_ok=True)
        (folder / f"{scope_name(*scope)}.turn").touch()


def cpu_seconds(path: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "moe_autotune", "show", "--cache", str(path)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "cache.msgpack"))
        seconds = min(cpu_seconds(path) for _ in range(5))
        print(f"{seconds:.2f} CPU seconds for a file of {path.stat().st_size >> 20} MiB")
    sys.exit(0 if seconds < TARGET_S else "the target was missed")


if __name__ == "__main__":
    main()

"""The cache of a made-up fleet after a year: four models, two GPUs, and an upgrade each month."""

import dataclasses
import itertools
import json
import random
from collections.abc import Iterator

from moe_autotune import records as r
from moe_autotune.backends.forecast import installed_libraries
from moe_autotune.measure.routing import POWER_LAWS
from moe_autotune.policy.buckets import TOKEN_GRID, token_range
from moe_autotune.store.spool import Counted, compact

SHAPES = (
    r.LayerShape(8, 2, 4096, 14336, "bfloat16"),
    r.LayerShape(8, 2, 6144, 16384, "bfloat16", tp_size=4),
    r.LayerShape(256, 8, 7168, 2048, "bfloat16", tp_size=8),
    r.LayerShape(128, 8, 2048, 768, "bfloat16"),
)
DEVICES, WORKLOADS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200"), ("default", "prefill")
MONTHS, MONTH_S = 12, 365 * r.DAY_S / 12
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 72, 96, 128, 144, 192, 256, 384, 512, 1024, 2048, 4096)
_KNOBS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
_VALUES = (16, 32, 64, 128), (32, 64, 128), (64, 128), (1, 16), (4, 8), (2, 3)
_CONFIGS = [r.Config(dict(zip(_KNOBS, v, strict=True))) for v in itertools.product(*_VALUES)]
STOCK, *CANDIDATES = (r.Candidate("triton", config, config) for config in _CONFIGS)


def environment_of(month: int, device: str = DEVICES[0]) -> r.Environment:
    return r.Environment("vllm", f"0.{24 + month}.0", "0123456789abcdef", "3.8.0", device)


def tuned(environment: r.Environment, shape: r.LayerShape, at: float) -> Iterator[r.Record]:
    """Yields what `tune` and a month of servers leave of one layer group, besides traffic."""
    rng, scope = random.Random(str((environment, shape))), (environment, shape)
    winners, spilling = CANDIDATES[10:], CANDIDATES[:10]
    for workload, tokens in itertools.product(WORKLOADS, _BUCKETS):
        low, high = token_range(tokens)
        race = tokens, tokens, low, high, STOCK, rng.choice(winners), 1.5, 1.0, "power_law_1.01"
        yield r.Decision(environment, shape, *race, final=True, at=at, workload=workload)
    for tokens, law in itertools.product({*TOKEN_GRID, *_BUCKETS}, (*POWER_LAWS, "observed")):
        yield r.Measurement(*scope, True, tokens, law, STOCK, "vllm_fused_moe", 1.25, at)
    yield from (r.Rejection(*scope, candidate, "it spills", at) for candidate in spilling)
    yield from (r.Start(*scope, f"pod {pod}", at) for pod in range(5))
    text = "1-16: eb0f9d91 16x128x64 g1 w4 s3\n" * 20
    yield from (r.Table(*scope, f"{rng.getrandbits(48):012x}", text, at) for _ in range(10))
    libraries = json.dumps({"flashinfer_version": environment.engine_version})
    for tokens, variant in itertools.product(_BUCKETS, range(5)):
        op = f"('trtllm_moe', 'MoERunner', (({tokens}, 7168), ({tokens}, 256)), ({variant},))"
        yield r.TunedTactic(*scope, libraries, op, '["MoERunner", [8, 3]]', at)
    default = r.BackendCurve(*scope, str(shape), installed_libraries(), r.DEFAULT_BACKEND, at)
    for name, kernel, microseconds in (
        (r.DEFAULT_BACKEND, "vllm_fused_moe", 10),
        ("flashinfer_cutlass", "vllm_flash_infer_experts", 8),
        ("flashinfer_cutedsl", "vllm_flash_infer_cute_dslsm90_experts", 9),
        ("humming", "vllm_humming_grouped_experts", 12),
    ):
        times = tuple(1000 * microseconds * max(16, tokens) for tokens in TOKEN_GRID)
        curve = dataclasses.replace(default, backend=name, kernel=kernel, nanoseconds=times)
        yield dataclasses.replace(curve, tokens=tuple(TOKEN_GRID), memory_tokens=(1,))


def counted(pod: int, writer: str, at: float) -> list[Counted]:
    """Returns a replica's traffic and routing of one day."""
    rng = random.Random(pod)
    steps = {(t, -(-t // 8) * 8): rng.randint(1, 90_000) for t in range(1, 257)}
    steps |= {(t, t): rng.randint(1, 30) for t in rng.sample(range(257, 8192), 1500)}
    owner = SHAPES[pod % 4], WORKLOADS[pod // 4 % 2], writer, int(at // r.DAY_S)
    sums = (tuple(rng.randint(1, 10**6) for _ in range(12)) for _ in range(10))
    routing = (r.Routing(*owner, band, each, at) for band, each in enumerate(sums, 1))
    return [r.Traffic(*owner, compact(steps), at), *routing]

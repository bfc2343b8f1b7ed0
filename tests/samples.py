"""Records to build tests from."""

import dataclasses

from moe_autotune.policy.buckets import token_range
from moe_autotune.records import (
    BackendCurve,
    Candidate,
    Config,
    Decision,
    Environment,
    LayerShape,
    Measurement,
)

ENVIRONMENT = Environment("vllm", "0.35.0", "0123456789abcdef", "3.8.0", "NVIDIA H100 80GB HBM3")
MIXTRAL = LayerShape(8, 2, 4096, 14336, "bfloat16")
NOW = 1_790_000_000.0
KERNELS = {"auto": "vllm_flash_infer_experts", "triton": "vllm_fused_moe"}
"""The kernels of the made-up curves. Every rival's is one that may replace the default's."""


def config(m=16, n=64, k=128, group=1, warps=4, stages=4, **others):
    sizes = {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, "GROUP_SIZE_M": group}
    return Config({**sizes, "num_warps": warps, "num_stages": stages, **others})


def candidate(*args, **knobs):
    both = config(*args, **knobs)
    return Candidate("triton", both, both)


STOCK, WINNER = candidate(), candidate(n=128)


def decision(tokens=16, **changes):
    made = Decision(
        ENVIRONMENT, MIXTRAL, tokens, tokens, *token_range(tokens), STOCK, WINNER,
        stock_ms=1.5, winner_ms=1.0, routing="power_law_1.01", final=True, at=NOW,
    )  # fmt: skip
    return dataclasses.replace(made, **changes)


def measurement(tokens=16, **changes):
    made = Measurement(
        ENVIRONMENT, MIXTRAL, True, tokens, "power_law_1.2", WINNER, "vllm_fused_moe", 1.25, NOW
    )
    return dataclasses.replace(made, **changes)


def curve(backend="auto", ms=1.0, prefill_ms=None, weights=None, **changes):
    """A backend that takes `ms` per 16 tokens, or `prefill_ms` from 512 tokens on."""
    tokens, shape = (1, 16, 256, 512, 8192), changes.get("shape", MIXTRAL)
    times = [(ms if t < 512 else prefill_ms or ms) * max(1, t / 16) for t in tokens]
    held = dataclasses.replace(shape, quantization=weights)
    made = BackendCurve(
        ENVIRONMENT, shape, "a checkpoint", "flashinfer_python 1.0", backend, NOW,
        kernel=KERNELS.get(backend, KERNELS["triton"]),
        tokens=tokens, memory_mib=1000, device_mib=80_000,
        nanoseconds=tuple(round(1e6 * time) for time in times), capability=90,
        backend_shape=shape if weights is None else held, own_kernels=True,
        memory_tokens=(1, 16384), memory_kib=(1024 * changes.get("memory_mib", 1000),) * 2,
    )  # fmt: skip
    return dataclasses.replace(made, **changes)

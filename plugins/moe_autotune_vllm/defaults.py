"""What vLLM chooses when it is given no options. This module does not import it.

`default_backends.csv` is generated: it is what vLLM selects on each dry GPU, with every library.
"""

import bisect
import math
import re
from collections.abc import Callable, Iterator

from moe_autotune.devices import Generation, Gpu
from moe_autotune.engine.defaults import (
    Case,
    DefaultBackend,
    Defaults,
    Limits,
    default_backend,
    read_default_backends,
)
from moe_autotune.formats.model_weights import Weights
from moe_autotune.records import LayerShape

_BACKENDS = read_default_backends(__package__)


def _row_of(case: Case) -> str:
    kind, weights = case.shape.quantization, case.weights
    if kind == "fp8" and weights.static:
        return "fp8 with static scales"
    if kind == "fp8" and weights.method == "compressed-tensors":
        return "fp8 of compressed-tensors"
    if kind == "fp8_block" and case.shape.ep_size > 1:
        return "fp8_block with EP"
    if kind == "int4_wo" and weights.block == 32 and weights.symmetric:
        return "int4_wo in symmetric groups of 32"
    if kind == "w4a16_mxfp4":
        return f"{kind} of {case.model_type}"
    return kind or "16 bits"


def _backend(case: Case) -> DefaultBackend | None:
    shape, kind = case.shape, case.shape.quantization
    name = _BACKENDS.get((_row_of(case), case.gpu.generation), "")
    if not name.startswith("flashinfer"):
        return default_backend(name) if name else None
    # FlashInfer's kernels take few activation functions and types, and the rest fall to others.
    if shape.dtype != "bfloat16" or (shape.activation != "silu" and kind != "w4a16_mxfp4"):
        return None
    return default_backend(
        name, "without nvcc, or for an unusual router, vLLM falls back on another"
    )


def _limits(gpu: Gpu, ranks: int) -> Limits:
    if gpu.generation is Generation.BLACKWELL:
        prefill = _grid(
            8192, lambda tokens: min(tokens, max(8, tokens / 4), 0.07 * max(tokens, 4096))
        )
        decode = _grid(1024, lambda requests: 0.65 * requests ** (2 / 3))
        return Limits(16384, sorted({*prefill, *decode}))
    batch = 8192 if gpu.generation is Generation.HOPPER else 2048
    return Limits(batch, (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)))


def _grid(largest: int, spacing: Callable[[int], float]) -> Iterator[int]:
    """Yields sizes whose distance is the largest power of two within `spacing`."""
    size = 1
    while size < largest:
        yield size
        step = 2 ** int(math.log2(max(1, spacing(size))))
        size += step - size % step
    yield largest


def _triton_config(shape: LayerShape, tokens: int) -> tuple[int, bool]:
    if shape.quantization == "fp8_block":
        return bisect.bisect_left((4, 8, 16, 64), tokens), False
    is_grouped = tokens // shape.local_experts > 128
    return bisect.bisect_left((32, 64, 96, 128, 512), tokens), is_grouped


DEFAULTS = Defaults(
    versions=("0.35.0", "0.36.0"),
    backend=_backend,
    limits=_limits,
    triton_config=_triton_config,
    on_loading={
        **dict.fromkeys(("fp8", "fp8_per_tensor", "fp8_per_channel"), Weights("fp8")),
        "fp8_per_block": Weights("fp8_block", 128),
        "mxfp8": Weights("mxfp8", 32),
    },
    device_in_name=lambda name: "NVIDIA H200" if "H200" in name.split() else name,
    has_own_code=lambda model: bool(re.match(r"inkling2|minicpm$|moondream3", model.model_type)),
    start_timeout=("VLLM_ENGINE_READY_TIMEOUT_S", 600),
    splits_unevenly=True,
)

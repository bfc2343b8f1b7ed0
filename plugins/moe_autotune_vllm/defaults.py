"""What vLLM chooses when it is given no options. This module does not import it.

`default_backends.csv` is generated: it is what vLLM selects on each dry GPU, with every library.
"""

import bisect
import math
import re
from collections.abc import Callable, Iterator

from moe_autotune.devices import Generation, Gpu
from moe_autotune.formats.model_config import Model
from moe_autotune.formats.model_weights import Weights
from moe_autotune.offline.defaults import (
    UNPACKED,
    Case,
    DefaultBackend,
    Defaults,
    Limits,
    default_backend,
    narrowed_block,
    read_default_backends,
)
from moe_autotune.records import LayerShape

_BACKENDS = read_default_backends(__package__)
_CUTEDSL_ACTIVATIONS = ("silu", "gelu_tanh", "gelu_pytorch_tanh", "relu2", "relu2_no_mul")
_DTYPES_IN_NAME = {
    # vLLM has no word for int8 weights with int8 activations, so they share the 16-bit files.
    **dict.fromkeys(("", "int8", "int8_block"), ""),
    **dict.fromkeys(("fp8", "fp8_block"), ",dtype=fp8_w8a8"),
    "fp8_wo": ",dtype=fp8_w8a16",
    "int8_wo": ",dtype=int8_w8a16",
    "int4_wo": ",dtype=int4_w4a16",
}
_DEVICES_IN_NAME = {
    r"(^|_)H200(_|$)": "NVIDIA_H200",
    "MI300X_HF": "AMD_Instinct_MI300X_HF",
    "MI300X": "AMD_Instinct_MI300X",
    "MI308X": "AMD_Instinct_MI308X",
    "MI325": "AMD_Instinct_MI325X",
    "RX_?7900_?XTX": "AMD_Radeon_RX7900XTX",
    "RX_?9070_?XT": "AMD_Radeon_RX9070XT",
    "R9700": "AMD_Radeon_R9700",
    "8060S": "AMD_Radeon_8060S",
    "890M": "AMD_Radeon_890M",
}
"""By a pattern of torch's names, the name that vLLM gives the GPU. The first that fits holds."""


def _row_of(case: Case) -> str:
    kind, weights = case.shape.quantization, case.weights
    if kind == "fp8" and weights.static:
        return "fp8 with static scales"
    if kind == "fp8" and weights.method == "compressed-tensors":
        return "fp8 of compressed-tensors"
    if kind == "fp8_block" and case.shape.ep_size > 1:
        return "fp8_block with EP"
    if kind == "w4a16_mxfp4":
        return f"{kind} of {case.model_type}"
    return kind or "16 bits"


def _backend(case: Case) -> DefaultBackend | None:
    shape, kind = case.shape, case.shape.quantization
    name = _BACKENDS.get((_row_of(case), case.gpu.generation), "")
    if shape.quant_block < case.weights.block:
        # Marlin and FlashInfer take only the checkpoint's blocks.
        is_humming = kind.endswith("_wo") and case.gpu.generation is Generation.HOPPER
        note = f"vLLM narrows the blocks to {shape.quant_block}, which few backends take"
        return default_backend("humming" if is_humming else "triton", note)
    if not name.startswith("flashinfer"):
        return default_backend(name) if name else None
    # FlashInfer's kernels take few activation functions and types, and the rest fall to others.
    is_usual = shape.dtype == "bfloat16" and (shape.activation == "silu" or kind == "w4a16_mxfp4")
    if name == "flashinfer_cutedsl":
        is_usual = shape.dtype != "float32" and shape.activation in _CUTEDSL_ACTIVATIONS
    if not is_usual or (shape.bias and not kind):
        return None
    return default_backend(
        name, "without nvcc, or for an unusual router, vLLM falls back on another"
    )


def _block_on_rank(shape: LayerShape, model: Model, gpu: Gpu | None, backend: str) -> int | None:
    kind, method, block = shape.quantization, model.weights.method, shape.quant_block
    # fp4 weights are padded, and so are those that vLLM quantizes as it loads them.
    if "fp4" in kind or method == "fp8_per_block":
        return block
    if kind.endswith("_wo") and method != "compressed-tensors":
        return narrowed_block(shape)
    if kind != "fp8_block" or method in ("compressed-tensors", "quark"):
        return None
    # Only Triton takes narrower fp8 blocks, and it has no fp8 on Ampere.
    narrowed = None if gpu and gpu.generation is Generation.AMPERE else narrowed_block(shape)
    if not backend or (backend == "triton" and narrowed):
        return narrowed
    # For a backend that is named, vLLM pads each rank's share to whole blocks instead.
    is_whole = shape.inter_size % block == shape.hidden_size % block == 0
    return block if is_whole and not shape.bias else None


def _config_names(shape: LayerShape, model: Model, device: str) -> list[str]:
    kind, block = shape.quantization, shape.quant_block
    if kind not in _DTYPES_IN_NAME:
        return []
    device = re.sub(r"[\s/]+", "_", device)
    own = (name for pattern, name in _DEVICES_IN_NAME.items() if re.search(pattern, device))
    blocks = f",block_shape=[{block},{block}]" if kind.endswith("_block") else ""
    sizes = f"E={shape.local_experts},N={shape.sharded_intermediate}"
    return [f"{sizes},device_name={next(own, device)}{_DTYPES_IN_NAME[kind]}{blocks}.json"]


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
    block_on_rank=_block_on_rank,
    config_names=_config_names,
    has_own_code=lambda model: bool(re.match(r"inkling2|minicpm$|moondream3", model.model_type)),
    readable={
        "triton": UNPACKED,
        "flashinfer_cutedsl": [""],
        "flashinfer_cutlass": ["", "fp8_block"],
        **{backend: ["fp8_block"] for backend in ("deep_gemm", "hpc")},
    },
    start_timeout=("VLLM_ENGINE_READY_TIMEOUT_S", 600),
    splits_unevenly=True,
)

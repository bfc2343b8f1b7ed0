"""What SGLang chooses when it is given no options. This module does not import it.

`default_backends.csv` is from reading its source, as it has no way to ask. A test watches that.
"""

import re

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

_TRTLLM, _BY_MODEL = "flashinfer_trtllm", "triton or flashinfer_trtllm"
_BACKENDS = read_default_backends(__package__)
_OWN_CODE = r"afmoe|dbrx|deepseek$|inkling2|muse_spark|unlimited|xverse"
"""A pattern of the model types that always run their experts without SGLang's MoE layer."""
_WITH_TRITON_FALLBACK = r"awq|auto-round|moe_wna16"
"""A pattern of the methods whose integer weights run on Triton where Marlin's tiles do not fit."""
_DTYPES_IN_NAME = {
    "": "",
    **dict.fromkeys(("fp8", "fp8_block"), ",dtype=fp8_w8a8"),
    **dict.fromkeys(("int8", "int8_block"), ",dtype=int8_w8a8"),
    "int8_wo": ",dtype=int8_w8a16",
    "int4_wo": ",dtype=int4_w4a16",
}


def _backend(case: Case) -> DefaultBackend | None:
    kind, generation = case.shape.quantization, case.gpu.generation
    row = f"{kind} of {case.model_type}" if kind == "w4a16_mxfp4" else kind or "16 bits"
    name = _BACKENDS.get((row, generation), "")
    falls_back = kind.endswith("_wo") and re.search(_WITH_TRITON_FALLBACK, case.weights.method)
    if falls_back and case.shape.sharded_intermediate % max(64, case.weights.block):
        return default_backend("triton", "Marlin's tiles do not fit a rank's share of an expert")
    if name == _BY_MODEL:
        name = _by_model(case)
    elif kind == "int4_wo" and generation is Generation.BLACKWELL:
        name = _int4_on_blackwell(case)
    if (kind, name) == ("w4a16_mxfp4", "triton"):
        return default_backend(name, "the weights are unpacked to bfloat16, and may not fit")
    return default_backend(name) if name else None


def _by_model(case: Case) -> str:
    families = "deepseek_v3|qwen3|" + ("llama4" if case.shape.quantization else "glm4_moe$")
    if re.match(families, case.model_type):
        return _TRTLLM
    # Some other architectures choose FlashInfer too, under conditions of their own.
    return "triton" if case.model_type in ("mixtral", "phimoe", "olmoe", "qwen2_moe") else ""


def _int4_on_blackwell(case: Case) -> str:
    weights = case.weights
    if weights.method != "compressed-tensors" or not weights.symmetric:
        return "marlin"
    if case.model_type.startswith("kimi"):
        return _TRTLLM
    return "triton" if weights.block in (32, 128) else "marlin"


def _block_on_rank(shape: LayerShape, model: Model, gpu: Gpu | None, backend: str) -> int | None:
    kind, weights, block = shape.quantization, model.weights, shape.quant_block
    if "fp4" in kind:
        # These are padded, apart from the mxfp4 of compressed-tensors.
        return None if "mxfp4" in kind and weights.method == "compressed-tensors" else block
    if kind.endswith("_wo"):
        if re.search(_WITH_TRITON_FALLBACK, weights.method):
            return narrowed_block(shape)
        # Every rank holds all the scales of reordered groups.
        return block if weights.reordered else None
    is_whole = shape.inter_size % block == shape.hidden_size % block == 0
    if kind != "fp8_block" or weights.method in ("compressed-tensors", "quark") or not is_whole:
        return None
    if not backend and gpu and (usual := _backend(Case(shape, weights, model.model_type, gpu))):
        backend = usual.backend
    # For FlashInfer's TensorRT-LLM kernels, each rank's share is padded to whole blocks.
    if backend.startswith(_TRTLLM):
        return block
    return narrowed_block(shape) if backend in ("", "triton", "deep_gemm") else None


def _config_names(shape: LayerShape, model: Model, device: str) -> list[str]:
    kind, weights = shape.quantization, model.weights
    if kind not in _DTYPES_IN_NAME:
        return []
    rest = _DTYPES_IN_NAME[kind]
    if kind.endswith("_block"):
        # SGLang narrows only the side of a block that TP splits.
        rest += f",block_shape=[{shape.quant_block}, {weights.block}]"
    elif kind in ("fp8", "int8") and weights.per_channel:
        rest += ",per_channel_quant=True"
    # int4 weights are named by their packed width.
    width = shape.sharded_intermediate // (2 if kind == "int4_wo" else 1)
    rest = f",N={width},device_name={device.replace(' ', '_')}{rest}.json"
    return [f"E={shape.local_experts + shared}{rest}" for shared in _fused_shared(shape, model)]


def _fused_shared(shape: LayerShape, model: Model) -> tuple[int, ...]:
    """Returns how many shared experts a file's name counts, or both numbers if that is unknown."""
    config, kind = model.text_config, model.model_type
    shared = config.get("n_shared_experts") or config.get("num_shared_experts")
    if type(shared) is not int:
        shared = int(config.get("shared_expert_intermediate_size") == shape.inter_size)
    if not shared or shape.ep_size > 1 or re.match(r"deepseek_v[24]|kimi_k2|qwen2_moe", kind):
        return (0,)
    if re.match(r"deepseek_v3|glm_moe_dsa", kind):
        return (int((shape.num_experts, shared) == (256, 1)),)
    return (shared,) if kind in ("glm4_moe", "qwen3_next") else (shared, 0)


def _has_own_code(model: Model) -> bool:
    # For other quantization methods, SGLang loads a Mixtral class that loops over its experts.
    if model.model_type == "mixtral":
        return model.weights.method not in ("", "fp8", "compressed-tensors", "gptq", "awq")
    # Without latent attention (MLA), a model is built with the code of the type `deepseek`.
    if model.model_type.startswith("deepseek") and model.text_config.get("use_mla") is False:
        return True
    return bool(re.match(_OWN_CODE, model.model_type))


def _limits(gpu: Gpu, ranks: int) -> Limits:
    if gpu.memory_gib < 60:
        batch, largest = 4096, 128 if ranks < 4 else 160
    elif gpu.memory_gib < 160:
        batch, largest = 8192, 256 if ranks < 4 else 512
    else:
        batch, largest = 16384, 512
    sizes = (1, 2, 4, 8, 12, *range(16, 257, 8), *range(272, 513, 16))
    return Limits(batch, [size for size in sizes if size <= largest])


def _triton_config(shape: LayerShape, tokens: int) -> bool:
    return shape.quantization != "fp8_block" and tokens > shape.local_experts


DEFAULTS = Defaults(
    versions=("1.0.1",),
    backend=_backend,
    limits=_limits,
    triton_config=_triton_config,
    on_loading={
        "fp8": Weights("fp8"),
        "w8a8_fp8": Weights("fp8", per_channel=True),
        "mxfp8": Weights("mxfp8", 32),
    },
    block_on_rank=_block_on_rank,
    config_names=_config_names,
    has_own_code=_has_own_code,
    readable={
        "triton": UNPACKED,
        "flashinfer_cutlass": [""],
        "deep_gemm": ["", "fp8_block"],
        **{backend: ["fp8_block"] for backend in ("cutlass", "hpc_ops")},
    },
    mixes_tp_and_ep=True,
)

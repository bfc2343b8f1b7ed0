"""What SGLang chooses when it is given no options. This module does not import it.

`default_backends.csv` is from reading its source, as it has no way to ask. A test watches that.
"""

import re

from moe_autotune.devices import Generation, Gpu
from moe_autotune.engine.defaults import (
    Case,
    DefaultBackend,
    Defaults,
    Limits,
    default_backend,
    read_default_backends,
)
from moe_autotune.formats.model_config import Model
from moe_autotune.formats.model_weights import Weights
from moe_autotune.records import LayerShape

_TRTLLM, _BY_MODEL = "flashinfer_trtllm", "triton or flashinfer_trtllm"
_BACKENDS = read_default_backends(__package__)
_OWN_CODE = r"afmoe|dbrx|deepseek$|inkling2|muse_spark|unlimited|xverse"
"""A pattern of the model types that always run their experts without SGLang's MoE layer."""


def _backend(case: Case) -> DefaultBackend | None:
    kind, generation = case.shape.quantization, case.gpu.generation
    row = f"{kind} of {case.model_type}" if kind == "w4a16_mxfp4" else kind or "16 bits"
    name = _BACKENDS.get((row, generation), "")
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
        **dict.fromkeys(("fp8", "w8a8_fp8"), Weights("fp8")),
        "mxfp8": Weights("mxfp8", 32),
    },
    device_in_name=str,
    has_own_code=_has_own_code,
    mixes_tp_and_ep=True,
)

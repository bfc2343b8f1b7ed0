"""The backends that may take each other's place in vLLM. This module does not import it.

`docs/support.md` says why each of the others is left out.
"""

from moe_autotune.backends.swaps import weights_of, why_unlisted
from moe_autotune.records import BackendCurve

_TRTLLM, _CUTLASS, _CUTEDSL = "flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl"
KERNELS = {
    "triton": (
        "vllm_fused_moe",
        "vllm_oaitriton_experts",
        "vllm_oaitriton_mxfp4_experts_monolithic",
    ),
    "marlin": ("vllm_marlin_moe",),
    "humming": ("vllm_humming_grouped_experts", "vllm_humming_indexed_experts"),
    "cutlass": ("vllm_triton_or_cutlass_experts", "vllm_cutlass_experts_fp4"),
    "hpc": ("vllm_hpcexperts",),
    _CUTLASS: ("vllm_flash_infer_experts",),
    _CUTEDSL: ("vllm_flash_infer_cute_dslsm90_experts", "vllm_flash_infer_cute_dslexperts"),
    _TRTLLM: (
        *(
            f"vllm_trt_llm_{weights}_experts_{form}"
            for weights in ("bf16", "fp8", "mxfp4", "nv_fp4")
            for form in ("monolithic", "modular")
        ),
        "vllm_trt_llm_mxfp4_mxfp8_experts_modular",
        "vllm_trt_llm_mxint4_experts_monolithic",
    ),
}
"""By the value of `--moe-backend`, the kernels that it runs, each named after its class."""
_ALIKE = {
    "": ("triton", _CUTLASS, _CUTEDSL, _TRTLLM),
    "fp8": ("triton", "cutlass", "hpc", _CUTLASS, _TRTLLM),
    "fp8_block": ("triton", "cutlass", "hpc", _CUTLASS, _TRTLLM),
    "int8_wo": ("triton", "marlin", "humming"),
    "int4_wo": ("triton", "marlin", "humming", _TRTLLM),
    "w4a16_mxfp4": ("triton", "marlin", _CUTLASS, _TRTLLM),
    "w4a8_mxfp4_mxfp8": (_CUTLASS, _TRTLLM),
    "nvfp4": ("cutlass", _CUTLASS, _CUTEDSL, _TRTLLM),
}
"""By kind of weights, the backends that compute alike."""
_ALIKE_FOR_GPT_OSS = _ALIKE | {"": (), "w4a16_mxfp4": (*_ALIKE["w4a16_mxfp4"], "humming")}


def why_never(default: BackendCurve, rival: BackendCurve) -> str:
    alike = _ALIKE_FOR_GPT_OSS if default.shape.activation.startswith("swigluoai") else _ALIKE
    return why_unlisted(default, rival, alike.get(weights_of(default), ()), KERNELS)

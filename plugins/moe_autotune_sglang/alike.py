"""The backends that may take each other's place in SGLang. This module does not import it.

`docs/support.md` says why each of the others is left out.
"""

from moe_autotune.backends.swaps import weights_of, why_unlisted
from moe_autotune.records import DEFAULT_BACKEND, BackendCurve

_HOPPER = 90
_TRTLLM, _CUTLASS = ("flashinfer_trtllm", "flashinfer_trtllm_routed"), "flashinfer_cutlass"
KERNELS = {
    "triton": ("sglang_fused_moe_triton",),
    "marlin": ("sglang_marlin_moe",),
    **{
        name: (f"sglang_{name}",)
        for name in ("deep_gemm", "cutlass", "hpc_ops", "flashinfer_mxfp4", _CUTLASS, *_TRTLLM)
    },
}
"""By the value of `--moe-runner-backend`, the kernels that it runs."""
_ALIKE = {
    "": ("triton", "deep_gemm", _CUTLASS, *_TRTLLM),
    "fp8": ("triton", "hpc_ops", _CUTLASS, *_TRTLLM),
    "fp8_block": ("triton", "hpc_ops", "cutlass", *_TRTLLM),
    "int4_wo": ("triton", "marlin", *_TRTLLM),
    "nvfp4": _TRTLLM,
}
"""By kind of weights, the backends that compute alike."""
_ALIKE_ON_HOPPER = _ALIKE | {
    "fp8_block": (*_ALIKE["fp8_block"], "deep_gemm"),
    "w4a16_mxfp4": ("marlin", "flashinfer_mxfp4"),
}


def flags_beside(default: BackendCurve, has_draft: bool) -> list[str]:
    """A rival treats shared experts as the default does, and a draft's layers were not raced."""
    shared = [] if default.shape.fused_shared else ["--disable-shared-experts-fusion"]
    draft = ["--speculative-moe-runner-backend", default.implementation or DEFAULT_BACKEND]
    return shared + draft if has_draft else shared


def why_never(default: BackendCurve, rival: BackendCurve) -> str:
    alike = _ALIKE_ON_HOPPER if default.capability == _HOPPER else _ALIKE
    return why_unlisted(default, rival, alike.get(weights_of(default), ()), KERNELS)

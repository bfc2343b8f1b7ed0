"""The swaps of one backend for another that are never made in SGLang.

`moe_autotune.policy.swaps` has those that hold in every engine. This module does not import SGLang.
"""

from moe_autotune.policy.swaps import runs_on, weights_of
from moe_autotune.records import BackendCurve

_HOPPER = 90


def why_never(default: BackendCurve, rival: BackendCurve) -> str:
    weights, both = weights_of(default), (default, rival)
    on_hopper = default.capability == _HOPPER
    if weights and not on_hopper and any(runs_on(curve, "deepgemm") for curve in both):
        return "it changes the arithmetic, as DeepGEMM rounds the scales to powers of two here"
    if "mxfp4" in weights and runs_on(rival, "triton"):
        return "it unpacks the weights to 16 bits, which takes nearly four times the memory"
    # SGLang does not say which type of activations a backend uses with these weights. Only for
    # gpt-oss on Hopper is it known that Marlin and FlashInfer both use 16 bits.
    both_16_bits = on_hopper and all(runs_on(c, "marlin", "flashinfermxfp4") for c in both)
    if "mxfp4" in weights and not (both_16_bits and weights == "w4a16_mxfp4"):
        return "it may change the arithmetic, between 16-bit and fp8 activations"
    if weights.endswith("nvfp4") and runs_on(rival, "flashinfercutlass", "flashinfercutedsl"):
        return "it needs equal gate and up scales, which random weights cannot show"
    return ""

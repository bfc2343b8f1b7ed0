"""The swaps of one backend for another that are never made in vLLM. This module does not import it.

`moe_autotune.policy.swaps` has those that hold in every engine.
"""

from moe_autotune.policy.swaps import runs_on, weights_of
from moe_autotune.records import BackendCurve


def why_never(default: BackendCurve, rival: BackendCurve) -> str:
    weights, both = weights_of(default), (default, rival)
    is_gpt_oss = default.shape.activation.startswith("swigluoai")
    if weights and any(runs_on(curve, "deepgemm") for curve in both):
        return "it changes the arithmetic, as DeepGEMM rounds the scales to powers of two"
    if "mxfp4" in weights and not is_gpt_oss and any(runs_on(curve, "humming") for curve in both):
        return "it may change the arithmetic, as Humming chooses its own type of activations"
    if not weights and is_gpt_oss and runs_on(rival, "flashinfer"):
        return "vLLM avoids FlashInfer for this activation function, which it may compute wrongly"
    if rival.backend == "triton_unfused":
        return "vLLM avoids it, because it has a bug under speculative decoding"
    return ""

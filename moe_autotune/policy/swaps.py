"""The swaps of one backend for another that are never made, whatever the engine.

The output check uses random weights, on which a change of arithmetic can look like rounding. So
these rules go by what is known of the backends. Each plugin adds its engine's own in `swaps.py`.
"""

from moe_autotune.records import BackendCurve


def weights_of(curve: BackendCurve) -> str:
    """Returns the kind of weights and activations as this backend holds them."""
    return (curve.backend_shape or curve.shape).quantization


def runs_on(curve: BackendCurve, *libraries: str) -> bool:
    """Whether the flag or the kernel that really ran names one of these libraries."""
    names = f"{curve.backend} {curve.kernel} {curve.implementation}".replace("_", "").lower()
    return any(library in names for library in libraries)


def why_other_arithmetic(default: BackendCurve, rival: BackendCurve) -> str:
    """Returns why the rival may compute other values than the default, or "" if it does not."""
    ours, theirs = weights_of(default), weights_of(rival)
    if ours != theirs:
        return f"it changes the arithmetic, from {ours or '16 bits'} to {theirs or '16 bits'}"
    has_16_bit_activations = any(runs_on(curve, "marlin", "humming") for curve in (default, rival))
    if has_16_bit_activations and (ours.startswith("fp8") or ours.endswith("nvfp4")):
        return "it may change the arithmetic, as Marlin and Humming keep activations in 16 bits"
    return ""

"""Which backend may take the place of which, in the terms that every engine's list shares.

The output check uses random weights, on which a change of arithmetic can look like rounding. So a
swap is made only between backends that are known to compute alike. Each plugin lists its engine's
in `swaps.py`, and a backend that an engine adds later is not chosen until it is listed there.
"""

from collections.abc import Collection, Mapping

from moe_autotune.formats.latency import WITH_SHARED
from moe_autotune.records import BackendCurve

Kernels = Mapping[str, Collection[str]]
"""By the value of an engine's backend flag, the names of the kernels that it is known to run."""


def weights_of(curve: BackendCurve) -> str:
    """Returns the kind of weights and activations as this backend holds them."""
    return (curve.backend_shape or curve.shape).quantization


def why_other_arithmetic(default: BackendCurve, rival: BackendCurve) -> str:
    """Returns why the engine's own word shows that the rival computes otherwise, or else ""."""
    ours, theirs = weights_of(default), weights_of(rival)
    if ours != theirs:
        return f"it changes the arithmetic, from {ours or '16 bits'} to {theirs or '16 bits'}"
    return ""


def why_unlisted(
    default: BackendCurve, rival: BackendCurve, alike: Collection[str], kernels: Kernels
) -> str:
    """Returns "" if both curves are of backends in `alike`, and otherwise the objection.

    The kernel that really ran decides, since an engine may take one name and run another's kernel.
    """
    listed = {kernel for backend in alike for kernel in kernels[backend]}
    if all(curve.kernel.removesuffix(WITH_SHARED) in listed for curve in (default, rival)):
        return ""
    return f"it is not known to be a safe substitute for {default.kernel} with these weights"

"""Which backend may take the place of which, in the terms that every engine's list shares.

The output check uses random weights, on which a change of arithmetic can look like rounding. So a
swap is advised only between backends that are known to compute alike. Each plugin lists its
engine's in `alike.py`, and a backend that an engine adds later is not chosen until it is listed.
"""

from collections.abc import Collection, Mapping

from moe_autotune.formats.latency import WITH_SHARED
from moe_autotune.records import BackendCurve
from moe_autotune.server import Option

Kernels = Mapping[str, Collection[str]]
"""By the value of an engine's backend flag, the names of the kernels that it is known to run."""
OTHER_RANKS = "the backend decides how data-parallel ranks exchange tokens"
UPDATES = "the server may be sent new weights, which must be in its backend's layout"
PLAIN_LOADERS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer", "dummy"),
)
"""The load formats that fill a layer as a checkpoint has it, for its backend to lay out."""


def why_fixed_by(reasons: Mapping[str, object], options: Mapping[str, str], option: Option) -> str:
    """Returns the first of the reasons that holds, or else the reason of an option that is set."""
    loader = str(option("load_format") or "auto").lower()
    if loader not in PLAIN_LOADERS:
        return f"the load format {loader} may hold weights that are laid out for another backend"
    holding = [reason for reason, holds in reasons.items() if holds]
    return next(iter(holding + [reason for name, reason in options.items() if option(name)]), "")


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

"""How vLLM's backends hold their weights, and what they compute between the GEMMs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from moe_autotune.errors import UnsupportedError
from moe_autotune.kernels.experts import Activation, Experts, Layout, Matrices
from moe_autotune_vllm import symbols

_HALVES, _ALTERNATING = Layout(), Layout(run=1)
_GPT_OSS = "swigluoai"
_GPT_OSS_LIMIT = 7.0


class Readable(NamedTuple):
    """What we know of one backend's weights after loading."""

    layout: Layout
    gpt_oss_layout: Layout | None = None
    """The layout of gpt-oss, whose checkpoint alternates the gate's rows with the up rows."""
    takes_any_scales: bool = False
    """If not, the backend computes with scales that it derives, unless they are for blocks."""
    has_workspace: bool = True
    """Whether the backend's scratch memory is vLLM's workspace."""


READABLE = {
    symbols.TRITON_EXPERTS: Readable(_HALVES, _ALTERNATING, takes_any_scales=True),
    symbols.DEEP_GEMM_EXPERTS: Readable(_HALVES),
    symbols.HPC_EXPERTS: Readable(_HALVES, has_workspace=False),
    symbols.CUTLASS_EXPERTS: Readable(Layout(up_first=True), has_workspace=False),
    symbols.CUTEDSL_EXPERTS: Readable(Layout(32, True), Layout(32, True), has_workspace=False),
}
"""The backends by their exact classes. Shapes do not tell the layouts apart."""


def name_of(experts: Any) -> str:
    """A backend is known by name, so that its module is imported only if a model uses it."""
    return f"{type(experts).__module__}:{type(experts).__qualname__}"


def experts_of(backend: Any, call: Mapping[str, Any]) -> Experts:
    """`call` has the arguments of `FusedMoEKernel.apply`. Raises UnsupportedError."""
    known, quant, activation = READABLE[name_of(backend)], backend.quant_config, call["activation"]
    layout = known.gpt_oss_layout if activation.value == _GPT_OSS else known.layout
    is_known = known.takes_any_scales or quant.w1_scale is None or quant.block_shape
    if layout is None or not is_known or quant.w1_zp is not None:
        raise UnsupportedError(f"{type(backend).__name__}'s layout of these weights is not known")
    if _leaves_the_sum(backend, call["hidden_states"].size(0)):
        raise UnsupportedError("the model sums the experts' outputs by itself")
    return Experts(
        Matrices.of(call["w1"], quant.w1_scale, quant.block_shape, quant.w1_bias),
        Matrices.of(call["w2"], quant.w2_scale, quant.block_shape, quant.w2_bias),
        _activation_of(activation.value, backend.activation_config),
        layout if activation.is_gated else _HALVES,
        call["expert_map"],
        weighs_input=call["apply_router_weight_on_input"],
        backend_clips=quant.a1_scale is not None or quant.a2_scale is not None,
    )


def _leaves_the_sum(backend: Any, tokens: int) -> bool:
    """Older releases lack some of these ways to ask for the unsummed rows."""
    defers = getattr(backend.moe_config, "should_defer_moe_finalize", None)
    asks = getattr(backend, "post_gemm2_hook", None) or getattr(backend, "defer_finalize", False)
    return bool(asks or (defers and defers(tokens)))


def _activation_of(name: str, config: Any) -> Activation:
    limit = None if config.clamp_limit is None else float(config.clamp_limit)
    match name:
        case "silu":
            return Activation("silu", limit)
        case "swigluoai":
            return Activation("silu", _GPT_OSS_LIMIT, alpha=1.702, beta=1.0)
        case "swigluoai_uninterleave":
            return Activation("silu", limit, alpha=float(config.alpha), beta=float(config.beta))
        case "swiglustep":
            return Activation("silu", _GPT_OSS_LIMIT if limit is None else limit, "after")
        case "silu_no_mul":
            return Activation("silu")
        case "gelu" | "gelu_no_mul":
            return Activation("gelu")
        case "gelu_tanh" | "gelu_tanh_no_mul":
            return Activation("gelu_tanh")
        case "relu2_no_mul":
            return Activation("relu2")
    raise UnsupportedError(f"the activation {name} is not supported")

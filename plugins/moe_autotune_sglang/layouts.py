"""How SGLang's backends hold their weights, and what they compute between the GEMMs."""

from collections.abc import Mapping
from typing import Any

from moe_autotune.errors import UnsupportedError
from moe_autotune.kernels.experts import Activation, Experts, Layout, Matrices

_HALVES, _ALTERNATING = Layout(), Layout(run=1)
_PLAIN, _FP8 = "UnquantizedFusedMoEMethod", "Fp8MoEMethod"
_READABLE = {
    (_PLAIN, "deep_gemm"): _HALVES,
    (_PLAIN, "flashinfer_cutlass"): Layout(up_first=True),
    **{(_FP8, backend): _HALVES for backend in ("deep_gemm", "cutlass", "hpc_ops")},
}
"""The layouts by a quantization method's exact class and its backend, other than Triton."""
WITH_GLOBAL_IDS = ("flashinfer_cutlass", "hpc_ops")
"""These backends get the ids of all ranks' experts, and the others those of this rank's."""


def on_triton(call: Mapping[str, Any]) -> Experts:
    """`call` has all the arguments of `fused_experts_impl`. Raises UnsupportedError."""
    if call["no_combine"] or call.get("defer_sum"):
        raise UnsupportedError("the model sums the experts' outputs by itself")
    if call["use_int4_w4a16"] or call["w1_zp"] is not None:
        raise UnsupportedError("the weights are packed, or have zero points")
    alpha, block = call["gemm1_alpha"], call["block_shape"]
    alternates = call.get("fuse_swiglu_interleaved") or (
        alpha is not None and call.get("gate_up_interleaved", True)
    )
    limits = call["gemm1_limit"], call.get("swiglu_limit")
    return Experts(
        Matrices.of(call["w1"], call["w1_scale"], block, call["b1"]),
        Matrices.of(call["w2"], call["w2_scale"], call.get("w2_block_shape") or block, call["b2"]),
        _activation_of(call["activation"], call["is_gated"], alpha, *limits),
        _ALTERNATING if alternates and call["is_gated"] else _HALVES,
        weighs_input=call["apply_router_weight_on_input"],
        output_factor=_factor(call["routed_scaling_factor"]),
        # With blocks, `a1_scale` belongs to a rounded copy of the input, which we do not read.
        backend_clips=not block and call["a1_scale"] is not None,
    )


def layout_on(module: Any, backend: str) -> Layout:
    """Returns the layout on a backend other than Triton, or raises UnsupportedError."""
    method = type(module.quant_method)
    layout = _READABLE.get((method.__name__, backend))
    if layout is None or not method.__module__.startswith("sglang.srt.layers.quantization."):
        raise UnsupportedError(f"the layout of {method.__name__} on {backend} is not known")
    return layout


def on_other_backend(module: Any, backend: str, call: Any) -> Experts:
    """`call` is the argument of `run_moe_core`. Raises UnsupportedError."""
    config, layout = module.moe_runner_config, layout_on(module, backend)
    block = up_scales = down_scales = None
    extras = call.hidden_states_scale, getattr(call, "hidden_states_pre_quant", None)
    if config.no_combine or any(each is not None for each in extras):
        raise UnsupportedError("the model rounds the input or sums the outputs by itself")
    if config.gemm1_alpha is not None or getattr(module, "w13_weight_bias", None) is not None:
        raise UnsupportedError(f"{backend}'s layout of a layer like gpt-oss's is not known")
    if type(module.quant_method).__name__ == _FP8:
        if not (block := module.quant_method.weight_block_size):
            raise UnsupportedError(f"{backend} computes with scales that it derives")
        up_scales, down_scales = module.w13_weight_scale_inv, module.w2_weight_scale_inv
    is_global = backend in WITH_GLOBAL_IDS
    if is_global and module.moe_ep_size > 1 and module.num_fused_shared_experts:
        raise UnsupportedError(f"{backend}'s ids of fused shared experts are not known")
    is_scaled = not module.should_fuse_routed_scaling_factor_in_topk
    limits = config.gemm1_clamp_limit, config.swiglu_limit
    return Experts(
        Matrices.of(module.w13_weight, up_scales, block),
        Matrices.of(module.w2_weight, down_scales, block),
        _activation_of(config.activation, config.is_gated, None, *limits),
        layout if config.is_gated else _HALVES,
        first_id=module.moe_ep_rank * module.num_local_experts if is_global else 0,
        weighs_input=config.apply_router_weight_on_input,
        output_factor=_factor(config.routed_scaling_factor if is_scaled else None),
    )


def _factor(routed_scaling_factor: float | None) -> float:
    return 1.0 if routed_scaling_factor is None else float(routed_scaling_factor)


def _activation_of(
    name: str, is_gated: bool, alpha: float | None, limit: float | None, swiglu_limit: float | None
) -> Activation:
    limit = None if limit is None else float(limit)
    match name, is_gated:
        case "silu", True if alpha is not None:
            return Activation("silu", limit, alpha=float(alpha), beta=1.0)
        case "silu", True if limit is not None:
            return Activation("silu", limit, "after")
        case "silu", True if swiglu_limit is not None:
            return Activation("silu", float(swiglu_limit))
        case "silu" | "silu_rounded", _:
            return Activation("silu")
        case "gelu", _:
            return Activation("gelu")
        case "gelu_tanh", True:
            return Activation("gelu_tanh")
        case "relu2", False:
            return Activation("relu2", limit, "soft")
    raise UnsupportedError(f"the activation {name} is not supported")

"""Describes one of vLLM's MoE layers to the core, and runs its local experts."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from moe_autotune.engine.device import current_platform
from moe_autotune.engine.front import Slot
from moe_autotune.engine.layer import Backend, TopK, switched_on
from moe_autotune.families import Features, as_held, marlin, triton
from moe_autotune.quantization import w8a8
from moe_autotune.records import Candidate, LayerShape
from moe_autotune_vllm import down_tma, symbols
from moe_autotune_vllm.description import DESCRIPTION
from moe_autotune_vllm.front import front_of
from moe_autotune_vllm.launch import slot_of

_USUAL_DTYPES = torch.float32, torch.int32
"""The types of the top-k weights and ids that vLLM's own router gives."""


class ExpertsLayer:
    """A `Layer` that runs through vLLM's experts object, without any exchange of tokens."""

    ids_are_local = False

    def __init__(
        self,
        experts: Any,
        w1: torch.Tensor,
        w2: torch.Tensor,
        expert_map: torch.Tensor | None = None,
        router_weight_on_input: bool = False,
        untuned: Backend | None = None,
        wrapper_source: str | None = None,
    ) -> None:
        """With `wrapper_source`, the experts are that backend, which falls back on Triton."""
        self._outermost = experts
        experts = experts.fallback_experts if wrapper_source else experts
        self.experts, self.w1, self.w2 = experts, w1, w2
        self._expert_map, self._router_weight_on_input = expert_map, router_weight_on_input
        self.shape = shape_of(experts.moe_config, experts.quant_config)
        self.padded_hidden_size: int = experts.moe_config.hidden_dim
        self.device = w1.device
        self.slot = slot_of(experts)
        self.front = front_of(experts.moe_config)
        self.local_expert_ids = local_expert_ids(self.shape, expert_map)
        self.skips_padding: bool = symbols.envs.VLLM_MOE_SKIP_PADDING
        self._dtypes = self.slot.routing_dtypes or self.front.routing_dtypes or _USUAL_DTYPES
        self.signature: Hashable = w1.stride(), w2.stride(), router_weight_on_input, self._dtypes
        self.backend = untuned or (self._marlin() if is_marlin(experts) else self._triton())
        if wrapper_source and not untuned:
            is_used_at = functools.partial(falls_back_at, self._outermost, w1, w2)
            self.backend = dataclasses.replace(
                self.backend, kernel_source=wrapper_source, is_used_at=is_used_at
            )

    def select(self, hidden: torch.Tensor, logits: torch.Tensor) -> TopK:
        return _select(hidden, logits, self.shape.topk, self._dtypes)

    def run(
        self,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        as_served: bool = False,
    ) -> torch.Tensor:
        output: torch.Tensor = self._local_kernel.apply(
            hidden_states=hidden,
            w1=self.w1,
            w2=self.w2,
            topk_weights=weights,
            topk_ids=ids,
            activation=self.experts.moe_config.activation,
            global_num_experts=self.experts.moe_config.num_experts,
            expert_map=self._expert_map,
            apply_router_weight_on_input=self._router_weight_on_input,
        )
        return output

    @functools.cached_property
    def _local_kernel(self) -> Any:
        return symbols.FusedMoEKernel(symbols.NoCommunication(), self._outermost)

    def _marlin(self) -> Backend:
        shape = as_held(self.shape, self.padded_hidden_size, self.w2.size(1) * marlin.WEIGHT_TILE)
        local = self.w1.size(0)

        def stock(tokens: int) -> Candidate:
            return marlin.usual(math.ceil(tokens * local / shape.num_experts) * shape.topk / local)

        switches = frozenset[str]()
        # vLLM's description of fp8 weights on Marlin has no block size, so the shape has none.
        if shape.quantization == "fp8_wo" and (groups := self.experts.w1_scale.size(1)) > 1:
            shape = dataclasses.replace(shape, quant_block=shape.hidden_size // groups)
            switches = frozenset([f"fp8 blocks of {shape.quant_block}"])
        return Backend("vllm_marlin_moe", stock, shape, DESCRIPTION.features, switches=switches)

    def _triton(self) -> Backend:
        width = self.w1.size(1) // (1 + self.shape.gated)
        shape = as_held(self.shape, self.padded_hidden_size, width)
        grouped = type(self.experts) is symbols.TritonWNA16Experts

        def stock(tokens: int) -> Candidate:
            knobs = symbols.stock_config(
                self.w1.size(),
                self.w2.size(),
                shape.topk,
                self.experts.quant_config.config_name(self.experts.moe_config.in_dtype),
                tokens,
                block_shape=self.experts.block_shape,
            )
            up, down = (
                triton.as_launched(knobs | (_tile(knobs, rows) if grouped else {}), platform)
                for rows in (tokens, tokens * shape.topk)
            )
            if sorts_rows and (own := down_tma.stock_config(self.experts, self.w2, up, tokens)):
                down = triton.as_launched(own, platform)
            return Candidate(triton.NAME, up, down)

        platform = current_platform()
        # USE_TMA came to vLLM in the same release as the down GEMM's own config file.
        features = Features() if symbols.down_file is None else DESCRIPTION.features
        sorts_rows = down_tma.is_possible(self.experts, self.w2, self.shape)
        features = dataclasses.replace(features, down_tma=sorts_rows)
        kernel = symbols.grouped_kernel if grouped else symbols.kernel
        return Backend(
            "vllm_fused_moe",
            stock,
            shape,
            features,
            kernel,
            config_file=self._config_file,
            switches=self._triton_switches(platform, grouped=grouped),
        )

    def _triton_switches(self, platform: str, *, grouped: bool) -> frozenset[str]:
        envs, weights = symbols.envs, self.shape.quantization
        descriptors = getattr(envs, "VLLM_TRITON_USE_TD", None)
        # Tensor descriptors are on by default only on XPU, and most quantized kernels ignore them.
        has_changed = descriptors not in (None, platform == "xpu") and (grouped or not weights)
        # With DeepGEMM at hand, activation scales are powers of two, and take other kernels.
        in_blocks = weights == "fp8_block"
        is_asked = envs.VLLM_USE_DEEP_GEMM and envs.VLLM_USE_DEEP_GEMM_E8M0
        return switched_on(
            {
                f"VLLM_TRITON_USE_TD={bool(descriptors):d}": has_changed,
                "VLLM_USE_DEEP_GEMM_E8M0=0": in_blocks and not is_asked,
                "no usable DeepGEMM": in_blocks and is_asked and _lacks_deep_gemm(),
            }
        )

    def _config_file(self) -> str:
        symbols.verify(symbols.FILES)
        dtype = self.experts.quant_config.config_name(self.experts.moe_config.in_dtype)
        experts, _, packed = self.w2.size()
        width = packed * (2 if dtype == "int4_w4a16" else 1)
        blocks = self.experts.block_shape and list(self.experts.block_shape)
        return str(symbols.config_file_name(experts, width, dtype, blocks))


class OpaqueLayer:
    """A layer on another backend, run through its quantization method as the model runs it."""

    skips_padding = ids_are_local = False
    signature: Hashable = None

    def __init__(self, module: Any, device: torch.device, backend: Backend) -> None:
        self._module, self._method = module, module.quant_method
        self.shape = shape_of(module.moe_config, self._method.moe_quant_config)
        self.padded_hidden_size: int = module.moe_config.hidden_dim
        self.device, self.backend, self.slot = device, backend, Slot()
        self.front = front_of(module.moe_config)
        self.local_expert_ids = local_expert_ids(self.shape, module.expert_map_manager.expert_map)

    def select(self, hidden: torch.Tensor, logits: torch.Tensor) -> TopK:
        if self._method.is_monolithic:
            config = self._module.moe_config
            return logits.to(config.router_logits_dtype or config.in_dtype), logits
        return _select(hidden, logits, self.shape.topk, self.front.routing_dtypes or _USUAL_DTYPES)

    def run(
        self,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        as_served: bool = False,
    ) -> torch.Tensor:
        output: torch.Tensor = (
            self._module.forward_monolithic(hidden, weights)
            if self._method.is_monolithic
            else self._module.forward_modular(hidden, weights, ids)
        )
        return output


def _lacks_deep_gemm() -> bool:
    """Whether this GPU could run DeepGEMM, but the host lacks the library or an nvcc for it."""
    is_used = symbols.scales_are_powers_of_two
    return bool(is_used and symbols.platform.support_deep_gemm() and not is_used())


def is_marlin(experts: Any) -> bool:
    """Compare the class's name, so that Marlin's module is imported only for models that use it."""
    return type(experts).__name__ == "MarlinExperts"


def falls_back_at(wrapper: Any, w1: torch.Tensor, w2: torch.Tensor, tokens: int) -> bool:
    hidden = torch.empty((tokens, w2.size(1)), dtype=w1.dtype, device="meta")
    return wrapper._select_experts_impl(hidden, w1, w2) is wrapper.fallback_experts


def _select(hidden: torch.Tensor, logits: torch.Tensor, topk: int, dtypes: Sequence[Any]) -> TopK:
    # We avoid the model's router, because it records expert load and may be under torch.compile.
    weights, ids, _ = symbols.fused_topk(hidden, logits, topk, renormalize=True)
    return weights.to(dtypes[0]), ids.to(dtypes[1])


def local_expert_ids(shape: LayerShape, expert_map: torch.Tensor | None) -> Sequence[int]:
    if expert_map is None:
        return range(shape.num_experts)
    places = expert_map[: shape.num_experts].tolist()
    return [expert for expert, place in enumerate(places) if place >= 0]


def shape_of(config: Any, quant: Any) -> LayerShape:
    layout = config.moe_parallel_config
    block = min((size for size in (quant and quant.block_shape) or () if size > 0), default=0)
    details = quant and {
        "per channel": quant.per_out_ch_quant,
        "per token": quant.per_act_token_quant,
        "with zero points": quant.w1_zp is not None,
    }
    return LayerShape(
        num_experts=config.num_logical_experts,
        topk=config.experts_per_token,
        hidden_size=config.hidden_dim_unpadded or config.hidden_dim,
        inter_size=config.intermediate_size,
        dtype=str(config.in_dtype).removeprefix("torch."),
        activation=config.activation.value,
        gated=config.activation.is_gated,
        bias=bool(quant) and quant.w1_bias is not None,
        quantization=_quantization(quant, block) if quant else "",
        quant_block=block,
        tp_size=layout.tp_size,
        ep_size=layout.ep_size,
        quant_detail=" ".join(word for word, holds in (details or {}).items() if holds),
    )


def _quantization(quant: Any, block: int) -> str:
    # Only NVFP4 has a global scale.
    fp4 = "mxfp4" if quant.g1_alphas is None else "nvfp4"
    weights, activations = (
        _number_type(dtype, fp4) for dtype in (quant.weight_quant_dtype, quant.quant_dtype)
    )
    if not activations:
        return f"w4a16_{weights}" if weights.endswith("fp4") else weights and f"{weights}_wo"
    if weights == activations:
        return w8a8(weights, block) if weights in ("fp8", "int8") else weights
    mixed = f"w4a8_{weights}_{activations}"
    return "w4afp8" if (weights, activations) == ("int4", "fp8") else mixed


def _number_type(dtype: object, fp4: str) -> str:
    """Returns our name for a number type, given torch's, vLLM's or Humming's."""
    name = str(dtype or "").removeprefix("torch.").removeprefix("u")
    return "fp8" if name.startswith("float8") else fp4 if name.startswith("float4") else name


def _tile(knobs: dict[str, Any], rows: int) -> dict[str, Any]:
    """Returns the N and K tile that vLLM adds when it launches a GEMM on grouped weights."""
    sizes = dict.fromkeys(("size_k", "size_n", "num_experts", "group_size", "block_size_m"), 1)
    tile: dict[str, Any] = symbols.grouped_tile(knobs, False, rows, real_top_k=1, **sizes)
    return tile

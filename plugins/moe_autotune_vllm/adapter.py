"""Describes a group of vLLM's MoE layers to the core, and runs their local experts."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moe_autotune.families import triton
from moe_autotune.families.base import Family
from moe_autotune.measure.device import describe_environment, read_limits
from moe_autotune.records import Candidate, Config, LayerShape
from moe_autotune_vllm import symbols
from moe_autotune_vllm.launch import slot_of


@dataclass(frozen=True)
class Layer:
    """A `TritonExperts` object, and what vLLM passes to it besides the tokens."""

    experts: Any
    w1: torch.Tensor
    w2: torch.Tensor
    expert_map: torch.Tensor | None = None
    router_weight_on_input: bool = False

    @property
    def shape(self) -> LayerShape:
        config, block_shape = self.experts.moe_config, self.experts.block_shape
        layout = config.moe_parallel_config
        return LayerShape(
            num_experts=config.num_experts,
            topk=config.experts_per_token,
            hidden_size=self.w1.size(2),
            inter_size=self.w2.size(2) * layout.tp_size,
            dtype=str(config.in_dtype).removeprefix("torch."),
            activation=config.activation.value,
            gated=config.activation.is_gated,
            bias=self.experts.w1_bias is not None,
            quantization="fp8_block" if block_shape else "",
            quant_block=min(block_shape or [0]),
            tp_size=layout.tp_size,
            ep_size=layout.ep_size,
        )


class VllmAdapter:
    kernel_source = "vllm_fused_moe"

    def __init__(self, layers: Sequence[Layer], max_tokens: int) -> None:
        first = layers[0]
        self.shape, self.device, self.kernel = first.shape, first.w1.device, symbols.kernel
        self.num_layers, self.max_tokens = len(layers), max_tokens
        self.environment = describe_environment("vllm", symbols.version, self.kernel, self.device)
        self.limits = read_limits(self.kernel, self.device)
        has_tma = bool(self.shape.quant_block) and self.limits.capability // 10 in (9, 10)
        self.family: Family = triton.TritonFamily(self.shape, self.limits, has_tma=has_tma)
        self.local_expert_ids: Sequence[int] = (
            range(self.shape.num_experts)
            if first.expert_map is None
            else (first.expert_map[: self.shape.num_experts] >= 0).nonzero().flatten().tolist()
        )
        self.layers = layers
        self._local_kernels = [
            symbols.FusedMoEKernel(symbols.NoCommunication(), layer.experts) for layer in layers
        ]
        self._routing_dtypes = slot_of(first.experts).routing_dtypes or (torch.float32, torch.int32)
        self._stock = functools.cache(self._ask_for_stock)

    def stock(self, tokens: int) -> Candidate:
        return self._stock(tokens)

    def select(
        self, hidden: torch.Tensor, logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Not the model's router: that records expert load, and may be under torch.compile.
        weights, ids, _ = symbols.fused_topk(hidden, logits, self.shape.topk, renormalize=True)
        return weights.to(self._routing_dtypes[0]), ids.to(self._routing_dtypes[1])

    def run(
        self,
        candidate: Candidate,
        layer: int,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
    ) -> torch.Tensor:
        live, tokens = self.layers[layer], hidden.size(0)
        slot = slot_of(live.experts)
        serving = slot.winners
        slot.winners = {} if candidate == self.stock(tokens) else {tokens: candidate}
        try:
            output: torch.Tensor = self._local_kernels[layer].apply(
                hidden_states=hidden,
                w1=live.w1,
                w2=live.w2,
                topk_weights=weights,
                topk_ids=ids,
                activation=live.experts.moe_config.activation,
                global_num_experts=self.shape.num_experts,
                expert_map=live.expert_map,
                apply_router_weight_on_input=live.router_weight_on_input,
            )
        finally:
            slot.winners = serving
        return output

    def install(self, winners: Mapping[int, Candidate]) -> None:
        for layer in self.layers:
            slot_of(layer.experts).winners = winners

    def _ask_for_stock(self, tokens: int) -> Candidate:
        layer = self.layers[0]
        knobs = symbols.stock_config(
            layer.w1.size(),
            layer.w2.size(),
            self.shape.topk,
            layer.experts.quant_config.config_name(layer.experts.moe_config.in_dtype),
            tokens,
            block_shape=layer.experts.block_shape,
        )
        # vLLM forces SPLIT_K to 1 at the launch, so it is no part of a config.
        config = Config({knob: value for knob, value in knobs.items() if knob != "SPLIT_K"})
        return Candidate(triton.NAME, config, config)

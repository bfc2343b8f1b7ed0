"""vLLM's real experts on random weights, with no model and no server. For benchmarks and tests."""

import sys
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
    RoutingMethodType,
    fp8_w8a8_moe_quant_config,
    int4_w4a16_moe_quant_config,
)
from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map
from vllm.model_executor.layers.quantization.utils.marlin_utils_test import marlin_quantize
from vllm.scalar_type import scalar_types
from vllm.utils import deep_gemm
from vllm.v1.worker.workspace import reset_workspace_manager

from moe_autotune.engine.group import LayerGroup
from moe_autotune.errors import UnsupportedError
from moe_autotune.records import LayerShape
from moe_autotune_vllm import symbols
from moe_autotune_vllm.front import use_workspace
from moe_autotune_vllm.launch import hook_marlin, hook_triton
from moe_autotune_vllm.layer import ExpertsLayer

Matrices = list[tuple[torch.Tensor, torch.Tensor | None]]
"""The up and the down GEMM's weights by expert, each with its blocks' scales if it has any."""


class _RandomLayer(ExpertsLayer):
    """A layer that remembers its weights in a form that plain torch can multiply."""

    def __init__(
        self, experts: Any, weights: list[torch.Tensor], plain: Matrices, expert_map: Any
    ) -> None:
        """The expert map is read on the host, and only then moved to the weights' device."""
        super().__init__(experts, weights[0], weights[1], expert_map)
        self._expert_map = None if expert_map is None else expert_map.to(self.device)
        self.plain = plain
        use_workspace(self.front)


def standalone_adapter(
    shape: LayerShape, device: torch.device, max_tokens: int, num_layers: int = 1
) -> LayerGroup:
    """Returns a layer group on the first rank of `shape`. int4 runs on Marlin, the rest on Triton.

    It resets vLLM's workspace, so never call it in a server.
    """
    is_split_twice = min(shape.tp_size, shape.ep_size) > 1
    if shape.quantization not in ("", "fp8_block", "int4_wo") or is_split_twice or shape.bias:
        raise UnsupportedError(f"cannot build a layer of [{shape}] without a model")
    hook_triton()
    reset_workspace_manager()
    symbols.init_workspace(device)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    with symbols.set_current_config(VllmConfig()):
        layers = [_random_layer(shape, device, generator) for _ in range(num_layers)]
        return LayerGroup("vllm", symbols.version, layers, max_tokens)


def plain_weights(layer: _RandomLayer) -> Matrices:
    return layer.plain


def scale_as_with_deep_gemm() -> None:
    """Have vLLM scale fp8 activations as a full install does, even if DeepGEMM is missing here.

    Where DeepGEMM could run, vLLM rounds the scales to powers of two on every backend, and only
    then takes the down GEMM's TMA path. Neither needs any of DeepGEMM's code.
    """
    name, envs = "is_deep_gemm_e8m0_used", symbols.envs
    stock, fits_device = getattr(deep_gemm, name), symbols.platform.support_deep_gemm()

    def is_used() -> bool:
        return bool(fits_device and envs.VLLM_USE_DEEP_GEMM and envs.VLLM_USE_DEEP_GEMM_E8M0)

    # Each module that has imported the function holds it under a name of its own.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and vars(module).get(name) is stock:
            setattr(module, name, is_used)
    vars(symbols)["scales_are_powers_of_two"] = is_used


def _random_layer(
    shape: LayerShape, device: torch.device, generator: torch.Generator | None
) -> _RandomLayer:
    config, plain = _config_of(shape, device), _random_weights(shape, device, generator)
    if shape.quantization == "int4_wo":
        experts, weights, plain = _on_marlin(config, plain, shape.quant_block)
    else:
        weights, scales = map(list, zip(*plain, strict=True))
        quantization = (
            fp8_w8a8_moe_quant_config(*scales, block_shape=[shape.quant_block] * 2)
            if shape.quantization
            else FusedMoEQuantConfig.make()
        )
        experts = symbols.TritonExperts(config, quantization)
    _, expert_map, _ = determine_expert_map(shape.ep_size, 0, shape.num_experts)
    return _RandomLayer(experts, weights, plain, expert_map)


def _config_of(shape: LayerShape, device: torch.device) -> Any:
    layout = FusedMoEParallelConfig.make_no_parallel()
    layout.tp_size, layout.ep_size, layout.use_ep = shape.tp_size, shape.ep_size, shape.ep_size > 1
    return FusedMoEConfig(
        num_experts=shape.num_experts,
        experts_per_token=shape.topk,
        hidden_dim=shape.hidden_size,
        intermediate_size=shape.inter_size,
        num_local_experts=shape.local_experts,
        num_logical_experts=shape.num_experts,
        activation=MoEActivation(shape.activation),
        device=device,
        routing_method=RoutingMethodType.Renormalize,
        moe_parallel_config=layout,
        in_dtype=getattr(torch, shape.dtype),
    )


def _random_weights(
    shape: LayerShape, device: torch.device, generator: torch.Generator | None
) -> Matrices:
    """Returns fp8 blocks if the shape has them, and otherwise 16-bit weights."""
    sizes = (shape.up_columns, shape.hidden_size), (shape.hidden_size, shape.sharded_intermediate)
    block, experts, dtype = shape.quant_block, shape.local_experts, getattr(torch, shape.dtype)
    matrices: Matrices = []
    for rows, depth in sizes:
        # This scale keeps the activations near 1.
        size, scale = (experts, rows, depth), depth**-0.5
        values = torch.randn(size, generator=generator, dtype=dtype, device=device)
        if shape.quantization == "fp8_block":
            blocks = (experts, -(-rows // block), -(-depth // block))
            # The scales are unequal, so that a kernel which takes the wrong block's scale is
            # caught.
            scales = scale * (0.5 + torch.rand(blocks, generator=generator, device=device))
            matrices.append((values.to(torch.float8_e4m3fn), scales))
        else:
            matrices.append((values.mul_(scale), None))
    return matrices


def _on_marlin(
    config: Any, matrices: Matrices, group_size: int
) -> tuple[Any, list[torch.Tensor], Matrices]:
    """Round the weights to int4. Returns the experts, the packed weights and the rounded ones."""
    hook_marlin()
    int4, gemms = scalar_types.uint4b8, []
    for values, _ in matrices:
        by_expert = (marlin_quantize(matrix.T, int4, group_size) for matrix in values)
        gemms.append([torch.stack(parts) for parts in zip(*by_expert, strict=True)])
    rounded, packed, scales = zip(*gemms, strict=True)
    quantization = int4_w4a16_moe_quant_config(*scales, block_shape=[0, group_size])
    experts = symbols.marlin_moe.MarlinExperts(config, quantization)
    return experts, list(packed), [(values.mT, None) for values in rounded]

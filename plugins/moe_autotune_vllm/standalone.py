"""vLLM's real experts on random weights, with no model and no server. For benchmarks and tests."""

import torch

from moe_autotune.engine.group import LayerGroup
from moe_autotune.errors import UnsupportedError
from moe_autotune.records import LayerShape
from moe_autotune_vllm import symbols
from moe_autotune_vllm.launch import hook_triton
from moe_autotune_vllm.layer import ExpertsLayer


def standalone_adapter(
    shape: LayerShape, device: torch.device, max_tokens: int, num_layers: int = 1
) -> LayerGroup:
    """Returns a layer group on the first rank of `shape`.

    It resets vLLM's workspace, so never call it in a server.
    """
    if shape.quantization not in ("", "fp8_block") or shape.ep_size > 1 or shape.bias:
        raise UnsupportedError(f"cannot build a layer of [{shape}] without a model")
    hook_triton()
    symbols.reset_workspace()
    symbols.init_workspace(device)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    with symbols.set_current_config(symbols.VllmConfig()):
        layers = [_random_layer(shape, device, generator) for _ in range(num_layers)]
        return LayerGroup("vllm", symbols.version, layers, max_tokens)


def _random_layer(
    shape: LayerShape, device: torch.device, generator: torch.Generator | None
) -> ExpertsLayer:
    layout = symbols.FusedMoEParallelConfig.make_no_parallel()
    layout.tp_size = shape.tp_size
    config = symbols.FusedMoEConfig(
        num_experts=shape.num_experts,
        experts_per_token=shape.topk,
        hidden_dim=shape.hidden_size,
        intermediate_size=shape.inter_size,
        num_local_experts=shape.num_experts,
        num_logical_experts=shape.num_experts,
        activation=symbols.MoEActivation(shape.activation),
        device=device,
        routing_method=symbols.RoutingMethodType.Renormalize,
        moe_parallel_config=layout,
        in_dtype=getattr(torch, shape.dtype),
    )
    sizes = (shape.up_columns, shape.hidden_size), (shape.hidden_size, shape.sharded_intermediate)
    block, experts = shape.quant_block, shape.num_experts
    weights, scales = [], []
    for rows, depth in sizes:
        # This scale keeps the activations near 1.
        size, scale = (experts, rows, depth), depth**-0.5
        values = torch.randn(size, generator=generator, dtype=config.in_dtype, device=device)
        weights.append(values.to(torch.float8_e4m3fn) if block else values.mul_(scale))
        if block:
            blocks = (experts, -(-rows // block), -(-depth // block))
            # The scales are unequal, so that a kernel which takes the wrong block's scale is
            # caught.
            scales.append(scale * (0.5 + torch.rand(blocks, generator=generator, device=device)))
    quantization = (
        symbols.fp8_quant_config(*scales, block_shape=[block, block])
        if block
        else symbols.FusedMoEQuantConfig.make()
    )
    return ExpertsLayer(symbols.TritonExperts(config, quantization), weights[0], weights[1])

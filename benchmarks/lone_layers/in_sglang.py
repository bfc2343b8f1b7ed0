"""SGLang's real MoE layer on random weights, with no model or server. For benchmarks and tests."""

import dataclasses
import functools
from contextlib import AbstractContextManager

import torch
from sglang.srt.layers.quantization.fp8 import Fp8Config

from moe_autotune.engine.group import LayerGroup
from moe_autotune.errors import UnsupportedError
from moe_autotune.offline.first_rank import without_weights
from moe_autotune.offline.random_weights import fill
from moe_autotune.records import LayerShape
from moe_autotune_sglang import symbols
from moe_autotune_sglang.discovery import find_layers
from moe_autotune_sglang.launch import hook_triton
from moe_autotune_sglang.layer import SglangLayer
from moe_autotune_sglang.offline import become_first_rank


def standalone_adapter(
    shape: LayerShape, device: torch.device, max_tokens: int, num_layers: int = 1
) -> LayerGroup:
    """Returns a layer group on the first rank of `shape`.

    It sets SGLang's globals, so never call it in a server.
    """
    if shape.quantization not in ("", "fp8_block") or shape.bias:
        raise UnsupportedError(f"cannot build a layer of [{shape}] without a model")
    _be_the_only_rank(device)
    blocks = {"weight_block_size": [shape.quant_block] * 2, "activation_scheme": "dynamic"}
    quantization = Fp8Config(True, **blocks) if shape.quantization else None
    sizes = shape.num_experts, shape.hidden_size, shape.sharded_intermediate
    dtype = getattr(torch, shape.dtype)
    with _as_first_of(shape.ep_size), without_weights(symbols.FusedMoE, dtype, device):
        modules = [
            symbols.FusedMoE(*sizes, index, shape.topk, quant_config=quantization)
            for index in range(num_layers)
        ]
    for seed, module in enumerate(modules):
        fill(module, shape.hidden_size, device, seed)
        module.quant_method.process_weights_after_loading(module)
    with torch.no_grad():
        layers = list(find_layers(torch.nn.ModuleList(modules), device))
    for layer in layers:
        if layer.backend.why_untuned:
            raise UnsupportedError(layer.backend.why_untuned)
        # The module was built as a whole layer that is as wide as one rank's part.
        whole = {"inter_size": shape.inter_size, "tp_size": shape.tp_size}
        layer.shape = dataclasses.replace(layer.shape, **whole)  # type: ignore[arg-type]
    return LayerGroup("sglang", symbols.version, layers, max_tokens)


def plain_weights(layer: SglangLayer) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """Returns the up and the down GEMM's weights by expert, each with its blocks' scales if any."""
    held = dict(layer.module.named_parameters())
    return [(held[name], held.get(f"{name}_scale_inv")) for name in ("w13_weight", "w2_weight")]


def _as_first_of(ep_size: int) -> AbstractContextManager[object]:
    """A layer that is built in this block holds the first rank's share of the experts."""
    sizes = dict.fromkeys(("tp_size", "attn_tp_size", "moe_ep_size"), ep_size)
    # SGLang would compare those sizes with its process groups, which have one member.
    groups = dict.fromkeys(("tp_group", "attn_tp_group", "moe_ep_group") if ep_size > 1 else ())
    layout: AbstractContextManager[object] = symbols.get_parallel().override(**sizes, **groups)
    return layout


@functools.cache
def _be_the_only_rank(device: torch.device) -> None:
    arguments = symbols.ServerArgs("dummy", device=device.type, moe_runner_backend="triton")
    become_first_rank(arguments, 1, device)
    symbols.initialize_moe_config()
    hook_triton()

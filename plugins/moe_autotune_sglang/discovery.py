"""Finds the MoE layers of a loaded model, and says why any of them stays on stock."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from moe_autotune.engine.front import Front
from moe_autotune.engine.layer import Backend, on_other_backend
from moe_autotune.errors import UnsupportedError, describe
from moe_autotune.families import triton
from moe_autotune.records import LayerShape
from moe_autotune_sglang import backends, front, symbols
from moe_autotune_sglang.description import DESCRIPTION
from moe_autotune_sglang.launch import hook_marlin, probe
from moe_autotune_sglang.layer import SglangLayer
from moe_autotune_sglang.layouts import WITH_GLOBAL_IDS
from moe_autotune_sglang.slots import LayerSlot, slot_of

_SELF_ROUTING = ("flashinfer_trtllm", "flashinfer_mxfp4")
_TRTLLM_PADDING = 128

_Failures = dict[tuple[LayerShape, type], str]
"""Why a probe failed, by kind of layer. Without this, each layer would repeat a failed build."""


def find_layers(model: Any, device: torch.device, redundant: int = 0) -> Iterator[SglangLayer]:
    """Yields the model's layers. `redundant` is the number of expert copies that EPLB adds."""
    failures: _Failures = {}
    for block in model.modules():
        routers = [m for m in block.children() if isinstance(m, symbols.TopK)]
        for module in block.children():
            if isinstance(module, symbols.FusedMoE):
                shape = shape_of(module, getattr(model, "config", None), redundant)
                layer = _describe(module, device, shape, redundant, failures)
                if routers and _routes_by_itself(module, routers[0].topk_config):
                    layer.router = routers[0].topk_config
                elif routers and not (layer.backend.why_untuned and layer.front.why_declined):
                    layer.imitate(routers[0].topk_config.custom_routing_function)
                yield layer


def _describe(
    module: Any, device: torch.device, shape: LayerShape, redundant: int, failures: _Failures
) -> SglangLayer:
    name = _backend_name(module)
    is_other = name not in ("triton", "marlin", "")

    def untuned(why: str, advice: str = "", *, runs_alone: bool = True) -> SglangLayer:
        source = backends.source_of(name)
        backend = Backend(source, why_untuned=why, advice=advice, runs_alone=runs_alone)
        in_front = (
            front.front_on(module, name) if runs_alone and is_other else Front(why_declined=why)
        )
        layer = SglangLayer(module, device, shape, backend, LayerSlot(front=in_front))
        layer.ids_are_local = name not in WITH_GLOBAL_IDS
        return layer

    hands_off = _why_hands_off(module, device, redundant)
    if is_other:
        return untuned(*on_other_backend(DESCRIPTION, name, shape), runs_alone=not hands_off)
    if hands_off:
        name = name or type(module.quant_method).__name__
        return untuned(hands_off, runs_alone=False)
    if shape.dtype not in ("float16", "bfloat16"):
        return untuned(f"only 16-bit activations are supported, and these are {shape.dtype}")
    if name != "triton":
        try:
            hook_marlin()
        except UnsupportedError as error:
            if name == "marlin":
                return untuned(str(error))

    kind = shape, type(module.quant_method)
    try:
        reached = None if kind in failures else probe(untuned(""))
    except Exception as error:  # noqa: BLE001 - an unknown kernel must cost only its layer
        failures[kind] = describe(error)
    if kind in failures:
        name = name or type(module.quant_method).__name__
        return untuned(f"{name} does not run by itself ({failures[kind]})", runs_alone=False)
    # The probe reached none of our hooks, so the quantization method has a kernel of its own.
    if reached is None:
        name = type(module.quant_method).__name__
        return untuned(f"{name} runs the MoE layers on a kernel of its own, which is not tuned")
    slot = slot_of(module, reached.arguments["w1"])
    if reached.family == triton.NAME:
        slot.front.why_declined, slot.front.align = front.why_unhooked(), front.align
        described = backends.on_triton(module, shape, reached)
    else:
        slot.front.why_declined = "the layout of Marlin's weights is not known"
        described = backends.on_marlin(shape, reached)
    return SglangLayer(module, device, *described, slot)


def _routes_by_itself(module: Any, router: Any) -> bool:
    """Whether the backend's kernel takes the logits. Releases before 1.0 say so only by name."""
    if output_format := getattr(router, "output_format", None):
        return bool(output_format.name == "BYPASSED")
    return _backend_name(module) in _SELF_ROUTING


def _why_hands_off(module: Any, device: torch.device, redundant: int) -> str:
    """Returns why we must not even run this layer, or "" if we may."""
    method = type(module.quant_method).__name__
    if _exchanges_tokens(module.dispatcher):
        return "ranks exchange tokens inside the layer; `--moe-a2a-backend none` can be tuned"
    if redundant:
        return "EPLB with redundant experts is not supported"
    on_host = any(tensor.device.type != device.type for tensor in module.parameters())
    if on_host or method.startswith(("KTEP", "Paged")) or getattr(module, "_dwdp_bound", False):
        return "the experts' weights are not all on this device"
    return ""


def _exchanges_tokens(dispatcher: Any) -> bool:
    # Some all-to-all backends keep the standard dispatcher, and bypass it with repacked weights.
    if type(dispatcher) is not symbols.StandardDispatcher or not symbols.a2a_backend().is_none():
        return True
    names = ("fp4_allgather", "enable_flashinfer_cutlass_moe")
    gathers = next(getattr(dispatcher, name) for name in names if hasattr(dispatcher, name))
    return bool(gathers and symbols.get_parallel().attn_dp_size > 1)


def _backend_name(module: Any) -> str:
    """Returns the backend that the layer or the server's flag names, or "" if neither does."""
    owners = (module, getattr(module, "runner", None), getattr(module.quant_method, "runner", None))
    said = [*(getattr(owner, "runner_backend", None) for owner in owners), symbols.runner_backend()]
    return next((str(each.value) for each in said if each and each.value != "auto"), "")


def shape_of(module: Any, model_config: Any, redundant: int) -> LayerShape:
    config, shared = module.moe_runner_config, module.num_fused_shared_experts
    quantization, block = backends.guess_quantization(module)
    held = module.intermediate_size_per_partition
    inter_size = held * module.moe_tp_size
    # FlashInfer's TRT-LLM backend rounds the intermediate size up, and keeps no record of the true
    # size.
    with contextlib.suppress(AttributeError):
        declared = model_config.moe_intermediate_size
        if (
            module.use_flashinfer_trtllm_moe
            and 0 < held - declared / module.moe_tp_size < _TRTLLM_PADDING
        ):
            inter_size = declared
    return LayerShape(
        num_experts=(module.num_local_experts - shared) * module.moe_ep_size - redundant,
        topk=config.top_k - shared,
        hidden_size=getattr(module, "hidden_size_unpadded", config.hidden_size),
        inter_size=inter_size,
        dtype=str(config.params_dtype).removeprefix("torch."),
        activation=config.activation,
        gated=config.is_gated,
        bias=getattr(module, "w13_weight_bias", None) is not None,
        quantization=quantization,
        quant_block=block,
        tp_size=module.moe_tp_size,
        ep_size=module.moe_ep_size,
        quant_detail="with zero points" if getattr(module.quant_config, "has_zp", False) else "",
        fused_shared=shared,
    )

"""Stand-ins for compiled ops of vLLM that the tiny models of emulation do not need."""

import functools

import torch
from torch.nn import functional
from vllm.model_executor.layers.activation import GeluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.quantization.utils import flashinfer_utils


def gelu(approximate, output, values):
    output.copy_(GeluAndMul(approximate).forward_native(values.float()))


def clamped(output, values, limit, alpha=1.0, beta=0.0):
    gate, up = values.float().chunk(2, dim=-1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    output.copy_(gate * torch.sigmoid(alpha * gate) * (up + beta))


def gpt_oss(output, values):
    output.copy_(SwigluOAIAndMul().forward_native(values.float()))


@functools.cache
def register_activations():
    ops = {
        "gelu_and_mul": (functools.partial(gelu, "none"), ""),
        "gelu_tanh_and_mul": (functools.partial(gelu, "tanh"), ""),
        "swigluoai_and_mul": (gpt_oss, ""),
        "silu_and_mul_with_clamp": (clamped, ", float limit, float alpha, float beta"),
    }
    for name, (function, more) in ops.items():
        torch.library.define(f"_C::{name}", f"(Tensor(a!) output, Tensor values{more}) -> ()")
        torch.library.impl(f"_C::{name}", "CPU", function)


def cutedsl_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **rest):
    """FlashInfer's kernel for SiLU. The order of the rows comes from vLLM's own repacking."""
    rows = torch.arange(w1.size(1)).view(1, -1, 1)
    order = flashinfer_utils.interleave_w13_up_gate_for_flashinfer_cutedsl_sm90(rows).flatten()
    ids, halves = topk_ids.long(), w1[:, order.argsort()].float()
    gate, up = torch.einsum("th,tkih->tki", hidden_states.float(), halves[ids]).chunk(2, dim=-1)
    weighed = functional.silu(gate) * up * (topk_weights * (ids >= 0)).unsqueeze(-1)
    output.copy_(torch.einsum("tki,tkhi->th", weighed, w2[ids].float()))

"""What our kernels must compute, in plain torch and in float32.

It runs in a live server, beside a full KV cache. So it widens only a few rows of weights at a time,
and uses no matrix product, for which cuBLAS would keep memory and might round to TF32.
"""

from collections.abc import Iterator

import torch
from torch.nn import functional

from moe_autotune.kernels.experts import Activation, Experts, Matrices

_CHUNK_ELEMENTS = 1 << 22


def in_float32(
    experts: Experts, hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """Returns the weighted sum of each token's local experts."""
    output, weights = torch.zeros_like(hidden, dtype=torch.float32), weights.float()
    for token, slot, expert in _local_pairs(experts, ids):
        rows, weight = _product(experts.up, expert, hidden[token]), weights[token, slot]
        between = _activate(experts, rows * weight if experts.weighs_input else rows)
        result = _product(experts.down, expert, between)
        output[token] += result if experts.weighs_input else result * weight
    return output * experts.output_factor


def size_before_activation(
    experts: Experts, hidden: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """Returns the root mean square of the up GEMM's outputs, without biases, over a few pairs."""
    up, pairs = experts.up._replace(bias=None), list(_local_pairs(experts, ids))[: ids.size(1)]
    rows = [_product(up, expert, hidden[token]) for token, _, expert in pairs]
    return torch.cat(rows or [hidden[0].float()]).square().mean().sqrt()


def _local_pairs(experts: Experts, ids: torch.Tensor) -> Iterator[tuple[int, int, int]]:
    """Yields the token, the slot of top-k and the local expert of each pair on this rank."""
    local = range(experts.up.values.size(0))
    by_id = local if experts.expert_map is None else experts.expert_map.tolist()
    for token, chosen in enumerate(ids.tolist()):
        for slot, place in enumerate(each - experts.first_id for each in chosen):
            if 0 <= place < len(by_id) and by_id[place] in local:
                yield token, slot, by_id[place]


def _product(matrices: Matrices, expert: int, vector: torch.Tensor) -> torch.Tensor:
    values, scales, (block_rows, block_depth), bias = matrices
    _, rows, depth = values.shape
    step, parts = max(1, _CHUNK_ELEMENTS // depth), []
    for first in range(0, rows, step):
        terms = values[expert, first : first + step].float() * vector
        if scales is not None:
            of_row = torch.arange(first, first + len(terms), device=vector.device) // block_rows
            terms *= scales[expert, of_row].repeat_interleave(block_depth, 1)[:, :depth]
        parts.append(terms.sum(1))
    return torch.cat(parts) if bias is None else torch.cat(parts) + bias[expert]


def _activate(experts: Experts, rows: torch.Tensor) -> torch.Tensor:
    activation = experts.activation
    if not experts.is_gated:
        return _of_gate(activation, rows)
    first, second = (each.flatten() for each in rows.view(-1, 2, experts.run).unbind(1))
    gate, up = (second, first) if experts.layout.up_first else (first, second)
    if activation.limit is not None:
        up = up.clamp(-activation.limit, activation.limit)
    return _of_gate(activation, gate) * (up + activation.beta)


def _of_gate(activation: Activation, gate: torch.Tensor) -> torch.Tensor:
    limit = activation.limit
    if limit is not None and activation.clamp != "after":
        is_soft = activation.clamp == "soft"
        gate = limit * torch.tanh(gate / limit) if is_soft else gate.clamp(max=limit)
    match activation.function:
        case "silu":
            result = gate * torch.sigmoid(activation.alpha * gate)
        case "gelu":
            result = functional.gelu(gate)
        case "gelu_tanh":
            result = functional.gelu(gate, approximate="tanh")
        case "relu2":
            result = gate.relu().square()
    return result.clamp(max=limit) if limit is not None and activation.clamp == "after" else result

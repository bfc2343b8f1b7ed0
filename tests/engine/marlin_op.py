"""Stands in for Marlin's compiled ops. It follows the alignment, so a wrong block size shows."""

import torch

TILE = 16


def repack(b_q_weight, *args, **kwargs):
    """Into the op's shape. Any order will do for random weights."""
    experts, packed_rows, _ = b_q_weight.shape
    return b_q_weight.reshape(experts, packed_rows * 8 // TILE, -1).clone()


def gemm(rows, output, weights, alignment, router_weights, named):
    sorted_ids, block_experts, total = alignment
    size, topk, depth = named["moe_block_size"], named["top_k"], named["size_k"]
    for block, pairs in enumerate(sorted_ids[: int(total[0])].split(size)):
        pairs, expert = pairs[pairs < len(output)].long(), int(block_experts[block])
        if expert >= 0:
            nibbles = weights[expert].flatten()[:, None] >> torch.arange(0, 32, 4) & 15
            product = rows[pairs // topk].float() @ (nibbles.view(depth, -1) - 7.5) / 64
            if named["mul_topk_weights"]:
                product *= router_weights.flatten()[pairs, None]
            output[pairs] = product.to(output.dtype)
    return output

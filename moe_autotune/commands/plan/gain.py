"""An estimate of our kernels' gain on a layer, fitted to an H100 by `benchmarks/fit_gain.py`."""

from collections.abc import Collection, Mapping, Sequence

from moe_autotune.devices import Generation, find_gpu
from moe_autotune.families.own_names import DECODE, GROUPED
from moe_autotune.policy.roofline import roofline_of
from moe_autotune.records import LayerShape

Weights = Mapping[str, Sequence[float]]
"""For `stock` and for `ours`, what each of the `terms` adds to the layer's milliseconds."""

TOKENS = {DECODE: (1, 2, 4), GROUPED: (32, 512, 8192)}
FITTED: Mapping[str, Weights] = {
    DECODE: {"stock": (0.0157, 1.0967, 0, 100.7433), "ours": (0.0026, 1.1025, 0, 43.5336)},
    GROUPED: {"stock": (0.0174, 1.0074, 1.616, 4.0999), "ours": (0.0118, 1.0023, 1.4015, 2.9443)},
}


def expected_gains(device: str, shape: LayerShape, kernels: Collection[str]) -> dict[int, float]:
    """Returns nothing for GPUs and weights that are unlike those that were timed."""
    gpu = find_gpu(device)
    is_alike = (
        gpu and gpu.generation is Generation.HOPPER and shape.quantization in ("", "fp8_block")
    )
    if not (is_alike and roofline_of(device, shape)):
        return {}
    return {
        tokens: round(gain(FITTED[kernel], terms(device, shape, tokens)), 2)
        for kernel in kernels
        for tokens in TOKENS[kernel]
    }


def terms(device: str, shape: LayerShape, tokens: int) -> list[float]:
    """Returns a constant, and the least times to read the experts, to multiply and to write."""
    roofline, pairs = roofline_of(device, shape), tokens * shape.topk / shape.ep_size
    assert roofline
    written = pairs * 2 * shape.hidden_size / shape.expert_bytes * roofline.ms_per_expert
    read = shape.active_experts(tokens) * roofline.ms_per_expert
    return [1, read, tokens * roofline.ms_per_token, written]


def gain(weights: Weights, of_layer: Sequence[float]) -> float:
    """Stock is kept where it wins, so a gain is never below 1."""
    stock, ours = (
        sum(weight * term for weight, term in zip(weights[side], of_layer, strict=True))
        for side in ("stock", "ours")
    )
    return max(1.0, stock / ours)

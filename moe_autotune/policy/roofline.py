"""The least time that a layer can take on a device, by its data sheet."""

import functools
from dataclasses import dataclass

from moe_autotune.devices import find_gpu
from moe_autotune.quantization import is_tunable, scheme_of
from moe_autotune.records import LayerShape

_REACHABLE = 0.94
"""A kernel on an H100 reads 3.15 of the data sheet's 3.35 TB/s."""
_NEAR = 1.05


@dataclass(frozen=True)
class Roofline:
    """What one device needs at least for the parts of one layer's work."""

    ms_per_expert: float
    """The time to read one expert's weights from memory."""
    ms_per_token: float
    """The time for one token's arithmetic, if the ranks share it evenly."""

    def ms(self, tokens: int, active: float) -> float:
        """Returns the time to read the `active` experts or to multiply, whichever is longer."""
        return max(active * self.ms_per_expert, tokens * self.ms_per_token)

    def is_reached(self, latency_ms: float, tokens: int, active: float) -> bool:
        """Whether a layer that takes this long leaves a search next to nothing to find."""
        return latency_ms <= _NEAR * self.ms(tokens, active) / _REACHABLE


@functools.cache
def roofline_of(device: str, shape: LayerShape) -> Roofline | None:
    """Returns None if the device's peaks or the size of this kind of weights are not known."""
    peaks = gpu.peaks if (gpu := find_gpu(device)) else None
    if peaks is None or not is_tunable(shape.quantization):
        return None
    factor = peaks.fp8_factor if shape.quantization.startswith("fp8") else 2
    rate = peaks.teraflops * (factor if scheme_of(shape.quantization).activation_bytes < 2 else 1)
    flops_per_token = 2 * shape.topk / shape.ep_size * shape.expert_bytes / shape.weight_bytes
    bytes_per_ms = peaks.gigabytes_per_s * 1e6
    return Roofline(
        ms_per_expert=shape.expert_bytes / bytes_per_ms,
        ms_per_token=flops_per_token / rate / 1e9,
    )

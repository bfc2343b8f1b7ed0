"""The least time that a layer can take on a device, by its data sheet."""

import functools
import re
from typing import NamedTuple

import numpy as np

from moe_autotune.measure.routing import BALANCED, POWER_LAWS, draw_routing
from moe_autotune.quantization import is_tunable, scheme_of
from moe_autotune.records import LayerShape

_DRAWS = 4
_ROWS_THAT_REACH_ALL = 16
"""With so many rows for each expert on average, hardly any expert goes without."""


class Peaks(NamedTuple):
    """A device's peak memory bandwidth and arithmetic rate."""

    gigabytes_per_s: float
    teraflops: float
    """The rate for dense 16-bit arithmetic."""
    fp8_factor: float = 2


_PEAKS = {
    r"A100-SXM4-80GB": Peaks(2039, 312, 1),
    r"A100 80GB PCIe": Peaks(1935, 312, 1),
    r"H100 80GB HBM3": Peaks(3350, 989),
    r"H100 PCIe": Peaks(2000, 756.5),
    r"H200$": Peaks(4800, 989),
    r"\bB200$": Peaks(7700, 2250),
    r"\bGB200$": Peaks(8000, 2500),
    r"\bL4$": Peaks(300, 121),
    r"\bL40S$": Peaks(864, 362),
    r"Arc.* Pro B60": Peaks(456, 98.3, 1),
}
"""The peaks by torch's name for the device. The figures are from AIConfigurator's system files."""


def roofline_ms(device: str, shape: LayerShape, tokens: int, active: float) -> float | None:
    """Returns the time to read the `active` experts' weights or to multiply, whichever is longer.

    The arithmetic is taken to be shared evenly among ranks. Returns None if the device, the kind of
    weights or `active` is not known.
    """
    peaks = next((peaks for name, peaks in _PEAKS.items() if re.search(name, device)), None)
    if peaks is None or not is_tunable(shape.quantization) or not active:
        return None
    factor = peaks.fp8_factor if shape.quantization.startswith("fp8") else 2
    rate = peaks.teraflops * (factor if scheme_of(shape.quantization).activation_bytes < 2 else 1)
    flops = 2 * tokens * shape.topk / shape.ep_size * shape.expert_bytes / shape.weight_bytes
    return max(active * shape.expert_bytes / peaks.gigabytes_per_s / 1e6, flops / rate / 1e9)


@functools.cache
def active_experts(experts: int, topk: int, ep: int, tokens: int, distribution: str) -> float:
    """Returns the mean number of active experts on the busiest rank, or 0 if it cannot be told."""
    if distribution not in (*POWER_LAWS, BALANCED) or not max(topk, ep) <= experts <= 4096:
        return 0
    shape, rng = LayerShape(experts, topk, 1, 1, "", ep_size=ep), np.random.default_rng(0)
    if tokens * topk >= _ROWS_THAT_REACH_ALL * experts:
        return shape.local_experts
    draws = (np.unique(draw_routing(shape, tokens, distribution, rng)) for _ in range(_DRAWS))
    return float(np.mean([(ids < shape.local_experts).sum() for ids in draws]))

"""The least time that a layer can take on a device, by its data sheet."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from moe_autotune.quantization import is_tunable, scheme_of
from moe_autotune.records import LayerShape


class Peaks(NamedTuple):
    """A device's peak memory bandwidth and arithmetic rate, and the size of its L2 cache."""

    gigabytes_per_s: float
    teraflops: float
    """The rate for dense 16-bit arithmetic."""
    l2_mib: float
    fp8_factor: float = 2


_PEAKS = {
    r"A100-SXM4-80GB": Peaks(2039, 312, 40, fp8_factor=1),
    r"A100 80GB PCIe": Peaks(1935, 312, 40, fp8_factor=1),
    r"H100 80GB HBM3": Peaks(3350, 989, 50),
    r"H100 PCIe": Peaks(2000, 756.5, 50),
    r"H200$": Peaks(4800, 989, 50),
    r"\bB200$": Peaks(7700, 2250, 126),
    r"\bGB200$": Peaks(8000, 2500, 126),
    r"\bL4$": Peaks(300, 121, 48),
    r"\bL40S$": Peaks(864, 362, 96),
    r"Arc.* Pro B60": Peaks(456, 98.3, 18, fp8_factor=1),
}
"""The peaks by torch's name for the device. The rates are from AIConfigurator's system files."""


@dataclass(frozen=True)
class Roofline:
    """What one device needs at least for the parts of one layer's work."""

    ms_per_expert: float
    """The time to read one expert's weights from memory."""
    ms_per_token: float
    """The time for one token's arithmetic, if the ranks share it evenly."""
    l2_ms: float
    """The time to read from memory as much as the L2 cache holds."""

    def ms(self, tokens: int, active: float) -> float:
        """Returns the time to read the `active` experts or to multiply, whichever is longer."""
        return max(active * self.ms_per_expert, tokens * self.ms_per_token)

    def warm_ms(self, tokens: int, active: float) -> float:
        """Returns the same time for a layer whose weights already fill the L2 cache."""
        return max(active * self.ms_per_expert - self.l2_ms, tokens * self.ms_per_token)


@functools.cache
def roofline_of(device: str, shape: LayerShape) -> Roofline | None:
    """Returns None if the device's peaks or the size of this kind of weights are not known."""
    peaks = next((peaks for name, peaks in _PEAKS.items() if re.search(name, device)), None)
    if peaks is None or not is_tunable(shape.quantization):
        return None
    factor = peaks.fp8_factor if shape.quantization.startswith("fp8") else 2
    rate = peaks.teraflops * (factor if scheme_of(shape.quantization).activation_bytes < 2 else 1)
    flops_per_token = 2 * shape.topk / shape.ep_size * shape.expert_bytes / shape.weight_bytes
    bytes_per_ms = peaks.gigabytes_per_s * 1e6
    return Roofline(
        ms_per_expert=shape.expert_bytes / bytes_per_ms,
        ms_per_token=flops_per_token / rate / 1e9,
        l2_ms=peaks.l2_mib * 2**20 / bytes_per_ms,
    )

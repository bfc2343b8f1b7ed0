"""The one table of GPUs, and all that is told from a device's name."""

import re
from enum import Enum
from typing import NamedTuple


class Generation(Enum):
    """GPUs on which the same configs tend to win. Each value is a pattern of their names."""

    AMPERE = r"\b(A[18]00|A[134]0G?|A16|A2|RTX A\d+|RTX 30\d0(TI)?)\b"
    ADA = r"\b(L[24]0S?|L[24]|ADA|RTX 40\d0(D|TI)?)\b"
    HOPPER = r"\b(G?H[128]00|H20)\b"
    BLACKWELL = r"\bG?B[123]00\b"
    BLACKWELL_RTX = r"\b(RTX PRO \d+D?|RTX 50\d0(D|TI)?)\b"
    CDNA3 = r"\bMI3\d\d"


class Peaks(NamedTuple):
    """A GPU's peak memory bandwidth and arithmetic rate, from AIConfigurator's system files."""

    gigabytes_per_s: float
    teraflops: float
    """The rate for dense 16-bit arithmetic."""
    fp8_factor: float = 2


class Gpu(NamedTuple):
    """A GPU of which more is known than its name tells."""

    name: str
    """The name that torch gives it."""
    memory_gib: int
    peaks: Peaks | None = None
    has_known_defaults: bool = True
    """Whether the engines' tables of default backends hold for it."""

    @property
    def generation(self) -> Generation | None:
        return next((each for each in Generation if re.search(each.value, _plain(self.name))), None)


GPUS = {
    "A100": Gpu("NVIDIA A100-SXM4-80GB", 80, Peaks(2039, 312, fp8_factor=1)),
    "A100 PCIe": Gpu("NVIDIA A100 80GB PCIe", 80, Peaks(1935, 312, fp8_factor=1)),
    "L4": Gpu("NVIDIA L4", 22, Peaks(300, 121), has_known_defaults=False),
    "L40S": Gpu("NVIDIA L40S", 45, Peaks(864, 362)),
    "H100": Gpu("NVIDIA H100 80GB HBM3", 80, Peaks(3350, 989)),
    "H100 PCIe": Gpu("NVIDIA H100 PCIe", 80, Peaks(2000, 756.5)),
    "H100 NVL": Gpu("NVIDIA H100 NVL", 94),
    "H200": Gpu("NVIDIA H200", 140, Peaks(4800, 989)),
    "H200 NVL": Gpu("NVIDIA H200 NVL", 140),
    "B200": Gpu("NVIDIA B200", 179, Peaks(7700, 2250)),
    "GB200": Gpu("NVIDIA GB200", 185, Peaks(8000, 2500), has_known_defaults=False),
    "Arc Pro B60": Gpu("Intel(R) Arc(TM) Pro B60 Graphics", 24, Peaks(456, 98.3, 1), False),
}
"""The GPUs by their short names."""
_PLATFORMS = {"cuda": r"NVIDIA", "hip": r"AMD|RADEON|INSTINCT|\bMI\d", "xpu": r"INTEL"}
_FILLERS = {"NVIDIA", "INTEL", "R", "TM", "GRAPHICS", "SXM"}


def find_gpu(name: str) -> Gpu | None:
    """`name` is a short name or torch's, in any letter case. `h100_sxm` is the usual H100."""

    def words(text: str) -> list[str]:
        return [word for word in _plain(text).split() if word not in _FILLERS]

    return next(
        (g for short, g in GPUS.items() if words(name) in map(words, (short, g.name))), None
    )


def platform_of(device: str) -> str:
    """Returns Triton's name for the platform. A device of no known vendor is taken to run CUDA."""
    return next((p for p, names in _PLATFORMS.items() if re.search(names, _plain(device))), "cuda")


def device_distance(one: str, other: str) -> float:
    """Returns how unlike two devices are. It is below 1 within one generation of a vendor's."""
    names = _plain(one), _plain(other)
    if names[0] == names[1]:
        return 0.0
    for patterns, distance in (([g.value for g in Generation], 0.5), (_PLATFORMS.values(), 2.5)):
        if any(all(re.search(pattern, name) for name in names) for pattern in patterns):
            return distance
    return 5.0


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip().upper()

"""The one table of GPUs, and all that is told from a device's name."""

import functools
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
_FILLERS = re.compile(
    r"\b(NVIDIA|GEFORCE|TESLA|GENERATION|AMD|INSTINCT|RADEON|AI PRO|INTEL|R|TM|GRAPHICS"
    r"|ARC( TM)?( PRO)?|SXM\d?|HBM\dE?)\b"
)
"""The words that one name of a GPU has and another leaves out."""
_MEMORY = re.compile(r"(\d{1,4})GB")


def find_gpu(name: str) -> Gpu | None:
    """`name` is a short name or torch's, in any letter case. `h100_sxm` is the usual H100."""
    given = _words(name)
    sizes = [int(size[1]) for size in map(_MEMORY.fullmatch, given) if size]

    def model(words: tuple[str, ...]) -> set[str]:
        return {word for word in words if not _MEMORY.fullmatch(word)}

    for short, gpu in GPUS.items():
        # A name gives the memory in round gigabytes, which are up to a tenth more than the GiB.
        has_memory = all(abs(size / gpu.memory_gib - 1) < 0.1 for size in sizes)
        if has_memory and model(given) in (model(_words(short)), model(_words(gpu.name))):
            return gpu
    return None


def is_same_device(one: str, other: str) -> bool:
    """Whether two names differ only in spelling, as `AMD_Radeon_R9700` and `R9700` do."""
    return (_words(one) or _plain(one)) == (_words(other) or _plain(other))


def is_name_for(part: str, device: str) -> bool:
    """Whether `part` may stand for this device.

    A model's number counts only as a whole, so H20 stands for neither the H200 nor the H20-3e.
    """
    words = " ".join(_words(part))
    if not re.search(r"\d", words):
        return _plain(part) in _plain(device)
    if "SXM" in _plain(part) and {"PCIE", "NVL"} & {*_words(device)}:
        return False
    gpu = find_gpu(part)
    return f" {words} " in f" {' '.join(_words(device))} " or bool(gpu and gpu == find_gpu(device))


def platform_of(device: str) -> str:
    """Returns Triton's name for the platform. A device of no known vendor is taken to run CUDA."""
    return next((p for p, names in _PLATFORMS.items() if re.search(names, _plain(device))), "cuda")


def device_distance(one: str, other: str) -> float:
    """Returns how unlike two devices are. It is below 1 within one generation of a vendor's."""
    names = _plain(one), _plain(other)
    if is_same_device(one, other):
        return 0.0
    for patterns, distance in (([g.value for g in Generation], 0.5), (_PLATFORMS.values(), 2.5)):
        if any(all(re.search(pattern, name) for name in names) for pattern in patterns):
            return distance
    return 5.0


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    """Returns the words that tell a GPU from others, each in one spelling."""
    text = re.sub(r"\b(RT?X)(?=\d)|(\d{4})(?=(XTX?|TI|D)\b)", r"\1\2 ", _plain(name))
    text = re.sub(r"\b(MI\d+)X\b", r"\1", text)
    return tuple(_FILLERS.sub("", re.sub(r" (3E|GB)\b", r"\1", text)).split())


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip().upper()

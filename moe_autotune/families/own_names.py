"""The names and labels of our own kernels. Unlike their families, this module needs no numpy."""

from moe_autotune.records import Candidate

DECODE, GROUPED = NAMES = "decode", "grouped"
MOST_DECODE_TOKENS = 16
"""The decode kernel's time grows with every token, and on an H100 it has lost its lead by here."""
LEAST_GROUPED_TOKENS = 8
_LETTERS = {
    **{"BM": "m", "BN": "n", "BK": "k", "UNROLL": "u", "SLOTS": "e", "TILES": "t"},
    **{"ORDER": "o", "GROUP": "g", "num_warps": "w", "STAGES": "s"},
}


def kernel_source(family: str) -> str:
    """Returns the kernel's name in the `kernel_source` column of latency rows."""
    return f"moe_autotune_{family}"


def is_own_source(source: str) -> bool:
    return source.startswith(tuple(map(kernel_source, NAMES)))


def label(candidate: Candidate) -> str:
    """Returns text such as `decode n1 k256 u2 o0 w1 / n4 k256 e8 o0 w8`."""
    configs = (
        " ".join(f"{letter}{config[knob]}" for knob, letter in _LETTERS.items() if knob in config)
        for config in (candidate.up, candidate.down)
    )
    return f"{candidate.family} {' / '.join(configs)}"

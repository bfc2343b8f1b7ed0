"""What each of `doctor`'s checks returns."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check, with the way to fix it if it needs one."""

    topic: str
    status: Literal["ok", "note", "fail"]
    """One `fail` means that nothing would be tuned, or in mode `use` that nothing is served."""
    text: str
    fix: str = ""
    is_harmless: bool = False
    """Whether a `note` only informs. Any other is a warning, which fails a strict check."""


def harmless(topic: str, text: str, fix: str = "") -> Finding:
    return Finding(topic, "note", text, fix, is_harmless=True)

"""Choosing among the names of devices, models and engines by a part of one."""

import re
from collections.abc import Iterable

_VENDOR = r"(nvidia|amd|intel\S*)"


def named(part: str, names: Iterable[str]) -> set[str]:
    """Returns the names that contain `part`, in any letter case.

    A whole name wins, with or without its vendor, so that H200 can be told from H200 NVL. Then
    whole words win, so that L4 can be told from L40S. `_` counts as a space, as in a file's name.
    """
    part = _spaced(part)
    containing = {name: _spaced(name) for name in names if part in _spaced(name)}
    if not part:
        return set(containing)
    word = re.escape(part)
    for pattern in (f"^{word}$", f"^{_VENDOR} {word}$", rf"(?<![^ /]){word}(?![^ /])"):
        if found := {name for name, spaced in containing.items() if re.search(pattern, spaced)}:
            return found
    return set(containing)


def is_spelled_out(device: str, words: str) -> bool:
    """Whether `words` has every word of the device's name, apart from its vendor's."""
    return {*re.sub(f"^{_VENDOR} ", "", _spaced(device)).split()} <= {*_spaced(words).split()}


def _spaced(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())

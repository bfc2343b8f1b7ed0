"""Choosing among the names of devices, models, engines and versions by a part of one."""

import re
from collections.abc import Iterable

from moe_autotune.devices import is_name_for, is_same_device

_VENDOR = r"(nvidia|amd|intel\S*)"


def named(part: str, names: Iterable[str]) -> set[str]:
    """Returns the names that contain `part`, in any letter case.

    A whole name wins, and then whole words do. `_` counts as a space, as in a file's name.
    """
    part = _spaced(part)
    containing = {name: _spaced(name) for name in names if part in _spaced(name)}
    if not part:
        return set(containing)
    word = re.escape(part)
    for pattern in (f"^{word}$", rf"(?<![^ /]){word}(?![^ /])"):
        if found := {name for name, spaced in containing.items() if re.search(pattern, spaced)}:
            return found
    return set(containing)


def devices_named(part: str, devices: Iterable[str]) -> set[str]:
    """Returns the devices that `part` stands for. A whole name wins, so H200 is not H200 NVL."""
    fitting = {device for device in devices if is_name_for(part, device)}
    return {device for device in fitting if is_same_device(part, device)} or fitting


def versions_named(part: str, versions: Iterable[str]) -> set[str]:
    """Returns the versions that begin with the numbers of `part`. A whole version wins.

    So 0.35 stands for 0.35.0, but 0.5.1 does not stand for 0.5.14.
    """
    part = part.casefold().removeprefix("v")
    plain = {version: version.casefold().removeprefix("v") for version in versions}
    begins = re.compile(rf"{re.escape(part)}(?!(?<=\d)\d)")
    whole = {version for version, text in plain.items() if text == part}
    return whole or {version for version, text in plain.items() if part and begins.match(text)}


def is_spelled_out(device: str, words: str) -> bool:
    """Whether `words` has every word of the device's name, apart from its vendor's."""
    return {*re.sub(f"^{_VENDOR} ", "", _spaced(device)).split()} <= {*_spaced(words).split()}


def _spaced(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())

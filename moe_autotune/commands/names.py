"""Choosing among the names of devices, models and engines by a part of one."""

import re
from collections.abc import Iterable


def named(part: str, names: Iterable[str]) -> set[str]:
    """Returns the names that contain `part`, in any letter case.

    Matches of a whole word win, so that L4 can be told from L40S.
    """
    part = part.strip().casefold()
    containing = {name for name in names if part in name.casefold()}
    whole = re.compile(rf"(?<![^\s/]){re.escape(part)}(?![^\s/])")
    return {name for name in containing if part and whole.search(name.casefold())} or containing

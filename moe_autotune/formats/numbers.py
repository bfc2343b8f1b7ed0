"""Numbers as spreadsheets write them. A file has one decimal mark, which its cells give away."""

import re
from collections.abc import Iterable

_SPACES = re.compile("(?<=\\d)[ \xa0\u202f'\u2019](?=\\d{3}(?!\\d))")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""Matches a number such as 1.234: a fraction in one country, and over a thousand in another."""
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}(\{other}\d{{3}})+|\d+)(\{mark}\d*)?|\{mark}\d+)([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in _OTHER.items()
}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the mark of the first cell that can be read in only one way, or None if none can."""
    for cell in cells:
        marks = [mark for mark in _NUMBER if _NUMBER[mark].fullmatch(_SPACES.sub("", cell))]
        if len(marks) == 1:
            return marks[0]
    return None


def parse_number(cell: str, mark: str | None, *, is_fraction: bool = False) -> float:
    """Raises ValueError, saying what is wrong. `is_fraction` if its column usually has decimals."""
    cell = _SPACES.sub("", cell)
    # A row that was pasted in from another country must not pass for one with a separator.
    if _EITHER.fullmatch(cell) and (mark is None or (is_fraction and mark not in cell)):
        raise ValueError(
            "is a fraction or a thousand times that; write it with another number of decimals, "
            "or without a thousands separator"
        )
    mark = mark or "."
    if _NUMBER[mark].fullmatch(cell):
        return float(cell.replace(_OTHER[mark], "").replace(mark, "."))
    if _NUMBER[_OTHER[mark]].fullmatch(cell):
        raise ValueError(f"does not have the decimal mark of the other rows, {mark!r}")
    raise ValueError("is not a number")

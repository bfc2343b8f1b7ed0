"""FlagGems shape logs: `OP, [shape info]: [SIZES](LEGEND), [count]: N`, a line per shape."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moe_autotune.errors import InputError
from moe_autotune.formats.sizes import Sizes

MARK = re.compile(r"\[\s*shape info\s*\]", re.IGNORECASE)
MOE_LEGEND = ("num_tokens", "num_experts", "hidden_size", "intermediate_size", "topk")

# A spreadsheet splits a line at its commas, and saves it with its own separator or in quotes.
_GAP, _COMMA = r'[\s",;]*+', r'[ "]*+[,;\t][\s"]*+'
_SIZE = r"(?:\d{1,10}|-)"
_PARTS = [
    (re.compile(_GAP + pattern, re.IGNORECASE | re.ASCII), expected)
    for pattern, expected in (
        (r"([a-z_][\w.]*)", "the name of an op"),
        (r"\[\s*shape info\s*\]\s*:()", "'[shape info]:'"),
        (rf"\[\s*({_SIZE}(?:{_COMMA}{_SIZE})*)\s*\]", "sizes, such as [16, 256, -]"),
        (rf"(?:\(\s*(\w+(?:{_COMMA}\w+)*)\s*\))?", "a legend"),
        (r"\[\s*count\s*\]\s*:()", "a legend in brackets, or '[count]:'"),
        (rf"0*([1-9]\d{{0,14}})(?={_GAP}$)", "a count above 0, in plain digits, to end the line"),
    )
]


class Call(NamedTuple):
    """A call in a shape log: the op, the sizes of its inputs, and their names if they are given."""

    op: str
    sizes: tuple[int | None, ...]
    legend: tuple[str, ...] = ()

    @property
    def shape(self) -> str:
        sizes = ", ".join("-" if size is None else str(size) for size in self.sizes)
        return f"[{sizes}]" + (f"({', '.join(self.legend)})" if self.legend else "")

    def decoded(self) -> tuple[int, Sizes] | None:
        """Returns the token count and the layer's sizes, or None if this is not a MoE call."""
        legend = [name.lower() for name in self.legend]
        # Without our legend, a MoE op's sizes are taken to be in the usual order.
        if sorted(legend) != sorted(MOE_LEGEND):
            legend = list(MOE_LEGEND) * ("moe" in self.op.rpartition(".")[2].lower())
        if not len(legend) == len(self.sizes) == len(MOE_LEGEND):
            return None
        tokens, *sizes = (self.sizes[legend.index(name)] or 0 for name in MOE_LEGEND)
        return (tokens, Sizes(*sizes)) if tokens and any(sizes) else None


@dataclass(frozen=True)
class ShapeLog:
    """The contents of a shape log: how often each call was made."""

    counts: Counter[Call]

    def ordered(self) -> list[tuple[Call, int]]:
        return sorted(self.counts.items(), key=lambda item: (item[0].op, -item[1], item[0].shape))

    def to_bytes(self) -> bytes:
        lines = (f"{c.op}, [shape info]: {c.shape}, [count]: {n}\n" for c, n in self.ordered())
        return "".join(lines).encode()


def read_shape_log(path: Path, text: str) -> ShapeLog:
    counts = Counter[Call]()
    for number, line in enumerate(text.replace("\xa0", " ").split("\n"), 1):
        is_title = not counts and not MARK.search(line) and "[count]" not in line.lower()
        if not (is_title or re.fullmatch(f"{_GAP}(#.*)?", line)):
            op, _, sizes, legend, _, count = _parts(f"{path}, line {number}", line)
            dimensions = tuple(None if s == "-" else int(s) for s in re.split(_COMMA, sizes))
            counts[Call(op, dimensions, tuple(re.findall(r"\w+", legend)))] += int(count)
    return ShapeLog(counts)


def _parts(where: str, line: str) -> list[str]:
    parts, position = [], 0
    for pattern, expected in _PARTS:
        found = pattern.match(line, position)
        if found is None:
            column = len(line) - len(line[position:].lstrip(' \t",;')) + 1
            raise InputError(f"{where}, column {column}: expected {expected}")
        parts.append(found[1] or "")
        position = found.end()
    return parts

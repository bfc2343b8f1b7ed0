"""The `compare` command: joins two files of one kind by shape, token count and distribution."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moe_autotune.commands.compare import points
from moe_autotune.commands.compare.points import Key, Point
from moe_autotune.errors import InputError
from moe_autotune.formats.documents import KINDS, Document, read_document
from moe_autotune.formats.engine_config import ConfigFile
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.formats.shape_log import ShapeLog
from moe_autotune.formats.tactics import TacticCache
from moe_autotune.policy.bans import measurements
from moe_autotune.records import INTERPRETER_DEVICE, INTERPRETER_NOTE
from moe_autotune.store.cache import Cache

_UNITS = {ShapeLog: "calls", TacticCache: "tactic", ConfigFile: "config"}
_FEW_MATCHED = 0.5
"""A comparison warns if a smaller share of A's rows than this has a match."""


class Pair(NamedTuple):
    """What the two files say at one shape, token count and distribution."""

    shape: str
    tokens: int
    distribution: str
    a: float | str | None
    b: float | str | None
    """`a` and `b` are latencies in milliseconds, counts of calls, tactics or configs."""
    ratio: float | None
    """B's latency or count over A's."""


@dataclass(frozen=True)
class Comparison:
    """The rows that two files share, the keys that only one has, and notes for the reader."""

    rows: list[Pair]
    only_a: list[Key]
    only_b: list[Key]
    notes: list[str]
    unit: str = ""
    """What `a` and `b` of the rows are: `ms`, `calls`, `tactic` or `config`."""

    @property
    def geometric_mean(self) -> float | None:
        """The geometric mean of B over A, or None if no row has a ratio."""
        ratios = [row.ratio for row in self.rows if row.ratio]
        return statistics.geometric_mean(ratios) if ratios else None

    @property
    def matched_share(self) -> float:
        """The share of A's rows that have a match in B."""
        return len(self.rows) / max(1, len(self.rows) + len(self.only_a))

    @property
    def differing(self) -> int:
        return sum(row.a != row.b for row in self.rows)

    def slower(self, limit: float) -> list[Pair]:
        """Returns the rows in which B over A is above `limit`, the slowest first."""
        above = [row for row in self.rows if row.ratio and row.ratio > limit]
        return sorted(above, key=lambda row: -(row.ratio or 0))

    def worst(self, count: int = 10) -> list[Pair]:
        """Returns the rows whose ratio is furthest from 1, either way."""
        rated = [row for row in self.rows if row.ratio and row.ratio != 1]
        return sorted(rated, key=lambda row: -abs(math.log(row.ratio or 1)))[:count]


def is_stock_against_tuned(b: Path | None, only_a: str, only_b: str) -> bool:
    """Whether neither a second file nor different words say what the two sides are."""
    return not b and not (only_a and only_b and only_a != only_b)


def compare_files(a: Path, b: Path | None, only_a: str, only_b: str) -> Comparison:
    """Without `b`, both sides are parts of `a`."""
    first = read_document(a)
    if is_stock_against_tuned(b, only_a, only_b):
        _verify_has_stock_and_tuned(a, first)
        only_a, only_b = f"stock {only_a or only_b}", f"tuned {only_a or only_b}"
    b = b or a
    second = first if a == b else read_document(b)
    notes: list[str] = []
    has_latencies = all(isinstance(each, Cache | LatencyTable) for each in (first, second))
    if not has_latencies and type(first) is not type(second):
        raise InputError(f"{a} is {KINDS[type(first)]}, and {b} is {KINDS[type(second)]}")
    if not has_latencies and (only_a or only_b):
        raise InputError("--only-a and --only-b choose among the rows of tables and caches")
    left = _index(a, "--only-a", _chosen(a, first, second, only_a), notes)
    right = _index(b, "--only-b", _chosen(b, second, first, only_b), notes)
    if has_latencies and a.samefile(b):
        right = _without_own_rows(a, left, right, notes)
    matched = [(left[key], right[key]) for key in sorted(left.keys() & right.keys())]
    if len(matched) < _FEW_MATCHED * len(left):
        notes.append(
            f"warning: only {len(matched)} of A's {len(left)} rows have a match in B, "
            "and nothing is known of the others"
        )
    interpreted = {tuple(p.source.endswith(INTERPRETER_DEVICE) for p in pair) for pair in matched}
    if any(one != other for one, other in interpreted):
        raise InputError("one side was timed on the Triton interpreter, and compares with no GPU")
    if (True, True) in interpreted:
        notes.append(f"no ratio is a speed-up: both were {INTERPRETER_NOTE}")
    if unequal := sum(one.with_shared != other.with_shared for one, other in matched):
        notes.append(f"in {unequal} rows only one side includes the fused shared experts")
    if isinstance(first, TacticCache) and isinstance(second, TacticCache):
        notes.append("equal tactics are one kernel only on the same build and GPU")
    only = sorted(left.keys() - right.keys()), sorted(right.keys() - left.keys())
    return Comparison(
        [_pair(*pair) for pair in matched], *only, notes, _UNITS.get(type(first), "ms")
    )


def _verify_has_stock_and_tuned(path: Path, cache: Document) -> None:
    if not isinstance(cache, Cache):
        raise InputError(
            f"{path} is {KINDS[type(cache)]}, which does not tell stock from tuned; "
            "give a second file, or --only-a and --only-b"
        )
    kinds = {m.tuned for m in measurements(cache) if m.latency_ms is not None}
    if False not in kinds:
        raise InputError(
            f"{path} has no stock latency rows; start the server once with "
            "MOE_AUTOTUNE_MODE=observe, which measures them"
        )
    if True not in kinds:
        raise InputError(f"{path} has no tuned latency rows; run `tune`, or start a server")


def _chosen(path: Path, document: Document, other: Document, only: str) -> list[Point]:
    if found := list(_points(document, other, only)):
        return found
    sources = sorted({f"{p.source} {p.kernel}".strip() for p in _points(document, other, "")})
    others = f" for {only!r}; it has rows from {'; '.join(sources)}" if sources else ""
    raise InputError(f"{path} has no rows to compare{others}")


def _points(document: Document, other: Document, only: str) -> Iterable[Point]:
    if isinstance(document, Cache):
        return points.of_cache(document, only)
    if isinstance(document, LatencyTable):
        return points.of_rows(document.rows, only)
    if isinstance(document, ShapeLog):
        return points.of_log(document)
    if isinstance(document, TacticCache):
        alike = isinstance(other, TacticCache) and other.dialect is document.dialect
        return points.of_tactics(document, with_variants=alike)
    assert isinstance(other, ConfigFile)
    return points.of_configs(document, {*document.configs, *other.configs})


def _index(path: Path, flag: str, found: Iterable[Point], notes: list[str]) -> dict[Key, Point]:
    index, repeats = dict[Key, Point](), 0
    for point in found:
        held = index.setdefault(point.key, point)
        repeats += held is not point
        if held.source != point.source:
            raise InputError(
                f"{path} has one shape from {held.source} and from {point.source}; "
                f"choose with {flag} and a word of its name"
            )
    if repeats:
        notes.append(f"{path} repeats {repeats} rows; the first stands, as in AIConfigurator")
    return index


def _without_own_rows(
    path: Path, left: dict[Key, Point], right: dict[Key, Point], notes: list[str]
) -> dict[Key, Point]:
    """Returns B's rows of one file without those that are A's too, whose ratio would be 1."""
    others = {key: point for key, point in right.items() if left.get(key) != point}
    if not others:
        raise InputError(
            f"both sides are the same rows of {path}, and no row is compared with itself; "
            "give another file, or tell the sides apart with --only-a and --only-b"
        )
    if own := len(right) - len(others):
        notes.append(f"both sides chose {own} of the same rows, which count only as A's")
    return others


def _pair(a: Point, b: Point) -> Pair:
    ratio = b.number / a.number if a.number and b.number else None
    return Pair(*a.key, a.choice or a.number, b.choice or b.number, ratio)

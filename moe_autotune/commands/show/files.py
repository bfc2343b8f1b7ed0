"""Another tool's file as a table for `show`."""

from collections import defaultdict
from typing import Any, NamedTuple

from moe_autotune.commands.compare.points import config_text
from moe_autotune.formats.engine_config import ConfigFile
from moe_autotune.formats.latency import LatencyTable, curve_of, layer_text, source_text
from moe_autotune.formats.shape_log import ShapeLog
from moe_autotune.formats.sizes import Sizes
from moe_autotune.formats.tactics import TacticCache
from moe_autotune.records import INTERPRETER_DEVICE, INTERPRETER_NOTE, LatencyRow

Foreign = LatencyTable | ShapeLog | TacticCache | ConfigFile


class Listing(NamedTuple):
    """A file's contents as a titled table in sections."""

    title: str
    headings: tuple[str, ...]
    sections: dict[str, list[tuple[object, ...]]]
    """The rows, under headings that say what they have in common."""


def as_listing(document: Foreign) -> Listing:
    sections: dict[str, list[tuple[object, ...]]] = defaultdict(list)
    if isinstance(document, LatencyTable):
        return _curves(document)
    if isinstance(document, ShapeLog):
        for call, count in document.ordered():
            tokens, sizes = call.decoded() or (call.shape, "no MoE layer")
            sections[f"{call.op}: {sizes}"].append((tokens, count))
        total = sum(document.counts.values())
        title = f"a shape log of {len(document.counts)} shapes and {total} calls"
        return Listing(title, ("tokens", "calls"), sections)
    if isinstance(document, TacticCache):
        for t in document.tactics:
            size, layer = t.decoded() or (t.shapes, "shapes that are not decoded")
            heading = f"{t.section} {t.op} {t.runner}: {layer} {t.variant}".strip()
            sections[heading].append((size, t.tactic, t.latency_ms))
        about = "".join(f"; {name} {value}" for name, value in document.metadata.items())
        title = f"a {document.dialect} tactic cache of {len(document.tactics)} tactics{about}"
        return Listing(title, ("tokens", "tactic", "latency ms"), sections)
    rows: list[tuple[object, ...]] = [(t, config_text(c)) for t, c in document.configs.items()]
    return Listing(
        f"an engine's config file of {len(rows)} configs", ("tokens", "config"), {"": rows}
    )


def as_json(document: Foreign) -> dict[str, Any]:
    if isinstance(document, LatencyTable):
        columns = document.columns()
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return {"kind": "latency_table", "rows": rows}
    if isinstance(document, ShapeLog):
        rows = [
            call._asdict() | {"count": count} | _decoded(call.decoded())
            for call, count in document.ordered()
        ]
        return {"kind": "shape_log", "rows": rows}
    if isinstance(document, TacticCache):
        rows = [vars(tactic) | _decoded(tactic.decoded()) for tactic in document.tactics]
        about = {"dialect": document.dialect, "metadata": document.metadata}
        return {"kind": "tactic_cache", **about, "rows": rows}
    rows = [{"num_tokens": tokens, "config": knobs} for tokens, knobs in document.configs.items()]
    return {"kind": "engine_config", "triton_version": document.triton_version, "rows": rows}


def _decoded(decoded: tuple[int, Sizes] | None) -> dict[str, int | None]:
    tokens, sizes = decoded or (0, Sizes())
    return {name: size or None for name, size in {"num_tokens": tokens, **sizes._asdict()}.items()}


def _curves(table: LatencyTable) -> Listing:
    curves: dict[LatencyRow, list[LatencyRow]] = defaultdict(list)
    for row in table.rows:
        curves[curve_of(row)].append(row)
    sections: dict[str, list[tuple[object, ...]]] = defaultdict(list)
    for curve, rows in sorted(curves.items()):
        tokens, times = [row.num_tokens for row in rows], [row.latency for row in rows]
        spans = f"{min(tokens)} to {max(tokens)}", f"{min(times):.3f} to {max(times):.3f}"
        note = f" ({INTERPRETER_NOTE})" if curve.device == INTERPRETER_DEVICE else ""
        heading = f"{source_text(curve)}, {curve.kernel_source}{note}"
        sections[heading].append((layer_text(curve), len(rows), *spans))
    laws = ", ".join(sorted({row.distribution for row in table.rows}))
    extra = f"; extra columns {', '.join(table.extra)}" if table.extra else ""
    title = f"a latency table of {len(table.rows)} rows ({laws}){extra}"
    return Listing(title, ("layer", "rows", "tokens", "latency ms"), sections)

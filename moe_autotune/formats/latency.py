"""Latency rows in the common schema, NVIDIA AIConfigurator's `moe_perf` table."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from moe_autotune.records import LatencyRow, Measurement

FRAMEWORKS = {"vllm": "VLLM", "sglang": "SGLang", "trtllm": "TRTLLM"}
MOE_OP = "moe"
SIXTEEN_BITS = "float16"
"""The name of both 16-bit types in CSV files and in memory. Parquet files say bfloat16."""
WITH_SHARED = "_with_shared"
"""The suffix of a row's `kernel_source` if its latency includes fused shared experts."""


@dataclass(frozen=True)
class LatencyTable:
    """Latency rows, with any further columns that their file had."""

    rows: list[LatencyRow]
    extra: dict[str, list[Any]] = field(default_factory=dict)
    """Columns outside the schema, by name. None is an empty cell."""

    def columns(self) -> dict[str, list[Any]]:
        ours = {name: [row[i] for row in self.rows] for i, name in enumerate(LatencyRow._fields)}
        return ours | self.extra


def joined(tables: Sequence[LatencyTable]) -> LatencyTable:
    """Returns the tables' rows as one table, with empty cells where one lacks another's column."""
    names = dict.fromkeys(name for table in tables for name in table.extra)
    extra = {
        name: [cell for table in tables for cell in table.extra.get(name, [None] * len(table.rows))]
        for name in names
    }
    return LatencyTable([row for table in tables for row in table.rows], extra)


def curve_of(row: LatencyRow) -> LatencyRow:
    """Returns the row without its token count, distribution and latency, as a key for its curve."""
    return LatencyRow(*row[:6], 0, *row[7:13], "", 0)


def latency_rows(
    measurements: Iterable[Measurement], identity: Callable[[LatencyRow], Hashable] = curve_of
) -> list[LatencyRow]:
    """Returns one curve per shape and device, so that a file has no duplicates and mixes nothing.

    The schema cannot tell tuned from stock, or one Triton version or 16-bit type from another.
    Where the cache holds several curves of one `identity`, a tuned one is taken, then the latest.
    Our own kernels have rows only where they serve. If `identity` does not tell them from the
    backend, they take its place at those token counts.
    """
    curves: dict[object, list[Measurement]] = defaultdict(list)
    for m in measurements:
        if m.latency_ms is not None:
            curves[m.environment, m.shape, m.tuned, m.kernel_source].append(m)
    chosen, ours = {}, {}
    for curve in sorted(curves.values(), key=lambda c: (c[0].tuned, max(m.at for m in c))):
        rows = sorted(_row(m, m.latency_ms) for m in curve if m.latency_ms is not None)
        if curve[0].environment.is_ours:
            ours[curve_of(rows[0])] = rows
        else:
            chosen[identity(rows[0])] = rows
    for rows in ours.values():
        both = (*chosen.get(identity(rows[0]), ()), *rows)
        by_point = {(row.num_tokens, row.distribution): row for row in both}
        chosen[identity(rows[0])] = sorted(by_point.values())
    return [row for rows in sorted(chosen.values(), key=lambda c: curve_of(c[0])) for row in rows]


def layer_text(row: LatencyRow) -> str:
    """Describes the row's layer. A row of another op than the whole layer is named by that op."""
    op = "" if row.op_name == MOE_OP else f"{row.op_name}: "
    return (
        f"{op}{row.num_experts} experts, top-{row.topk}, hidden {row.hidden_size}, "
        f"intermediate {row.inter_size}, {row.moe_dtype}, TP{row.moe_tp_size} EP{row.moe_ep_size}"
    )


def source_text(row: LatencyRow) -> str:
    return f"{row.framework} {row.version} on {row.device}"


def _row(measurement: Measurement, latency_ms: float) -> LatencyRow:
    environment, shape = measurement.environment, measurement.shape
    return LatencyRow(
        framework=FRAMEWORKS.get(environment.engine, environment.engine),
        version=environment.engine_version,
        device=environment.device,
        op_name=MOE_OP,
        kernel_source=measurement.kernel_source,
        moe_dtype=shape.quantization or SIXTEEN_BITS,
        num_tokens=measurement.tokens,
        hidden_size=shape.hidden_size,
        inter_size=shape.inter_size,
        topk=shape.topk,
        num_experts=shape.num_experts,
        moe_tp_size=shape.tp_size,
        moe_ep_size=shape.ep_size,
        distribution=measurement.distribution,
        latency=latency_ms,
    )

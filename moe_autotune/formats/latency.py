"""Latency rows in the common schema, NVIDIA AIConfigurator's `moe_perf` table."""

import csv
from collections import defaultdict
from collections.abc import Iterable
from typing import TextIO

from moe_autotune.records import LatencyRow, Measurement

_FRAMEWORKS = {"vllm": "VLLM", "sglang": "SGLang"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def latency_rows(measurements: Iterable[Measurement]) -> list[LatencyRow]:
    """One curve per layer and device, so that a file has no duplicates and mixes nothing.

    The schema cannot tell tuned from stock, or one Triton version or 16-bit type from another.
    Where the cache holds several such curves, a tuned one is taken, and then the latest.
    """
    curves: dict[object, list[Measurement]] = defaultdict(list)
    for m in measurements:
        if m.latency_ms is not None:
            curves[m.environment, m.shape, m.tuned].append(m)
    chosen = {}
    for curve in sorted(curves.values(), key=lambda c: (c[0].tuned, max(m.at for m in c))):
        rows = [_row(m, m.latency_ms) for m in curve if m.latency_ms is not None]
        chosen[rows[0]._replace(num_tokens=0, distribution="", latency=0)] = rows
    return [row for layer in sorted(chosen) for row in sorted(chosen[layer])]


def write_csv(rows: Iterable[LatencyRow], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(LatencyRow._fields)
    writer.writerows([_as_text(cell) for cell in row] for row in rows)


def _row(measurement: Measurement, latency_ms: float) -> LatencyRow:
    environment, shape = measurement.environment, measurement.shape
    return LatencyRow(
        framework=_FRAMEWORKS.get(environment.engine, environment.engine),
        version=environment.engine_version,
        device=environment.device,
        op_name="moe",
        kernel_source=measurement.kernel_source,
        moe_dtype=shape.quantization or "float16",  # the text dialect's word for bfloat16 too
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


def _as_text(cell: object) -> object:
    """A spreadsheet must not take a name for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

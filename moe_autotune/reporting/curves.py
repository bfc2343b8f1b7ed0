"""Latency rows as curves over token counts, each with what the report's filters choose by."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from moe_autotune.formats.latency import SIXTEEN_BITS, curve_of, source_text
from moe_autotune.records import INTERPRETER_DEVICE, LatencyRow, LayerShape
from moe_autotune.reporting.roofline import active_experts, roofline_ms

Source = tuple[str, Sequence[LatencyRow]]
"""Where rows come from, such as a file's name, and the rows."""


def curves_of(sources: Iterable[Source]) -> Iterator[dict[str, Any]]:
    curves: dict[tuple[LatencyRow, str], dict[str, dict[int, float]]] = defaultdict(dict)
    for origin, rows in sources:
        for row in rows:
            points = curves[curve_of(row), row.distribution].setdefault(origin, {})
            # Of two rows for one point the first stands, as in `compare`.
            points.setdefault(row.num_tokens, row.latency)
    # A name says no more than it takes to tell a curve from the others in its plot.
    kernels = defaultdict(set)
    for row, distribution in curves:
        kernels[row._replace(kernel_source=""), distribution].add(row.kernel_source)
    for (row, distribution), origins in curves.items():
        has_rivals = len(kernels[row._replace(kernel_source=""), distribution]) > 1
        for origin, points in origins.items():
            details = [row.kernel_source] * has_rivals + [origin] * (len(origins) > 1)
            yield _curve(", ".join([source_text(row), *details]), row, distribution, points)


def _curve(name: str, row: LatencyRow, law: str, points: dict[int, float]) -> dict[str, Any]:
    experts, topk, tp, ep = row.num_experts, row.topk, row.moe_tp_size, row.moe_ep_size
    weights = "" if row.moe_dtype == SIXTEEN_BITS else row.moe_dtype
    sizes = experts, topk, row.hidden_size, row.inter_size
    shape = LayerShape(*sizes, SIXTEEN_BITS, quantization=weights, tp_size=tp, ep_size=ep)
    tokens = sorted(points)
    return {
        "name": name,
        "interpreted": row.device == INTERPRETER_DEVICE,
        "shape": "{} experts, top-{}, hidden {}, intermediate {}".format(*sizes),
        "layout": f"TP{tp} EP{ep}",
        "dtype": row.moe_dtype,
        "distribution": law,
        "tokens": tokens,
        "ms": [points[count] for count in tokens],
        "roofline_ms": [
            roofline_ms(row.device, shape, t, active_experts(experts, topk, ep, t, law))
            for t in tokens
        ],
    }

"""Latency rows as curves over token counts, each with what the report's filters choose by."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from moe_autotune.formats.latency import MOE_OP, SIXTEEN_BITS, curve_of, latency_rows, source_text
from moe_autotune.policy.roofline import roofline_of
from moe_autotune.records import (
    INTERPRETER_DEVICE,
    Environment,
    LatencyRow,
    LayerShape,
    Measurement,
)
from moe_autotune.reporting.active_experts import active_experts
from moe_autotune.reporting.labels import (
    date_text,
    distinct_labels,
    environment_details,
    full_label,
    layout_text,
    shape_details,
)
from moe_autotune.reporting.models import KNOWN_MODELS, ModelNames, sizes_of, sizes_text


@dataclass(frozen=True)
class Origin:
    """Where latency rows come from. A table gives only its name, and a cache gives the rest too."""

    file: str
    environment: Environment | None = None
    shape: LayerShape | None = None
    tuned: bool = False
    date: str = ""

    @property
    def kind(self) -> str:
        return "" if self.shape is None else "tuned" if self.tuned else "stock"


Source = tuple[Origin, Sequence[LatencyRow]]


@dataclass(frozen=True)
class _Key:
    """What the rows of one curve share."""

    origin: Origin
    row: LatencyRow
    routing: str


def sources_in_cache(file: str, measurements: Iterable[Measurement]) -> Iterator[Source]:
    """Yields every environment's rows, of which an export would keep only the latest."""
    groups = defaultdict(list)
    for m in measurements:
        groups[m.environment, m.shape, m.tuned].append(m)
    # Stock comes first, so that it is the baseline.
    for scope in sorted(groups, key=lambda s: (s[2], s[0].device, astuple(s[0]))):
        group = groups[scope]
        yield Origin(file, *scope, date_text(max(m.at for m in group))), latency_rows(group)


def curves_of(sources: Iterable[Source], models: ModelNames) -> list[dict[str, Any]]:
    curves: dict[_Key, dict[int, float]] = {}
    for origin, rows in sources:
        points: dict[tuple[LatencyRow, str], dict[int, float]] = defaultdict(dict)
        for row in rows:
            # Of two rows for one point the first stands, as in `compare`.
            points[curve_of(row), row.distribution].setdefault(row.num_tokens, row.latency)
        curves |= {_Key(origin, *key): each for key, each in points.items()}
    # A name says no more than it takes to tell a curve from the others in its plot.
    plots = defaultdict(list)
    for key in curves:
        plots[key.row.op_name, _shape_in(key.row), key.routing].append(key)
    names: dict[_Key, str] = {}
    for keys in plots.values():
        names |= distinct_labels({key: _name_parts(key) for key in keys})
    return [_curve(key, names[key], points, models) for key, points in curves.items()]


def _name_parts(key: _Key) -> tuple[str, ...]:
    origin, row = key.origin, key.row
    first = source_text(row), row.kernel_source, origin.kind, origin.file
    if origin.environment is None or origin.shape is None:
        return first
    return *first, *environment_details(origin.environment), *shape_details(origin.shape)


def _identity(key: _Key) -> tuple[str, ...]:
    """Returns what tells a curve from the others in its plot, whichever those are.

    Links hold these parts in this order, which `assets/views/sources.js` knows too.
    """
    origin, row = key.origin, key.row
    triton, *build = environment_details(origin.environment) if origin.environment else ("",)
    kernel = full_label((row.kernel_source, *build))
    layer = full_label(shape_details(origin.shape)) if origin.shape else ""
    return source_text(row), origin.kind, origin.file, triton, kernel, layer


def _shape_in(row: LatencyRow) -> LayerShape:
    """Returns the shape as far as a row tells it."""
    sizes = sizes_of(row)
    return LayerShape(
        *sizes,
        SIXTEEN_BITS,
        gated=KNOWN_MODELS[sizes].gated if sizes in KNOWN_MODELS else True,
        quantization="" if row.moe_dtype == SIXTEEN_BITS else row.moe_dtype,
        tp_size=row.moe_tp_size,
        ep_size=row.moe_ep_size,
    )


def _curve(key: _Key, name: str, points: dict[int, float], models: ModelNames) -> dict[str, Any]:
    row, origin = key.row, key.origin
    shape = origin.shape or _shape_in(row)
    sizes, model = sizes_text(sizes_of(shape)), models.of_sizes(sizes_of(shape))
    points = dict(sorted(points.items()))
    return {
        "name": name,
        "identity": _identity(key),
        "source": source_text(row),
        "device": row.device,
        "kernel": row.kernel_source,
        "origin": ", ".join(filter(None, (origin.file, origin.kind, origin.date))),
        "interpreted": row.device == INTERPRETER_DEVICE,
        "model": f"{model} ({sizes})" if model else sizes,
        "sizes": sizes,
        "operation": row.op_name,
        "layout": layout_text(shape),
        "dtype": row.moe_dtype,
        "distribution": key.routing,
        "tokens": list(points),
        "ms": list(points.values()),
        "roofline_ms": _roofline_ms(key, shape, points) if row.op_name == MOE_OP else None,
    }


def _roofline_ms(key: _Key, shape: LayerShape, counts: Iterable[int]) -> list[float] | None:
    """Returns the roofline at each token count, or None if it is not known at all of them."""
    roofline, least = roofline_of(key.row.device, shape), []
    for tokens in counts:
        layout = shape.num_experts, shape.topk, shape.ep_size
        if not roofline or not (active := active_experts(*layout, tokens, key.routing)):
            return None
        least.append(float(f"{roofline.ms(tokens, active):.5g}"))
    return least

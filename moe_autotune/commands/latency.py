"""The `latency` command: one MoE layer's time at a token count, from measured curves."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from moe_autotune.commands.names import devices_named, named
from moe_autotune.errors import InputError
from moe_autotune.families.own_names import is_own_source
from moe_autotune.formats.documents import (
    KINDS,
    WITH_LATENCIES,
    read_document,
    with_folders_opened,
)
from moe_autotune.formats.latency import (
    MOE_OP,
    SIXTEEN_BITS,
    LatencyTable,
    curve_of,
    latency_rows,
    layer_text,
)
from moe_autotune.formats.model_config import read_model
from moe_autotune.policy.bans import measurements
from moe_autotune.policy.buckets import MOST_TOKENS
from moe_autotune.records import LatencyRow, ModelName
from moe_autotune.reporting.models import sizes_of
from moe_autotune.store.cache import Cache

Method = Literal["measured", "interpolated", "extrapolated", "out of range"]
_MOST_LISTED = 8


class Wanted(NamedTuple):
    """The layout of the layer, and the options that narrow the curves. Those may be empty."""

    tp: int
    ep: int
    engine: str
    device: str
    dtype: str
    distribution: str


@dataclass(frozen=True)
class Latency:
    """One layer's time at one token count, by one measured curve."""

    layer: str
    device: str
    engine: str
    engine_version: str
    kernel: str
    distribution: str
    file: Path
    kind: str
    """For a cache's curve, `stock` or `tuned`. A table does not say which it holds."""
    tokens: int
    latency_ms: float | None
    """It is None if `tokens` is out of the curve's range."""
    method: Method
    basis: tuple[int, ...]
    """The token counts that the time comes from, or the ends of the curve if it is out of range."""


class _Curve(NamedTuple):
    """What the rows of one curve have in common."""

    row: LatencyRow
    file: Path
    kind: str


def latencies(
    model: str, paths: Sequence[Path], counts: Sequence[int], wanted: Wanted, *, extrapolate: bool
) -> list[Latency]:
    if not counts or not all(0 < count <= MOST_TOKENS for count in counts):
        raise InputError(f"--tokens must be from 1 to {MOST_TOKENS}")
    found = read_model(model)
    curves: dict[_Curve, dict[int, float]] = defaultdict(dict)
    dtypes = {shape.quantization or SIXTEEN_BITS for shape in found.shapes}
    for path in dict.fromkeys(with_folders_opened(paths, WITH_LATENCIES)):
        document = read_document(path)
        if isinstance(document, Cache):
            # A flag or the GPU may have given the model's layers other weights than its config.
            served = (each.shape for each in document.read(ModelName) if each.name == model)
            dtypes |= {shape.quantization or SIXTEEN_BITS for shape in served}
        elif not isinstance(document, LatencyTable):
            raise InputError(f"{path} is {KINDS[type(document)]}, which has no latencies")
        sizes = {sizes_of(shape) for shape in found.shapes}
        for kind, row in _rows(document):
            if row.op_name == MOE_OP and sizes_of(row) in sizes:
                curve = _Curve(curve_of(row)._replace(distribution=row.distribution), path, kind)
                # Of two rows for one count the first stands, as in AIConfigurator.
                curves[curve].setdefault(row.num_tokens, row.latency)
    if not curves:
        raise InputError(
            f"no latency row of these files is for [{found.shape}] in any layout; "
            "`show` lists what a file holds, and `tune` measures the layer"
        )
    return [
        _answer(curve, curves[curve], tokens, extrapolate)
        for curve in sorted(_narrowed(list(curves), wanted, dtypes), key=_order)
        for tokens in dict.fromkeys(counts)
        # Our own kernels have rows only where they serve, and elsewhere another kernel does.
        if not is_own_source(curve.row.kernel_source)
        or min(curves[curve]) <= tokens <= max(curves[curve])
    ]


def _order(curve: _Curve) -> tuple[object, ...]:
    return layer_text(curve.row), curve.row.device, curve


def _rows(document: Cache | LatencyTable) -> Iterator[tuple[str, LatencyRow]]:
    if isinstance(document, LatencyTable):
        yield from (("", row) for row in document.rows)
        return
    measured = measurements(document)
    for kind, tuned in (("stock", False), ("tuned", True)):
        yield from ((kind, row) for row in latency_rows(m for m in measured if m.tuned == tuned))


def _narrowed(curves: list[_Curve], wanted: Wanted, dtypes: set[str]) -> list[_Curve]:
    """Apply one option after another, so that an error can name the one that left nothing."""

    def keep(what: str, of: Callable[[LatencyRow], str], chosen: set[str], asked: str) -> None:
        held = sorted({of(curve.row) for curve in curves})
        curves[:] = [curve for curve in curves if of(curve.row) in chosen]
        if not curves:
            listed = ", ".join(held[:_MOST_LISTED]) + (", ..." if len(held) > _MOST_LISTED else "")
            raise InputError(f"the layer has no latency row for {what}{asked}; it has {listed}")

    def keep_named(flag: str, of: Callable[[LatencyRow], str], part: str) -> None:
        keep(f"{flag} ", of, named(part, {of(curve.row) for curve in curves}), part)

    keep_named("--engine", lambda row: row.framework, wanted.engine)
    devices = devices_named(wanted.device, {curve.row.device for curve in curves})
    keep("--device ", lambda row: row.device, devices, wanted.device)
    if dtype := wanted.dtype.strip().lower():
        dtypes = {SIXTEEN_BITS if dtype == "bfloat16" else dtype}
    keep("--dtype ", lambda row: row.moe_dtype, dtypes, " or ".join(sorted(dtypes)))
    layout = f"--tp {wanted.tp} --ep {wanted.ep}"
    keep("", lambda row: f"--tp {row.moe_tp_size} --ep {row.moe_ep_size}", {layout}, layout)
    keep_named("--distribution", lambda row: row.distribution, wanted.distribution)
    return curves


def _answer(curve: _Curve, times: dict[int, float], tokens: int, extrapolate: bool) -> Latency:
    row = curve.row
    about = layer_text(row), row.device, row.framework, row.version, row.kernel_source
    return Latency(
        *about, row.distribution, curve.file, curve.kind, tokens, *_at(times, tokens, extrapolate)
    )


def _at(
    times: dict[int, float], tokens: int, extrapolate: bool
) -> tuple[float | None, Method, tuple[int, ...]]:
    """Follows AIConfigurator: a straight line between two counts, and proportion above the last."""
    if tokens in times:
        return times[tokens], "measured", (tokens,)
    counts = sorted(times)
    if counts[0] < tokens < counts[-1]:
        index = bisect.bisect(counts, tokens)
        low, high = counts[index - 1 : index + 1]
        share = (tokens - low) / (high - low)
        return times[low] + share * (times[high] - times[low]), "interpolated", (low, high)
    if extrapolate and tokens > counts[-1]:
        return times[counts[-1]] * tokens / counts[-1], "extrapolated", (counts[-1],)
    return None, "out of range", (counts[0], counts[-1])

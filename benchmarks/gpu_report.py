"""What `gpu.py` says of one shape's results: its table, its ratios and its faults."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import gpu_layers
from gpu_results import Report, Row

_COLUMNS = {
    "stock_ms": "stock ms",
    "ours_ms": "ours ms",
    "brute_force_ms": "brute ms",
    "roofline_ms": "roofline ms",
    "default_backend_ms": "default ms",
    "stock_error": "stock error",
    "ours_error": "ours error",
}
_TOO_LARGE = ("it needs ", "it spills ")
"""How the reasons begin for which any search rejects some configs: they do not fit the GPU."""


def faults_of(report: Report) -> Iterator[str]:
    """Yields what the report shows to be wrong. Being no faster than stock is not a fault."""
    tuning, limit = report["tuning"], gpu_layers.MAX_ERROR[report["shape"]["quantization"]]
    for row in report["rows"]:
        for whose, error in (("stock", row["stock_error"]), ("our pick", row["ours_error"])):
            if error is not None and error > limit:
                yield f"{whose} is {error:.3g} off float32 at {row['tokens']} tokens"
    if too_much := kept_too_much(tuning):
        yield f"tuning kept {too_much} MiB of device memory"
    for reason, count in unexpected_rejections(tuning).items():
        yield f"tuning rejected {count} of its candidates because {reason}"
    if not tuning["decided"]:
        yield "nothing was decided"
    if (sweep := report.get("sweep")) and sweep["timed"] and sweep["failed"] == sweep["timed"]:
        yield "none of brute force's configs could run"


def kept_too_much(tuning: Report) -> int:
    """Returns the MiB that stayed in use, or 0 if that is within the limit."""
    kept: int = (tuning["free_mib_before"] or 0) - (tuning["free_mib_after"] or 0)
    limit = gpu_layers.MAX_KEPT_MIB + tuning["is_first"] * gpu_layers.FIRST_USE_MIB
    return kept if kept > limit else 0


def unexpected_rejections(tuning: Report) -> Counter[str]:
    """Counts by reason the rejected candidates that fit the GPU, and so should have run well."""
    return Counter(why for why in tuning["rejected"].values() if not why.startswith(_TOO_LARGE))


def lines_of(name: str, report: Report) -> Iterator[str]:
    rows, tuning, environment = report["rows"], report["tuning"], report["environment"]
    rejected, unexpected = len(tuning["rejected"]), unexpected_rejections(tuning).total()
    engine = f"{environment['engine']} {environment['engine_version']}"
    yield f"{name} in {engine} on {environment['device']}"
    yield (
        f"tuning took {tuning['seconds']} of {tuning['budget_s']} s; of {len(rows)} token counts, "
        f"{len(tuning['decided'])} are decided and {len(tuning['won'])} serve a winner"
    )
    yield f"rejected candidates: {rejected}, of which {rejected - unexpected} do not fit the GPU"
    yield f"free MiB: {tuning['free_mib_before']} before, {tuning['free_mib_after']} after"
    yield f"default backend: {report.get('default_backend', 'not yet measured')}"
    yield " ".join(["tokens", *(f"{heading:>11}" for heading in _COLUMNS.values()), "ours"])
    for row in rows:
        cells = ("-" if row.get(key) is None else f"{row[key]:.4f}" for key in _COLUMNS)
        yield " ".join([f"{row['tokens']:>6}", *(f"{cell:>11}" for cell in cells), row["family"]])
    if sweep := report.get("sweep"):
        yield (
            f"brute force has made {_share(sweep)} of its timings: {sweep['timed']}, of which "
            f"{sweep['failed']} could not run, with {sweep['left']} left"
        )
    if report["ran_on"] == gpu_layers.Device.GPU:
        yield from _ratios(report)
    else:
        yield "This is a rehearsal. Its timings say nothing about a GPU, so no ratio is given."


def _ratios(report: Report) -> Iterator[str]:
    """Every ratio is a geometric mean of pairs that were timed side by side."""
    rows = report["rows"]
    gain = _mean_ratio(rows, "stock_ms", "ours_ms")
    yield f"ours is {gain:.3f}x as fast as stock, as a geometric mean"
    if timed := [row for row in rows if "default_backend_ms" in row]:
        gain = _mean_ratio(timed, "default_backend_ms", "ours_beside_default_backend_ms")
        counts = f"{len(timed)} of {len(rows)} token counts"
        yield f"ours is {gain:.3f}x as fast as the default backend, at {counts}"
    if swept := [row for row in rows if "brute_force_ms" in row]:
        gap, sweep = (
            _mean_ratio(swept, "ours_beside_brute_force_ms", "brute_force_ms"),
            report["sweep"],
        )
        if sweep["left"]:
            yield (
                f"ours takes {gap:.4f} of the time of the best config in the first "
                f"{_share(sweep)} of the sweep; the rest may hold a faster one"
            )
        else:
            yield f"ours takes {gap:.4f} of brute force's time"


def _mean_ratio(rows: Sequence[Row], above: str, below: str) -> float:
    return statistics.geometric_mean(row[above] / row[below] for row in rows)


def _share(sweep: Report) -> str:
    """It is rounded down, so that only a finished sweep says 100%."""
    return f"{100 * sweep['timed'] // (sweep['timed'] + sweep['left'])}%"

"""The `export` command: writes what a cache holds in other tools' formats."""

import time
from collections import Counter
from pathlib import Path

from moe_autotune.commands.export.tactics import export_tactics
from moe_autotune.commands.selection import Selection
from moe_autotune.engine.description import known_engines
from moe_autotune.errors import AutotuneError
from moe_autotune.formats.documents import table_bytes, write_file
from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.formats.shape_log import MOE_LEGEND, Call, ShapeLog
from moe_autotune.policy.traffic import fade
from moe_autotune.records import Decision, Measurement, Traffic

_OPS = {
    False: "flag_gems.ops.fused_moe.fused_moe",
    True: "flag_gems.ops.fused_marlin_moe.fused_marlin_moe",
}
"""FlagGems' name for the op, by whether the layer runs on Marlin."""


def export_formats() -> list[str]:
    """Returns the formats' names. An engine's name stands for its own config files."""
    return ["csv", "parquet", "aiconfigurator", *known_engines(), "shapes", "flashinfer"]


def export_selection(
    selection: Selection, form: str, output: Path | None, aiconfigurator: Path | None, system: str
) -> list[str]:
    """Without `output`, text goes to standard output. Returns what to tell the user."""
    if not form:
        form = "parquet" if output and output.suffix.lower() == ".parquet" else "csv"
    if selection.stock and form in (*known_engines(), "shapes", "flashinfer"):
        raise AutotuneError(f"--stock chooses latency rows, and --format {form} has none")
    if output and output.exists() and output.samefile(selection.path):
        raise AutotuneError(f"{output} is the cache itself; choose another file for -o")
    if form == "shapes":
        log = _shape_log(selection)
        write_file(output, log.to_bytes())
        return [f"wrote {len(log.counts)} shapes to {output}"] if output else []
    if form == "flashinfer":
        return export_tactics(selection, output)
    if form == "csv" or (form == "parquet" and output):
        rows = latency_rows(selection.measurements())
        write_file(output, table_bytes(LatencyTable(rows), parquet=form == "parquet"))
        return [f"wrote {len(rows)} rows to {output}"] if output else []
    if output is None:
        place = "FILE" if form == "parquet" else "FOLDER"
        raise AutotuneError(f"--format {form} needs -o {place}")
    if form == "aiconfigurator":
        from moe_autotune.commands.export.aiconfigurator import export_root

        return export_root(selection, output, aiconfigurator, system)
    from moe_autotune.commands.export.configs import export_configs

    return export_configs(selection, known_engines()[form], output)


def _shape_log(selection: Selection) -> ShapeLog:
    path, cache, now = selection.path, selection.cache, time.time()
    # Traffic has no environment, so an environment's filters choose the shapes that were timed in
    # it.
    timed = [(m.environment, m.shape, m.kernel_source) for m in cache.read(Measurement)]
    timed += [(d.environment, d.shape, d.winner.family) for d in cache.read(Decision)]
    kernels = {shape: kernel for where, shape, kernel in timed if selection.has(where, shape)}
    by_environment = selection.engine or selection.version or selection.device
    counts = Counter[Call]()
    for traffic in cache.read(Traffic):
        shape = traffic.shape
        chosen = shape in kernels if by_environment else selection.has_shape(shape)
        if chosen and selection.workload in ("", traffic.name) and fade(traffic.at, now):
            op = _OPS["marlin" in kernels.get(shape, "")]
            sizes = shape.local_experts, shape.hidden_size, shape.sharded_intermediate, shape.topk
            for count in traffic.counts:
                counts[Call(op, (count.padded_tokens, *sizes), MOE_LEGEND)] += count.steps
    if not counts:
        raise AutotuneError(f"{path} has no traffic that matches; `show` lists what it holds")
    return ShapeLog(counts)

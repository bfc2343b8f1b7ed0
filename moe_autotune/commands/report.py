"""The `report` command: reads caches and latency tables, and writes one HTML page about them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moe_autotune.commands.documents import KINDS, read_document, write_file
from moe_autotune.errors import InputError
from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.records import Measurement
from moe_autotune.reporting.curves import Source, curves_of
from moe_autotune.reporting.layers import layers_of
from moe_autotune.reporting.page import render
from moe_autotune.store.cache import Cache


def write_report(paths: Sequence[Path], output: Path | None) -> None:
    paths = list(dict.fromkeys(paths))
    layers, sources = list[dict[str, Any]](), list[Source]()
    # A report is passed around, so it names folders only where names alone would be confused.
    has_twins = len({path.name for path in paths}) < len(paths)
    names = [str(path) if has_twins else path.name for path in paths]
    for path, name in zip(paths, names, strict=True):
        document = read_document(path)
        if output and output.exists() and output.samefile(path):
            raise InputError(f"{output} is one of the report's files; choose another for -o")
        if isinstance(document, Cache):
            layers += layers_of(document, path)
            rows = document.read(Measurement)
            for kind, tuned in (("stock", False), ("tuned", True)):
                origin = f"{name}, {kind}" if len(paths) > 1 else kind
                sources.append((origin, latency_rows(m for m in rows if m.tuned == tuned)))
        elif isinstance(document, LatencyTable):
            sources.append((name, document.rows))
        else:
            raise InputError(f"{path} is {KINDS[type(document)]}, with no latencies; use `show`")
    curves = list(curves_of(sources))
    if not layers and not curves:
        raise InputError(f"{paths[0]} holds nothing to plot yet; run `tune`, or start a server")
    write_file(output, render(names, layers, curves).encode(errors="replace"))

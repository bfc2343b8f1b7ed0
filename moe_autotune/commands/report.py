"""The `report` command: reads caches and latency tables, and writes one HTML page about them."""

import time
from collections.abc import Sequence
from pathlib import Path

from moe_autotune.errors import InputError
from moe_autotune.formats.documents import KINDS, read_document, write_file
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.policy import bans
from moe_autotune.records import ModelName
from moe_autotune.reporting.curves import Origin, Source, curves_of, sources_in_cache
from moe_autotune.reporting.labels import file_labels
from moe_autotune.reporting.layers import CacheFile, layers_of
from moe_autotune.reporting.models import ModelNames
from moe_autotune.reporting.page import render
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache, without_collection
from moe_autotune.warmup.next_start import NextStart


@without_collection()
def write_report(paths: Sequence[Path], output: Path | None) -> None:
    caches, sources = list[CacheFile](), list[Source]()
    names = file_labels(dict.fromkeys(paths))
    for path, name in names.items():
        document = read_document(path)
        if output and output.exists() and output.samefile(path):
            raise InputError(f"{output} is one of the report's files; choose another for -o")
        if isinstance(document, Cache):
            measurements = [m for m in bans.measurements(document) if m.latency_ms is not None]
            caches.append(CacheFile(name, NextStart(document, Settings(path)), measurements))
            sources += sources_in_cache(name, measurements)
        elif isinstance(document, LatencyTable):
            sources.append((Origin(name), document.rows))
        else:
            raise InputError(f"{path} is {KINDS[type(document)]}, with no latencies; use `show`")
    models = ModelNames(model for each in caches for model in each.start.cache.read(ModelName))
    now = time.time()
    layers, curves = layers_of(caches, models, now), curves_of(sources, models)
    if not layers and not curves:
        raise InputError(f"{paths[0]} holds nothing to plot yet; run `tune`, or start a server")
    write_file(output, render([*names.values()], layers, curves, now).encode(errors="replace"))

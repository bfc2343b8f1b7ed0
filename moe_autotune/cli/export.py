import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.cli.options import CacheOption, existing_cache, expanded
from moe_autotune.errors import AutotuneError
from moe_autotune.formats.latency import latency_rows, write_csv
from moe_autotune.records import Measurement, ModelName


class Format(StrEnum):
    CSV = "csv"


def export(
    cache: CacheOption = None,
    file_format: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.CSV,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: standard output.")
    ] = None,
    engine: Annotated[str, typer.Option(help="Only this engine.")] = "",
    version: Annotated[str, typer.Option(help="Only this engine version.")] = "",
    device: Annotated[str, typer.Option(help="Only devices whose name contains this.")] = "",
    model: Annotated[str, typer.Option(help="Only models whose name contains this.")] = "",
    stock: Annotated[bool, typer.Option("--stock", help="Only rows from mode observe.")] = False,
) -> None:
    """Write the measured latencies in the common schema."""
    path, contents = existing_cache(cache)
    shapes = {m.shape for m in contents.read(ModelName) if model.casefold() in m.name.casefold()}
    measurements = contents.read(Measurement)
    rows = latency_rows(
        m
        for m in measurements
        if engine.casefold() in ("", m.environment.engine)
        and version in ("", m.environment.engine_version)
        and device.casefold() in m.environment.device.casefold()
        and (not model or m.shape in shapes)
        and not (stock and m.tuned)
    )
    if not rows:
        problem = "that match these filters" if latency_rows(measurements) else "yet"
        raise AutotuneError(f"{path} has no latency rows {problem}; `show` lists what it holds")
    if output is None or output == Path("-"):
        write_csv(rows, sys.stdout)
        return
    output = expanded(output)
    if output.exists() and output.samefile(path):
        raise AutotuneError(f"{output} is the cache itself; choose another file for -o")
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", newline="", encoding="utf-8") as file:
        write_csv(rows, file)
    typer.echo(f"wrote {len(rows)} rows to {output}", err=True)

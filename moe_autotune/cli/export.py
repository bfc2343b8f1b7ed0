"""The arguments and the output of `export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune import api
from moe_autotune.cli.options import CacheOption, output_path
from moe_autotune.cli.printing import say
from moe_autotune.commands.export import export_formats

Format = StrEnum("Format", export_formats())  # type: ignore[misc]


def export(
    cache: CacheOption = None,
    file_format: Annotated[
        Format | None,
        typer.Option("--format", case_sensitive=False, help="Default: csv, or by -o's extension."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A file or a folder. Default: standard output."),
    ] = None,
    engine: Annotated[str, typer.Option(help="Only this engine.")] = "",
    version: Annotated[str, typer.Option(help="Only this engine version.")] = "",
    device: Annotated[str, typer.Option(help="Only this GPU, such as H100.")] = "",
    model: Annotated[str, typer.Option(help="Only models whose name contains this.")] = "",
    stock: Annotated[bool, typer.Option("--stock", help="Only rows from mode observe.")] = False,
    workload: Annotated[str, typer.Option(help="This pool's winners or traffic.")] = "",
    aiconfigurator: Annotated[
        Path | None, typer.Option(help="AIConfigurator's environment, unless it is on the PATH.")
    ] = None,
    system: Annotated[str, typer.Option(help="AIConfigurator's name for the GPU.")] = "",
) -> None:
    """Write the latencies, the winners or the traffic in another tool's format."""
    notes = api.export(
        output_path(output),
        format=file_format or "",
        cache=cache,
        engine=engine,
        version=version,
        device=device,
        model=model,
        stock=stock,
        workload=workload,
        aiconfigurator=aiconfigurator,
        system=system,
    )
    for note in notes:
        say(note, err=file_format in (None, "csv", "parquet", "shapes", "flashinfer"))

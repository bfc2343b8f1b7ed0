"""The arguments and the output of `report`."""

from pathlib import Path
from typing import Annotated

import typer

from moe_autotune import api
from moe_autotune.cli import options
from moe_autotune.cli.printing import say


def report(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Caches and latency tables. Default: the cache.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("report.html"),
    cache: options.CacheOption = None,
) -> None:
    """Plot gains, traffic and latencies in one HTML file that opens offline."""
    given = [*(files or []), *([cache] if cache else [])]
    api.report(given, written := options.output_path(output))
    if written:
        say(f"wrote {written}")

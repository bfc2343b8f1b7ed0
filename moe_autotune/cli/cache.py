"""The `cache` commands. Each is safe to run while servers use the file."""

from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.cli.options import CacheOption
from moe_autotune.commands import cache as command
from moe_autotune.commands.paths import cache_path, existing_cache
from moe_autotune.errors import CacheError
from moe_autotune.kernels import label
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import changing, read_cache, update_cache

app = typer.Typer(help="Merge, prune or verify a cache, or ban a winner.", rich_markup_mode=None)


@app.command()
def merge(files: list[Path], cache: CacheOption = None) -> None:
    """Add the records of other caches to this one, which need not exist yet."""
    path, changes = cache_path(cache), Cache()
    for file in files:
        changes.merge(existing_cache(file)[1])
    # A server would set a damaged cache aside. Reading it first makes that an error here.
    read_cache(path)
    typer.echo(f"{path} now holds {update_cache(path, changes).size()} records")


@app.command()
def prune(
    cache: CacheOption = None,
    keep_versions: Annotated[int, typer.Option(min=1, help="Per engine and device.")] = 2,
) -> None:
    """Drop what was measured on older engine versions. Bans stay."""
    path, _ = existing_cache(cache)
    with changing(path) as contents:
        dropped = command.prune(contents, keep_versions)
    typer.echo(f"dropped {dropped} records from {path}")


@app.command()
def verify(
    file: Annotated[Path | None, typer.Argument(help="The same as --cache.")] = None,
    cache: CacheOption = None,
) -> None:
    """Check the checksum and every record. Changes nothing."""
    path, contents = existing_cache(file or cache)
    if problem := contents.first_problem():
        raise CacheError(f"{path} has {problem}")
    typer.echo(f"{path} is sound, and holds {contents.size()} records")


@app.command()
def reject(
    winner: Annotated[str, typer.Argument(help="Its id, as `show` and the log give it.")],
    cache: CacheOption = None,
) -> None:
    """Ban a winner for good, on the layers where it has won. It takes effect at the next start."""
    path, contents = existing_cache(cache)
    bans = command.bans(contents, winner)
    update_cache(path, Cache(bans))
    typer.echo(
        f"banned {label(bans[0].candidate)!a} on {len({b.shape for b in bans})} layer shapes"
    )

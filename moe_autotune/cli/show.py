"""The arguments and the output of `show`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.cli.options import CacheOption, JsonOption
from moe_autotune.cli.printing import say, say_json, say_table
from moe_autotune.commands import show as command
from moe_autotune.commands.paths import existing_cache, file_or_cache
from moe_autotune.commands.show import files, text
from moe_autotune.errors import CacheError
from moe_autotune.records import Table
from moe_autotune.store.cache import Cache


def show(
    file: Annotated[Path | None, typer.Argument(help="Any known file. Default: the cache.")] = None,
    cache: CacheOption = None,
    as_json: JsonOption = False,
    digest: Annotated[str, typer.Option(help="Only the table that a server logged by this.")] = "",
) -> None:
    """List a cache's winners, rejected candidates and traffic, or what another file holds."""
    if digest:
        _print_table(*existing_cache(file or cache), digest, as_json=as_json)
        return
    path, document = file_or_cache(file, cache)
    if as_json:
        say_json(command.as_json(path, document))
    elif isinstance(document, Cache):
        say(*text.listing(command.next_start(path, document)))
    else:
        title, headings, sections = files.as_listing(document)
        say(f"{path} is {title}")
        for heading, rows in sections.items():
            say(*["", heading] if heading else [""])
            say_table(headings, rows)


def _print_table(path: Path, cache: Cache, digest: str, *, as_json: bool) -> None:
    table = next((t for t in cache.read(Table) if t.digest == digest.strip().lower()), None)
    if table is None:
        raise CacheError(f"{path} has no table with the digest {digest!r}")
    if as_json:
        say_json(dataclasses.asdict(table))
        return
    heading = text.heading(cache, table.environment, table.shape)
    say(*heading, "tokens: id config", *table.text.splitlines())

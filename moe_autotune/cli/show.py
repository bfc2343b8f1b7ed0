"""The arguments and the output of `show`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.cli.options import CacheOption, JsonOption
from moe_autotune.cli.printing import say, say_json, say_table
from moe_autotune.commands import show as command
from moe_autotune.commands.paths import existing_cache, expanded
from moe_autotune.commands.show import files, text
from moe_autotune.errors import CacheError
from moe_autotune.formats.documents import read_document
from moe_autotune.records import Table
from moe_autotune.settings import settings_for_command
from moe_autotune.store.cache import Cache


def show(
    file: Annotated[Path | None, typer.Argument(help="Any known file. Default: the cache.")] = None,
    cache: CacheOption = None,
    as_json: JsonOption = False,
    digest: Annotated[str, typer.Option(help="Only the table that a server logged by this.")] = "",
) -> None:
    """List a cache's winners, rejected candidates and traffic, or what another file holds."""
    if file and not digest:
        path, contents = expanded(file), read_document(expanded(file))
    else:
        path, contents = existing_cache(file or cache)
    if not isinstance(contents, Cache):
        _print_foreign(path, contents, as_json=as_json)
        return
    if digest:
        _print_table(contents, path, digest, as_json=as_json)
        return
    from moe_autotune.warmup.next_start import NextStart

    start = NextStart(contents, settings_for_command(path))
    if as_json:
        say_json(command.as_json(start))
        return
    say(*text.listing(start))


def _print_foreign(path: Path, document: files.Foreign, *, as_json: bool) -> None:
    if as_json:
        say_json(files.as_json(document))
        return
    title, headings, sections = files.as_listing(document)
    say(f"{path} is {title}")
    for heading, rows in sections.items():
        say(*["", heading] if heading else [""])
        say_table(headings, rows)


def _print_table(cache: Cache, path: Path, digest: str, *, as_json: bool) -> None:
    table = next((t for t in cache.read(Table) if t.digest == digest.strip().lower()), None)
    if table is None:
        raise CacheError(f"{path} has no table with the digest {digest!r}")
    if as_json:
        say_json(dataclasses.asdict(table))
        return
    heading = text.heading(cache, table.environment, table.shape)
    say(*heading, "tokens: id config", *table.text.splitlines())

"""The `cache` commands. Each is safe to run while servers use the file."""

import contextlib
import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.cli.options import CacheOption, JsonOption
from moe_autotune.cli.printing import say, say_json
from moe_autotune.commands import cache as command
from moe_autotune.commands.paths import cache_path, existing_cache
from moe_autotune.commands.selection import Selection
from moe_autotune.commands.show import date_of, subject_name
from moe_autotune.commands.show.text import heading, layer_name
from moe_autotune.errors import CacheError
from moe_autotune.families import label
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import PATIENT, changing, update_cache

app = typer.Typer(
    help="Maintain a cache, list the tables that were served, or ban a winner.",
    rich_markup_mode=None,
)


@app.command()
def merge(files: list[Path], cache: CacheOption = None) -> None:
    """Add the records of other caches to this one, which need not exist yet."""
    path = cache_path(cache)
    merged = command.merge(path, (existing_cache(file)[1] for file in files))
    say(f"{path} now holds {merged.size()} records")


@app.command()
def prune(
    cache: CacheOption = None,
    keep_versions: Annotated[int, typer.Option(min=1, help="Per engine and device.")] = 2,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Drop what was measured on engine versions that are no longer used.

    The versions that a server or `tune` has used last are kept, and so is every newer one.
    Bans stay, and so do the latest results of every layer that still has traffic.
    """
    path, contents = existing_cache(cache, any_size=True)
    with contextlib.nullcontext(contents) if dry_run else changing(path, any_size=True) as contents:
        dropped, groups = command.prune(contents, keep_versions)
    say(
        f"{'would drop' if dry_run else 'dropped'} {dropped} records from {path}",
        *(
            f"  {e.engine} {e.engine_version} on {e.device}, {layer_name(contents, shape)}: "
            f"{winners} winners"
            for (e, shape), winners in groups.items()
        ),
    )


@app.command()
def verify(
    file: Annotated[Path | None, typer.Argument(help="The same as --cache.")] = None,
    cache: CacheOption = None,
) -> None:
    """Check the checksum and every record. Changes nothing."""
    path, contents = existing_cache(file or cache)
    if problem := contents.first_problem():
        raise CacheError(f"{path} has {problem}")
    say(f"{path} is sound, and holds {contents.size()} records")


@app.command()
def ban(
    winner: Annotated[str, typer.Argument(help="Its id, as `show` and the log give it.")],
    cache: CacheOption = None,
) -> None:
    """Ban a winner on the layers where it has won. It takes effect at the next start."""
    path, contents = existing_cache(cache)
    bans = command.bans(contents, winner)
    update_cache(path, Cache(bans), PATIENT)
    typer.echo(
        f"banned {label(bans[0].candidate)!a} on {len({b.shape for b in bans})} layer shapes"
    )


@app.command()
def unban(
    winner: Annotated[str, typer.Argument(help="Its id, as `show` gives it.")],
    cache: CacheOption = None,
) -> None:
    """Lift a winner's ban, here and in every cache that this one is merged with."""
    path, contents = existing_cache(cache)
    lifts = command.lifts(contents, winner)
    update_cache(path, Cache(lifts), PATIENT)
    typer.echo(f"lifted the ban of {label(lifts[0].candidate)!a} on {len(lifts)} layer shapes")


@app.command()
def retry(
    name: Annotated[str, typer.Argument(help="As `show` gives it. Default: all.")] = "",
    cache: CacheOption = None,
) -> None:
    """Let what the crash journal has set aside run again, from the next start on."""
    cleared = sorted(map(subject_name, command.retry(cache_path(cache), name)))
    say(f"cleared {', '.join(cleared)}" if cleared else "nothing is set aside")


@app.command()
def tables(
    cache: CacheOption = None,
    model: Annotated[str, typer.Option(help="Only models whose name contains this.")] = "",
    as_json: JsonOption = False,
) -> None:
    """List the config tables that were served, the latest first, to choose one to pin."""
    path, contents = existing_cache(cache)
    found = command.served_tables(Selection(path, contents, model=model))
    if as_json:
        others = [{"winners": each.winners, "problem": each.problem} for each in found]
        plain = (dataclasses.asdict(each.table) for each in found)
        say_json({"tables": [table | rest for table, rest in zip(plain, others, strict=True)]})
        return
    if not found:
        raise CacheError(f"{path} has no config table{' of that model' if model else ''} yet")
    groups = defaultdict(list)
    for each in found:
        winners = " ".join(each.winners) or ("" if each.problem else "none, only stock")
        row = f"{each.table.digest}  {date_of(each.table.at)}  {winners}"
        groups[each.table.environment, each.table.shape].append(
            f"{row.rstrip()}  ({each.problem})" if each.problem else row
        )
    say("To go back, restart with MOE_AUTOTUNE_PIN set to a digest of each layer group.")
    for scope, rows in groups.items():
        say(*heading(contents, *scope), f"{'digest':<14}{'last start':<25}winners' ids", *rows)

"""The arguments and the output of `show`."""

import dataclasses
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.cli.options import CacheOption, JsonOption
from moe_autotune.cli.printing import printable, say, say_json, say_table
from moe_autotune.commands import show as command
from moe_autotune.commands import show_files
from moe_autotune.commands.documents import read_document
from moe_autotune.commands.paths import existing_cache, expanded
from moe_autotune.errors import CacheError
from moe_autotune.formats.sizes import Sizes
from moe_autotune.kernels import label
from moe_autotune.monitor.verdict import gain_text
from moe_autotune.policy.traffic import summarize
from moe_autotune.records import (
    INTERPRETER_NOTE,
    Decision,
    Environment,
    ImportedConfig,
    ImportedTraffic,
    LayerShape,
    ModelName,
    Rejection,
    Table,
)
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import short_id

_BUSIEST = 12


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
    if as_json:
        say_json(command.as_json(contents))
        return
    say(f"Cache {path}")
    decisions, rejections = contents.read(Decision), contents.read(Rejection)
    rows = Counter((m.environment, m.shape) for m in command.latencies(contents))
    scopes = {*rows, *((d.environment, d.shape) for d in decisions)}
    scopes |= {(r.environment, r.shape) for r in rejections}
    for environment, shape in sorted(scopes, key=str):
        _print_heading(environment, shape, contents.read(ModelName, shape=shape))
        _print_decisions(command.decisions_of(contents, path, environment, shape))
        for rejection in contents.read(Rejection, environment, shape):
            say(f"Rejected {label(rejection.candidate)}: {rejection.reason}")
        say(f"{rows[environment, shape]} latency rows")
        if environment.interpreted:
            say(f"All {INTERPRETER_NOTE}.")
    traffic = command.traffic(contents)
    for (shape, name), records in traffic.items():
        loads = summarize(records, time.time())
        busiest = sorted(loads, key=lambda tokens: -loads[tokens].steps)[:_BUSIEST]
        typer.echo()
        say(f"Traffic {name!r} on {shape}")
        steps = ", ".join(f"{tokens} x{loads[tokens].steps:.0f}" for tokens in busiest)
        say(f"{len(loads)} token counts; the most frequent, with their steps: {steps}")
    for record in (imported := contents.read(ImportedTraffic)):
        counts = ", ".join(str(count.padded_tokens) for count in record.counts)
        sizes = Sizes(*(getattr(record, name) for name in Sizes._fields))
        say("", f"Imported traffic {record.name!r} on {sizes}", f"Token counts: {counts}")
    if configs := contents.read(ImportedConfig):
        layers = {
            (c.device, c.quantization, c.local_experts, c.sharded_intermediate) for c in configs
        }
        say("", f"{len(configs)} imported candidates for {len(layers)} layers and devices")
    if not (scopes or traffic or imported or configs):
        say("It is empty.")


def _print_foreign(path: Path, document: show_files.Foreign, *, as_json: bool) -> None:
    if as_json:
        say_json(show_files.as_json(document))
        return
    title, headings, sections = show_files.as_listing(document)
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
    _print_heading(table.environment, table.shape, cache.read(ModelName, shape=table.shape))
    for line in ("tokens: id config", *table.text.splitlines()):
        say(line)


def _print_heading(environment: Environment, shape: LayerShape, models: list[ModelName]) -> None:
    typer.echo()
    say(
        f"{environment.engine} {environment.engine_version}, "
        f"Triton {environment.triton_version}, {environment.device}"
        + "".join(f", with {switch}" for switch in environment.switches)
    )
    say(str(shape) + "".join(f"; {model.name}" for model in models))


def _print_decisions(decisions: dict[Decision, bool]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column
    from rich.table import Table as Grid

    if not decisions:
        return
    numbers = (Column(h, justify="right") for h in ("tokens", "stock ms", "winner ms", "gain"))
    table = Grid(*numbers, Column("winner", overflow="fold"), box=box.SIMPLE_HEAD, show_edge=False)
    for d in sorted(decisions, key=lambda d: d.tokens):
        winner = "stock" if d.stock_won else printable(f"{short_id(d.winner)} {label(d.winner)}")
        if d.workload != Settings.workload:
            winner += printable(f" (workload {d.workload})")
        if not decisions[d]:
            winner += " (not served)"
        times = (f"{ms:.3f}" for ms in (d.stock_ms, d.winner_ms))
        table.add_row(
            str(d.tokens), *times, gain_text(d), winner + ("" if d.final else " (so far)")
        )
    Console(markup=False, highlight=False, emoji=False).print(table)

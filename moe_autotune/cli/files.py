"""The arguments and the output of `convert`, `import` and `compare`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune import api
from moe_autotune.cli.options import CacheOption, JsonOption, WorkloadOption, output_path
from moe_autotune.cli.printing import say, say_json, say_table
from moe_autotune.commands.compare_points import Key
from moe_autotune.commands.paths import cache_path

_HEADINGS = ("shape", "tokens", "distribution", "A", "B", "B / A")


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="- is standard output.")],
    cache: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Write a file in its clean form, or as CSV or parquet by OUT's extension."""
    api.convert(source, output_path(target))


def import_(
    files: Annotated[list[Path], typer.Argument(help="Files, or folders of config files.")],
    cache: CacheOption = None,
    model: Annotated[str, typer.Option(help="Take only the token counts of this model.")] = "",
    workload: WorkloadOption = "",
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Import the other files.")] = False,
) -> None:
    """Take shape logs and tactic caches as traffic, and engines' config files as candidates."""
    path = cache_path(cache)
    imported = api.import_files(
        files, cache=path, model=model, workload=workload, skip_bad=skip_bad
    )
    say(*imported.taken, *(f"refused {why}" for why in imported.refused))
    say(f"imported into {path}; the next start of each layer takes it up")


def compare(
    a: Path,
    b: Path,
    only_a: Annotated[
        str, typer.Option(help="Words of A's engine, version, device or kernel; or stock, tuned.")
    ] = "",
    only_b: Annotated[str, typer.Option(help="The same for B.")] = "",
    summary: Annotated[bool, typer.Option("--summary", help="Leave out the rows.")] = False,
    as_json: JsonOption = False,
    cache: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Join two tables, caches or other files of one kind, and give B over A."""
    result = api.compare(a, b, only_a=only_a, only_b=only_b)
    unmatched = {"only_a": result.only_a, "only_b": result.only_b}
    if as_json:
        lists = {"worst": result.worst(), **({} if summary else {"rows": result.rows})}
        say_json(
            {"matched": len(result.rows), "differing": result.differing}
            | {"geometric_mean": result.geometric_mean, "notes": result.notes}
            | {name: [row._asdict() for row in rows] for name, rows in lists.items()}
            | {name: [key._asdict() for key in keys] for name, keys in unmatched.items()}
        )
        return
    if result.rows and not summary:
        say_table(_HEADINGS, result.rows)
        say("")
    for side, path, keys in (("A", a, result.only_a), ("B", b, result.only_b)):
        if keys and not summary:
            say(f"Only in {side}, {path}:", *_by_shape(keys), "")
    if worst := result.worst():
        say("Furthest apart:")
        say_table(_HEADINGS, worst)
        say("")
    say(
        f"{len(result.rows)} rows match, of which {result.differing} differ; "
        f"{len(result.only_a)} are only in A and {len(result.only_b)} only in B"
    )
    if result.geometric_mean:
        say(f"geometric mean of B / A: {result.geometric_mean:.4f}")
    for note in result.notes:
        say(note)


def _by_shape(keys: list[Key]) -> list[str]:
    counts: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        counts[f"{key.shape} {key.distribution}".strip()] += [str(key.tokens)] * bool(key.tokens)
    return [f"  {s}" + f" at {', '.join(at)} tokens" * bool(at) for s, at in counts.items()]

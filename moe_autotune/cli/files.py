"""The arguments and the output of `convert`, `import` and `compare`."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune import api
from moe_autotune.cli.options import CacheOption, JsonOption, WorkloadOption, output_path
from moe_autotune.cli.printing import say, say_json, say_table
from moe_autotune.commands.compare import Comparison, is_stock_against_tuned
from moe_autotune.commands.compare.points import Key
from moe_autotune.commands.paths import cache_path, existing_cache
from moe_autotune.errors import AutotuneError, InputError


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="- is standard output.")],
) -> None:
    """Write a file in its clean form, or as CSV or parquet by OUT's extension."""
    api.convert(source, output_path(target))


def import_(
    files: Annotated[list[Path], typer.Argument(help="Files, or folders of them.")],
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
    a: Annotated[Path | None, typer.Argument(help="Default: the cache.")] = None,
    b: Annotated[
        Path | None, typer.Argument(help="Without it, A's stock rows are set against its tuned.")
    ] = None,
    only_a: Annotated[
        str, typer.Option(help="Words of A's engine, version, device or kernel; or stock, tuned.")
    ] = "",
    only_b: Annotated[str, typer.Option(help="The same for B.")] = "",
    summary: Annotated[bool, typer.Option("--summary", help="Leave out the rows.")] = False,
    fail_above: Annotated[
        float | None,
        typer.Option(help="Exit with 1 if any row's B / A is above this, or if no row matches."),
    ] = None,
    min_matched: Annotated[
        float | None,
        typer.Option(help="Exit with 1 if a smaller share of A's rows match, such as 0.95."),
    ] = None,
    as_json: JsonOption = False,
    cache: CacheOption = None,
) -> None:
    """Join two tables, caches or other files of one kind, and give B over A."""
    if fail_above is not None and not 0 < fail_above < math.inf:
        raise InputError("--fail-above must be a ratio above 0, such as 1.05 for 5% slower")
    if min_matched is not None and not 0 <= min_matched <= 1:
        raise InputError("--min-matched must be a share from 0 to 1, such as 0.95")
    a = a or existing_cache(cache)[0]
    result = api.compare(a, b, only_a=only_a, only_b=only_b)
    is_within = is_stock_against_tuned(b, only_a, only_b)
    sides = (f"{a}, stock", f"{a}, tuned") if is_within else (f"{a} {only_a}", f"{b or a} {only_b}")
    unmatched = {"only_a": result.only_a, "only_b": result.only_b}
    if as_json:
        lists = {"worst": result.worst(), **({} if summary else {"rows": result.rows})}
        lists |= {"slower": result.slower(fail_above)} if fail_above else {}
        say_json(
            {"matched": len(result.rows), "differing": result.differing}
            | {"matched_share": result.matched_share}
            | {"geometric_mean": result.geometric_mean, "notes": result.notes, "unit": result.unit}
            | {name: [row._asdict() for row in rows] for name, rows in lists.items()}
            | {name: [key._asdict() for key in keys] for name, keys in unmatched.items()}
        )
    else:
        _print_comparison(result, sides, summary=summary)
    if min_matched and result.matched_share < min_matched:
        raise AutotuneError(
            f"only {len(result.rows)} of A's {len(result.rows) + len(result.only_a)} rows have a "
            f"match in B, which is a smaller share than {min_matched:g}"
        )
    if fail_above:
        _guard(result, fail_above)


def _guard(result: Comparison, limit: float) -> None:
    rated = sum(row.ratio is not None for row in result.rows)
    if not rated or result.unit == "calls":
        raise AutotuneError("no latency of A has a match in B, so a regression cannot be ruled out")
    if slower := result.slower(limit):
        row = slower[0]
        raise AutotuneError(
            f"B / A is above {limit:g} in {len(slower)} of {rated} rows, and reaches "
            f"{row.ratio:.4f} at {row.tokens} tokens for [{row.shape}] {row.distribution}".strip()
        )


def _print_comparison(result: Comparison, sides: tuple[str, str], *, summary: bool) -> None:
    headings = "layer", "tokens", "routing", f"A {result.unit}", f"B {result.unit}", "B / A"
    say(*(f"{side} is {what}".strip() for side, what in zip("AB", sides, strict=True)))
    if result.rows and not summary:
        say_table(headings, result.rows)
        say("")
    for side, keys in (("A", result.only_a), ("B", result.only_b)):
        if keys and not summary:
            say(f"Only in {side}:", *_by_shape(keys), "")
    if worst := result.worst():
        say("Furthest apart:")
        say_table(headings, worst)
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
        counts[f"{key.shape} {key.distribution}".strip()] += [str(key.tokens)] if key.tokens else []
    return [f"  {s} at {', '.join(at)} tokens" if at else f"  {s}" for s, at in counts.items()]

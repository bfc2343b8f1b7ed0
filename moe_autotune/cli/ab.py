"""The arguments and the output of `ab`."""

import dataclasses
import os
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moe_autotune import log
from moe_autotune.cli import options
from moe_autotune.cli.printing import say, say_json, say_table
from moe_autotune.commands.paths import expanded
from moe_autotune.errors import InputError
from moe_autotune.offline.server_command import read_command

if TYPE_CHECKING:
    from moe_autotune.commands.ab.verdict import AtLoad, Outcome

_EXIT_CODES = {"faster": 0, "no difference shown": 3, "slower": 4, "wrong": 5}
_FIGURES = {
    "tokens_per_s": "output tokens per second",
    "median_ttft_ms": "ms to the first token, median",
    "p99_ttft_ms": "ms to the first token, 99th percentile",
    "median_tpot_ms": "ms per token, median",
    "p99_tpot_ms": "ms per token, 99th percentile",
}


def _count(help_text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, help=help_text)
    return option


def ab(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="The server's command.")
    ] = None,
    starts: Annotated[int, typer.Option(help="The starts, or rounds, of each side.")] = 6,
    urls: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="A B", help="Compare two running servers, in place of a command."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help='A prompt on each line, or a .jsonl of {"prompt": ...}.')
    ] = None,
    concurrency: Annotated[
        list[int] | None,
        _count("Requests at a time; repeatable. Default: the traffic's, else 1, 8 and 32."),
    ] = None,
    requests: Annotated[int | None, _count("At each concurrency. Default: 8 times it.")] = None,
    input_tokens: Annotated[int | None, _count("In a random prompt. Default: 1024.")] = None,
    output_tokens: Annotated[int | None, _count("In an answer. Default: 256.")] = None,
    engine: Annotated[str, typer.Option(hidden=True)] = "",
    tokenizer: Annotated[str, typer.Option(hidden=True)] = "",
    out: Annotated[Path, typer.Option(help="For logs and runs.")] = Path("moe-autotune-ab"),
    workload: options.WorkloadOption = "",
    cache: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Check that the server is right and faster: A has the plugin off, B is as `tune` recommends.

    It exits with 0 for faster, 3 for no difference shown, 4 for slower, 5 for wrong answers and 1
    for an error.
    """
    from moe_autotune.commands import ab as runs
    from moe_autotune.commands.ab import sides
    from moe_autotune.commands.ab.load import EMULATED, USUAL, Sizes, read_prompts

    if bool(command) == bool(urls):
        raise InputError("give either the server's command after `--`, or --urls A B")
    if starts < 2:
        raise InputError("--starts must be at least 2, as one start says nothing about the noise")
    if engine or tokenizer:
        _progress("--engine and --tokenizer are not needed, and have no effect")
    usual = EMULATED if command and os.environ.get("TRITON_INTERPRET") == "1" else USUAL
    sizes = input_tokens or usual.sizes.input_tokens, output_tokens or usual.sizes.output_tokens
    load = dataclasses.replace(
        usual.at(concurrency or usual.concurrencies),
        sizes=Sizes(*sizes),
        requests=requests or usual.requests,
        prompts=read_prompts(expanded(prompts)) if prompts else (),
    )
    options.stop_as_on_ctrl_c()
    out = expanded(out)
    try:
        if urls:
            outcome = runs.compare_urls(urls, load, starts, out, _progress)
        else:
            sides.verify_command(server := read_command(command or []))
            settings = server.settings(cache and expanded(cache), workload.strip())
            if not concurrency and (counted := sides.concurrencies_of(server, settings)):
                _progress(f"taking the concurrency from the traffic of {settings.workload!r}")
                load = load.at(counted)
            outcome = runs.compare_starts(server, settings, load, starts, out, _progress)
    except KeyboardInterrupt:
        _progress(f"stopped; the finished runs are in {out}")
        raise typer.Exit(options.INTERRUPTED) from None
    if as_json:
        say_json(_as_json(outcome))
    else:
        _print(outcome, "rounds" if urls else "starts")
    raise typer.Exit(_EXIT_CODES[outcome.verdict])


def _progress(line: str) -> None:
    say(log.PREFIX + line, err=True)


def _as_json(outcome: "Outcome") -> dict[str, object]:
    rows = [
        {"run": number, "side": run.side, "concurrency": each.concurrency, "is_real": run.is_real}
        | dataclasses.asdict(each.timings)
        | {"answers": run.openings(each.concurrency)}
        for number, run in enumerate(outcome.runs, 1)
        for each in run.measured
    ]
    return {
        "verdict": outcome.verdict,
        "faults": outcome.faults,
        "agreement": dataclasses.asdict(outcome.agreement),
        "difference": outcome.difference and dataclasses.asdict(outcome.difference),
        "loads": [dataclasses.asdict(each) for each in outcome.loads],
        "notes": outcome.notes,
        "differing_answers": outcome.differing_answers,
        "runs": rows,
    }


def _print(outcome: "Outcome", unit: str) -> None:
    for index, each in enumerate(outcome.loads):
        _print_load(outcome, index, each, unit)
    if outcome.faults:
        for pair in outcome.differing_answers[:1]:
            say(f"To {pair['prompt']!r}:", f"  A: {pair['a']!r}", f"  B: {pair['b']!r}")
    else:
        found = outcome.agreement
        say(
            f"The answers agree: B's log-probabilities differ from A's by {found.gap:.2f} at most, "
            f"A's from its own by {found.own_gap:.2f}, and the limit is {found.limit:.2f}."
        )
    for note in outcome.notes:
        say(f"Note: {note}.")
    deciding = [str(each.concurrency) for each in outcome.loads if each.verdict is outcome.verdict]
    where = f", at concurrency {', '.join(deciding)}" if deciding else ""
    say(f"Verdict: {outcome.verdict}{where}.", *(f"  {fault}" for fault in outcome.faults))


def _print_load(outcome: "Outcome", index: int, load: "AtLoad", unit: str) -> None:
    def median(name: str, side: str) -> str:
        timings = (run.measured[index].timings for run in outcome.runs if run.side == side)
        return f"{statistics.median(getattr(each, name) for each in timings):,.1f}"

    rows = (
        (title, median(name, "A"), median(name, "B"), "clearly worse" if name in load.worse else "")
        for name, title in _FIGURES.items()
    )
    heading = f"{load.concurrency} at a time, median of {len(outcome.runs) // 2} {unit}"
    say_table((heading, "A", "B", ""), rows)
    found = load.difference
    say(
        f"{load.verdict.capitalize()}. B's throughput is {found.ratio:.3f} times A's, "
        f"with an interval from {found.low:.3f} to {found.high:.3f}.",
        f"These runs could show a difference of {found.smallest_shown:.1%} or more; "
        f"--starts {found.starts_for_half} could show {found.smallest_shown / 2:.1%}.",
        "",
    )

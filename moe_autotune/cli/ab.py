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

if TYPE_CHECKING:
    from moe_autotune.commands.ab import Outcome

_EXIT_CODES = {"faster": 0, "no difference shown": 3, "slower": 4}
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
    starts: Annotated[int, typer.Option(help="The starts, or rounds, of each side.")] = 5,
    urls: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="A B", help="Compare two running servers, in place of a command."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help='A prompt on each line, or a .jsonl of {"prompt": ...}.')
    ] = None,
    requests: Annotated[int | None, _count("In each run. Default: 256.")] = None,
    concurrency: Annotated[int | None, _count("Requests at a time. Default: 32.")] = None,
    input_tokens: Annotated[int | None, _count("In a random prompt. Default: 1024.")] = None,
    output_tokens: Annotated[int | None, _count("In an answer. Default: 256.")] = None,
    engine: Annotated[str, typer.Option(help="With --urls: whose client loads them.")] = "",
    tokenizer: Annotated[str, typer.Option(help="With --urls. Default: the server's.")] = "",
    out: Annotated[Path, typer.Option(help="For logs and runs.")] = Path("moe-autotune-ab"),
    workload: options.WorkloadOption = "",
    cache: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Prove that the server got faster: A has the plugin off, and B is as `tune` recommends.

    It exits with 0 for faster, 3 for no difference shown, 4 for slower and 1 for an error.
    """
    from moe_autotune.commands import ab as runs
    from moe_autotune.commands.ab.load import EMULATED, USUAL, read_prompts
    from moe_autotune.offline.installed import choose_engine
    from moe_autotune.offline.plugin import Load
    from moe_autotune.offline.server_command import read_command

    if bool(command) == bool(urls):
        raise InputError("give either the server's command after `--`, or --urls A B")
    usual = EMULATED if command and os.environ.get("TRITON_INTERPRET") == "1" else USUAL
    load = Load(
        requests or usual.requests,
        concurrency or usual.concurrency,
        input_tokens or usual.input_tokens,
        output_tokens or usual.output_tokens,
        read_prompts(expanded(prompts)) if prompts else (),
    )
    options.stop_as_on_ctrl_c()
    out = expanded(out)
    try:
        if urls:
            client = choose_engine(engine)
            outcome = runs.compare_urls(client, urls, tokenizer, load, starts, out, _progress)
        else:
            server = read_command(command or [])
            settings = server.settings(cache and expanded(cache), workload.strip())
            outcome = runs.compare_starts(server, settings, load, starts, out, _progress)
    except KeyboardInterrupt:
        _progress(f"stopped; the finished runs are in {out}")
        raise typer.Exit(options.INTERRUPTED) from None
    if as_json:
        differing = {"differing_answers": outcome.differing_answers}
        say_json({"verdict": outcome.verdict, **dataclasses.asdict(outcome), **differing})
    else:
        _print(outcome, "rounds" if urls else "starts")
    raise typer.Exit(_EXIT_CODES[outcome.verdict])


def _progress(line: str) -> None:
    say(log.PREFIX + line, err=True)


def _print(outcome: "Outcome", unit: str) -> None:
    def median(name: str, side: str) -> str:
        values = (getattr(run, name) for run in outcome.runs if run.side == side)
        return f"{statistics.median(values):,.1f}"

    rows = ((title, median(name, "A"), median(name, "B")) for name, title in _FIGURES.items())
    say_table((f"median of {len(outcome.runs) // 2} {unit}", "A", "B"), rows)
    say("")
    for each in outcome.differing_answers:
        same = len(os.path.commonprefix([each["a"], each["b"]]))  # noqa: RUF071 - these are no paths
        say(
            f"The answers to {each['prompt'][:60]!r} differ from character {same + 1}, "
            "which rounding alone can cause:",
            f"  A: {each['a'][same:]!r}",
            f"  B: {each['b'][same:]!r}",
        )
    if not outcome.differing_answers:
        say("Both sides give the same answers to a few prompts.")
    for note in outcome.notes:
        say(f"Note: {note}.")
    if found := outcome.difference:
        say(
            f"These runs could show a difference of {found.smallest_shown:.1%} or more; "
            f"--starts {found.starts_for_half} could show {found.smallest_shown / 2:.1%}.",
            f"Verdict: {found.verdict}. B's throughput is {found.ratio:.3f} times A's, "
            f"with a 95% interval from {found.low:.3f} to {found.high:.3f}.",
        )

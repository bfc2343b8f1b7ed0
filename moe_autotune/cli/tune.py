"""The arguments, the output and the progress bar of `tune`."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from moe_autotune import api, log
from moe_autotune.cli import options
from moe_autotune.cli.printing import printable, say, say_json, say_table
from moe_autotune.errors import AutotuneError
from moe_autotune.offline.server_command import shell_line
from moe_autotune.records import INTERPRETER_DEVICE, INTERPRETER_NOTE
from moe_autotune.server import Progress

if TYPE_CHECKING:
    from moe_autotune.commands.tune import Tuned


def tune(
    model: options.ServerArgument,
    engine: options.EngineOption = "",
    tp: options.TpOption = 1,
    ep: options.EpOption = 1,
    quantization: options.QuantizationOption = "",
    moe_backend: options.BackendOption = "auto",
    tokens: Annotated[
        list[str] | None, typer.Option(help="Race only these counts, such as 1,8,64.")
    ] = None,
    max_tokens: options.MaxTokensOption = None,
    budget: Annotated[
        float, typer.Option(help="Seconds to spend. Kernel builds can add to them.")
    ] = api.TUNE_BUDGET_S,
    trust_remote_code: options.TrustOption = False,
    workload: options.WorkloadOption = "",
    cache: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Race the backends and tune the winner, on one GPU and with no checkpoint."""
    counts = options.token_counts(tokens or [])
    options.stop_as_on_ctrl_c()
    try:
        with options.engine_output_aside(), _progress_bar() as progress:
            tuned = api.tune(
                options.model_or_command(model),
                engine=engine,
                tp=tp,
                ep=ep,
                quantization=quantization,
                moe_backend=moe_backend,
                tokens=counts,
                max_tokens=max_tokens,
                budget_s=budget,
                trust_remote_code=trust_remote_code,
                workload=workload,
                cache=cache,
                progress=progress,
            )
    except KeyboardInterrupt:
        say(f"{log.PREFIX}stopped; the same command resumes from what the cache holds", err=True)
        raise typer.Exit(options.INTERRUPTED) from None
    if tuned and as_json:
        groups = [dataclasses.asdict(group) for group in tuned]
        serve = [
            {name: each.pop(name) for name in ("variables", "command", "flags")} for each in groups
        ]
        say_json({**serve[0], "unfinished": sum(g.unfinished for g in tuned), "layers": groups})
    elif tuned:
        _say_result(tuned, "has those token counts" if counts else "is complete")
    if left := sum(group.unfinished for group in tuned):
        raise AutotuneError(
            f"{left} token counts, latency rows or backends are left; see any warning above, "
            "and run the same command to resume"
        )


def _say_result(tuned: Sequence["Tuned"], state: str) -> None:
    for group in tuned:
        if group.backends:
            _say_backends(group)
    first, state = tuned[0], "is not complete" if any(g.unfinished for g in tuned) else state
    line = first.command or " ".join([shell_line(first.variables), "COMMAND", *first.flags])
    say(f"The cache {state}. Serve with:", line)


def _say_backends(tuned: "Tuned") -> None:
    rows, interpreted = tuned.backends, tuned.device == INTERPRETER_DEVICE
    timed = [row for row in rows if row["latency_ms"]]
    note = f"; {INTERPRETER_NOTE}" if interpreted else ""
    say(f"{tuned.shape}, on {tuned.device}{note}", "")
    say_table(
        ["tokens", *(f"{row['backend']} (ms)" for row in timed)],
        ([t, *(row["latency_ms"].get(t) for row in timed)] for t in rows[0]["latency_ms"]),
    )
    say("")
    say_table(
        ["backend", "kernel that ran", "gain", "memory (MiB)", "verdict"],
        (
            [
                row["backend"],
                row["kernel"],
                # A ratio of the interpreter's times would read as a speed-up.
                None if interpreted or not row["gain"] else f"{row['gain']:.2f}x",
                row["memory_mib"] and math.ceil(row["memory_mib"]),
                "chosen" if row["chosen"] else row["objection"] or "another is faster",
            ]
            for row in rows
        ),
    )
    chosen = next(row for row in rows if row["chosen"])
    advice = f"{chosen['backend']}. Serve with {' '.join(tuned.flags)}"
    advice = advice if tuned.flags else "the default. It needs no flag"
    say("", f"{tuned.basis.capitalize()}, the choice is {advice}.")


@contextlib.contextmanager
def _progress_bar() -> Iterator[Progress]:
    """Show a bar with the start's log above it. Under torchrun, only the first rank has a bar."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    leads = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"

    class Above(logging.Handler):
        """A log handler that prints above the progress bar."""

        def emit(self, record: logging.LogRecord) -> None:
            console.print(*map(printable, record.getMessage().splitlines()), sep="\n")

    handler, tasks = Above(), dict[str, progress.TaskID]()
    columns = (*progress.Progress.get_default_columns()[:3], progress.TimeElapsedColumn())
    bar = progress.Progress(*columns, console=console)

    def update(stage: str, done: float, whole: int) -> None:
        if leads:
            bar.start()
            tasks[stage] = tasks[stage] if stage in tasks else bar.add_task(stage)
            bar.update(tasks[stage], completed=done, total=whole)

    log.logger.addHandler(handler)
    log.logger.setLevel(logging.INFO)
    # An engine may give the root logger a handler too, which would print every line twice.
    log.logger.propagate = False
    try:
        yield update
    finally:
        if tasks:
            bar.stop()
        log.logger.removeHandler(handler)
        log.logger.setLevel(logging.NOTSET)
        log.logger.propagate = True

"""The arguments and the output of `latency`."""

import dataclasses
import itertools
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune import api
from moe_autotune.cli import options
from moe_autotune.cli.printing import say, say_json, say_table
from moe_autotune.commands.latency import Latency
from moe_autotune.errors import AutotuneError
from moe_autotune.records import INTERPRETER_DEVICE, INTERPRETER_NOTE
from moe_autotune.reporting.labels import file_labels

_HEADINGS = ("device", "engine", "kernel", "routing", "source", "tokens", "ms", "how")
_FOOTNOTES = {
    "interpolated": "An interpolated time lies on the straight line between two measured ones, "
    "as in AIConfigurator.",
    "extrapolated": "An extrapolated time is the last measured one, in proportion to the tokens. "
    "It is too high if that count did not fill the GPU.",
}


def latency(
    model: options.ModelArgument,
    tokens: Annotated[list[str], typer.Option(help="A token count, or several such as 1,48.")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Caches, latency tables or folders of them. Default: the cache."),
    ] = None,
    tp: options.TpOption = 1,
    ep: options.EpOption = 1,
    engine: Annotated[str, typer.Option(help="Only this engine.")] = "",
    device: Annotated[str, typer.Option(help="Only this GPU, such as H100.")] = "",
    dtype: Annotated[str, typer.Option(help="The rows' moe_dtype. Default: the model's.")] = "",
    distribution: Annotated[
        str, typer.Option(help="Only this routing, such as power_law_1.2.")
    ] = "",
    extrapolate: Annotated[
        bool, typer.Option("--extrapolate", help="Answer above the largest measured count too.")
    ] = False,
    cache: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Say how long one MoE layer of a model takes, by device and engine."""
    answers = api.latency(
        model,
        files or [],
        tokens=options.token_counts(tokens),
        tp=tp,
        ep=ep,
        engine=engine,
        device=device,
        dtype=dtype,
        distribution=distribution,
        extrapolate=extrapolate,
        cache=cache,
    )
    if as_json:
        say_json([dataclasses.asdict(answer) for answer in answers])
    else:
        _print(model, answers)
    timed = {answer.tokens for answer in answers if answer.latency_ms is not None}
    if missed := next((answer for answer in answers if answer.tokens not in timed), None):
        hint = ", or add --extrapolate" if missed.tokens > missed.basis[-1] else ""
        raise AutotuneError(
            f"no curve reaches {missed.tokens} tokens; `tune` measures the whole range{hint}"
        )


def _print(model: str, answers: list[Latency]) -> None:
    names = file_labels({answer.file for answer in answers})
    for layer, group in itertools.groupby(answers, lambda answer: answer.layer):
        say(f"One MoE layer of {model}: {layer}")
        say_table(_HEADINGS, (_cells(answer, names[answer.file]) for answer in group))
    methods = {answer.method for answer in answers}
    for note in (note for method, note in _FOOTNOTES.items() if method in methods):
        say(note)
    if any(answer.device == INTERPRETER_DEVICE for answer in answers):
        say(f"The rows of {INTERPRETER_DEVICE} were {INTERPRETER_NOTE}.")


def _cells(answer: Latency, file: str) -> tuple[object, ...]:
    low, high = answer.basis[0], answer.basis[-1]
    how = {
        "measured": "measured",
        "interpolated": f"interpolated between {low} and {high} tokens",
        "extrapolated": f"extrapolated from {high} tokens",
        "out of range": f"none: measured only from {low} to {high} tokens",
    }[answer.method]
    source = f"{file} {answer.kind}".strip()
    about = answer.device, f"{answer.engine} {answer.engine_version}", answer.kernel
    return *about, answer.distribution, source, answer.tokens, answer.latency_ms, how

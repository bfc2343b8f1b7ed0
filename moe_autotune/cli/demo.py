"""The arguments of `demo`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.commands.demo.model import TINY_MODELS
from moe_autotune.commands.paths import expanded
from moe_autotune.engine.description import known_engines
from moe_autotune.errors import InputError, describe
from moe_autotune.formats.model_config import read_model

Engine = StrEnum("Engine", list(known_engines()))  # type: ignore[misc]
_DEFAULT_ENGINE = next(iter(Engine))
_MODEL_HELP = (
    "A checkpoint's folder or Hugging Face id, or mixtral or deepseek for a tiny model with "
    "random weights."
)


def demo(
    engine: Engine = _DEFAULT_ENGINE,
    model: Annotated[str, typer.Option(help=_MODEL_HELP)] = "mixtral",
    out: Annotated[Path, typer.Option(help="For a tiny model, logs, cache and CSV.")] = Path(
        "moe-autotune-demo"
    ),
    cache: Annotated[Path | None, typer.Option(help="Default: cache.msgpack in --out.")] = None,
    prompt: Annotated[str | None, typer.Option(help="The text that the model continues.")] = None,
) -> None:
    """Start, tune, serve and restart a model. Uses a GPU if there is one."""
    from moe_autotune.commands.demo.run import run_demo

    if prompt == "":
        raise typer.BadParameter("it is empty", param_hint="--prompt")
    try:
        chosen = model if model in TINY_MODELS else read_model(model)
    except InputError as error:
        advice = f"{describe(error)}. The tiny models are {' and '.join(TINY_MODELS)}"
        raise typer.BadParameter(advice, param_hint="--model") from None
    out = expanded(out)
    cache = expanded(cache or out / "cache.msgpack")
    run_demo(known_engines()[engine], chosen, prompt, out, cache, typer.echo)

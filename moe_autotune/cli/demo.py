"""The arguments of `demo`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.commands.paths import expanded
from moe_autotune.engine.description import known_engines

Engine = StrEnum("Engine", list(known_engines()))  # type: ignore[misc]
_DEFAULT_ENGINE = next(iter(Engine))


class Model(StrEnum):
    """The tiny models that the demo can serve."""

    MIXTRAL = "mixtral"
    DEEPSEEK = "deepseek"


def demo(
    engine: Engine = _DEFAULT_ENGINE,
    model: Model = Model.MIXTRAL,
    out: Annotated[Path, typer.Option(help="For the model, logs, cache and CSV.")] = Path(
        "moe-autotune-demo"
    ),
    cache: Annotated[Path | None, typer.Option(help="Default: cache.msgpack in --out.")] = None,
) -> None:
    """Start, tune, serve and restart a tiny model. Uses a GPU if there is one."""
    from moe_autotune.commands.demo.run import run_demo

    out = expanded(out)
    cache = expanded(cache or out / "cache.msgpack")
    run_demo(known_engines()[engine], model, out, cache, typer.echo)

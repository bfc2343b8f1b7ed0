from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moe_autotune.paths import expanded


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"


class Model(StrEnum):
    MIXTRAL = "mixtral"
    DEEPSEEK = "deepseek"


def demo(
    engine: Engine = Engine.VLLM,
    model: Model = Model.MIXTRAL,
    out: Annotated[Path, typer.Option(help="For the model, logs, cache and CSV.")] = Path(
        "moe-autotune-demo"
    ),
    cache: Annotated[Path | None, typer.Option(help="Default: cache.msgpack in --out.")] = None,
) -> None:
    """Start, tune, serve and restart a tiny model. Uses a GPU if there is one."""
    from moe_autotune.demo.run import run_demo

    out = expanded(out)
    run_demo(engine, model, out, expanded(cache or out / "cache.msgpack"), typer.echo)

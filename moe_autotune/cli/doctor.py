"""The arguments and the output of `doctor`."""

import dataclasses
from typing import Annotated

import typer

from moe_autotune import api
from moe_autotune.cli import options
from moe_autotune.cli.printing import say, say_json
from moe_autotune.errors import AutotuneError

_ORDER = ("fail", "note", "ok")


def doctor(
    model: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND... | MODEL]", help=options.SERVER_HELP),
    ] = None,
    engine: options.EngineOption = "",
    tp: options.TpOption = 1,
    ep: options.EpOption = 1,
    quantization: options.QuantizationOption = "",
    moe_backend: options.BackendOption = "auto",
    trust_remote_code: options.TrustOption = False,
    cache: options.CacheOption = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Check that a server would be tuned here. Run it with the server's variables."""
    with options.engine_output_aside():
        diagnosis = api.doctor(
            options.model_or_command(model),
            engine=engine,
            tp=tp,
            ep=ep,
            quantization=quantization,
            moe_backend=moe_backend,
            trust_remote_code=trust_remote_code,
            cache=cache,
            strict=strict,
        )
    if as_json:
        say_json({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)})
    else:
        hooks = [f for f in diagnosis.findings if (f.topic, f.status) == ("hook", "ok")]
        others = [found for found in diagnosis.findings if found not in hooks]
        for found in sorted(others, key=lambda found: _ORDER.index(found.status)):
            status = "warn" if found.status == "note" and not found.is_harmless else found.status
            say(f"{status:<5} {found.topic:<9} {found.text}")
            if found.fix:
                say(f"{'':<15} fix: {found.fix}")
        if hooks:
            say(f"{'ok':<5} {'hook':<9} {len(hooks)} hook points are in place; --json lists them")
    if failed := diagnosis.failures:
        first = f"{failed[0].text}; {failed[0].fix}".removesuffix("; ")
        verdict = "nothing would be tuned" if failed[0].status == "fail" else "--strict fails on"
        raise AutotuneError(f"{verdict}: {first}")

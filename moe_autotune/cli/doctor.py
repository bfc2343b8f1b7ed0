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
    model: Annotated[str, typer.Argument(help="If given, its layers are built and checked.")] = "",
    engine: options.EngineOption = "",
    tp: options.TpOption = 1,
    ep: options.EpOption = 1,
    quantization: options.QuantizationOption = "",
    moe_backend: options.BackendOption = "auto",
    trust_remote_code: options.TrustOption = False,
    cache: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Check that a server would be tuned here. Run it with the server's variables."""
    with options.engine_output_aside():
        diagnosis = api.doctor(
            model,
            engine=engine,
            tp=tp,
            ep=ep,
            quantization=quantization,
            moe_backend=moe_backend,
            trust_remote_code=trust_remote_code,
            cache=cache,
        )
    if as_json:
        say_json({"ok": diagnosis.ok, **dataclasses.asdict(diagnosis)})
    else:
        hooks = [f for f in diagnosis.findings if (f.topic, f.status) == ("hook", "ok")]
        others = [found for found in diagnosis.findings if found not in hooks]
        for found in sorted(others, key=lambda found: _ORDER.index(found.status)):
            say(f"{found.status:<5} {found.topic:<9} {found.text}")
            if found.fix:
                say(f"{'':<15} fix: {found.fix}")
        if hooks:
            say(f"{'ok':<5} {'hook':<9} {len(hooks)} hook points are in place; --json lists them")
    if failed := [finding for finding in diagnosis.findings if finding.status == "fail"]:
        first = f"{failed[0].text}; {failed[0].fix}".removesuffix("; ")
        raise AutotuneError(f"nothing would be tuned: {first}")

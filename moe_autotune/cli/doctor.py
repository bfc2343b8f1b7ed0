"""The arguments and the output of `doctor`."""

import dataclasses
from typing import Annotated

import typer

from moe_autotune import api
from moe_autotune.cli import options
from moe_autotune.cli.printing import say, say_json
from moe_autotune.errors import AutotuneError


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
        # The many hooks that are fine are printed first, so that they do not bury the other
        # findings.
        for found in sorted(
            diagnosis.findings, key=lambda f: (f.topic, f.status) != ("hook", "ok")
        ):
            say(f"{found.status:<5} {found.topic:<9} {found.text}")
            if found.fix:
                say(f"{'':<15} fix: {found.fix}")
    if failed := [finding for finding in diagnosis.findings if finding.status == "fail"]:
        first = f"{failed[0].text}; {failed[0].fix}".removesuffix("; ")
        raise AutotuneError(f"nothing would be tuned: {first}")

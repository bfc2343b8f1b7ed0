"""The arguments and the output of `plan`."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from moe_autotune import api
from moe_autotune.cli import options
from moe_autotune.cli.printing import say, say_json
from moe_autotune.quantization import is_tunable

if TYPE_CHECKING:
    from moe_autotune.commands.plan import Plan
    from moe_autotune.commands.plan.outlook import Outlook

_OWN_KERNELS = (
    "ours do not run on these weights, in this backend's layout, on this GPU",
    "MOE_AUTOTUNE=1 races our decode kernel against that backend, up to 16 tokens",
    "MOE_AUTOTUNE=1 races our decode and grouped kernels against that backend",
)


def plan(
    model: options.ServerArgument,
    tp: options.TpOption = 1,
    ep: options.EpOption = 1,
    engine: options.EngineOption = "",
    device: Annotated[str, typer.Option(help="The GPU, such as H100 or L40S.")] = "",
    quantization: options.QuantizationOption = "",
    engine_version: Annotated[
        str, typer.Option(help="Default: the installed one, else that of the table of defaults.")
    ] = "",
    max_tokens: Annotated[
        int | None, typer.Option(help="The server's largest batch. Default: the engine's.")
    ] = None,
    workload: options.WorkloadOption = "",
    cache: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Say what would be tuned for a model, and what to run next. Needs no GPU and no engine."""
    made = api.plan(
        options.model_or_command(model),
        tp=tp,
        ep=ep,
        engine=engine,
        engine_version=engine_version,
        device=device,
        quantization=quantization,
        max_tokens=max_tokens,
        workload=workload,
        cache=cache,
    )
    if not as_json:
        say(*_plan_lines(made))
        return
    fields = dataclasses.asdict(made)
    per_rank = {n: getattr(made.shape, n) for n in ("local_experts", "sharded_intermediate")}
    say_json(fields.pop("shape") | per_rank | fields)


def _plan_lines(made: "Plan") -> Iterator[str]:
    shape = made.shape
    size = shape.expert_bytes * shape.local_experts / 2**20
    yield f"Model     {made.model}"
    yield f"MoE       {shape}"
    yield (
        f"Per rank  {shape.local_experts} experts, intermediate {shape.sharded_intermediate}, "
        f"on each of {shape.tp_size * shape.ep_size} GPUs"
    ) + (f"; {size:,.0f} MiB a layer" if is_tunable(shape.quantization) and size >= 1 else "")
    yield from (f"Also      {other}" for other in made.other_shapes)
    yield from (f"Note      {note}" for note in made.notes)
    if made.passed_over:
        yield f"Not read  {' '.join(made.passed_over)}"
    if made.left_alone:
        yield f"Not tuned the plugin leaves this server alone: {made.left_alone}"
        return
    if made.outlook:
        yield from _outlook_lines(made.outlook, is_named=made.is_backend_named)
    elif made.tunable:
        yield "Backend   it depends on the engine and the GPU; add " + (
            "--device" if made.next_command else "--engine and --device"
        )
    else:
        yield f"Not tuned the kernels for {shape.quantization} weights are only measured"
    yield f"Buckets   {_tokens(made.buckets)}"
    yield f"Traffic   {_tokens(made.observed) or 'none is on record yet'}"
    for held in made.cached:
        yield (
            f"Cache     {held.engine} {held.engine_version}, Triton {held.triton_version}, "
            f"{held.device}{', our kernels' * held.is_ours}: "
            f"{len(held.decided)} decided token counts, {held.latency_rows} latency rows"
        )
        if held.shape != shape:
            yield f"          as {held.shape}"
        yield f"          left to race: {_tokens(held.missing) or 'nothing'}"
    if not made.cached:
        yield "Cache     nothing for this layer; `tune` or a first start fills it"
    yield from (f"Faster    {advice}" for advice in made.advice)
    if made.outlook:
        yield f"Next      {made.outlook.next_command or 'nothing'}"
        yield f"          {made.outlook.next_why}"
        return
    for engine, paths in made.bundled.items():
        yield f"Bundled   {engine} has {len(paths) or 'no'} config files for this layer"
        yield from (f"          {path.parent.name}/{path.name}" for path in paths)
    if not made.bundled:
        yield "Bundled   no engine is installed here"
    if made.next_command:
        yield f"Next      {made.next_command}"


def _outlook_lines(outlook: "Outlook", *, is_named: bool) -> Iterator[str]:
    yield f"Server    {outlook.engine} {outlook.engine_version} on {outlook.device}"
    if outlook.backend is None:
        yield f"Backend   unknown: {outlook.note}"
    else:
        tuned = "tunes" if outlook.tuned else "does not tune"
        source = f"the defaults of {outlook.engine} {outlook.table_version}"
        source = "the command" if is_named else source
        yield f"Backend   {outlook.backend}, by {source}; the plugin {tuned} it"
        if outlook.note:
            yield f"          {outlook.note}"
    if outlook.own_kernels is not None:
        yield f"Kernels   {_OWN_KERNELS[len(outlook.own_kernels)]}"
    if gains := ", ".join(f"{gain:.2f}x at {t}" for t, gain in outlook.expected_gains.items()):
        yield f"Gain      about {gains} tokens"
        yield "          an estimate for the layer alone, over Triton; `ab` measures the server"
    if outlook.bundled is None:
        yield f"Bundled   unknown: {outlook.engine} {outlook.engine_version} is not installed here"
    elif outlook.bundled:
        yield "Bundled   the Triton kernel has a config for this layer and GPU, so expect less gain"
        yield from (f"          {path.parent.name}/{path.name}" for path in outlook.bundled)
    else:
        yield "Bundled   the Triton kernel has no config for this layer and GPU"
    times = ", ".join(f"{ms:.3f} ms at {tokens}" for tokens, ms in outlook.roofline_ms.items())
    yield (
        f"Roofline  a layer takes at least {times} tokens"
        if times
        else "Roofline  unknown for this GPU or these weights"
    )


def _tokens(counts: Iterable[int]) -> str:
    listed = ", ".join(map(str, counts))
    return listed and f"{listed} tokens"

"""The arguments and the output of `plan`."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from moe_autotune import api
from moe_autotune.cli import options
from moe_autotune.cli.printing import say, say_json
from moe_autotune.quantization import is_tunable

if TYPE_CHECKING:
    from moe_autotune.commands.plan import Plan


def plan(
    model: options.ModelArgument,
    tp: options.TpOption = 1,
    ep: options.EpOption = 1,
    max_tokens: options.MaxTokensOption = None,
    workload: options.WorkloadOption = "",
    cache: options.CacheOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Say what would be tuned for a model. Needs no GPU and no engine."""
    made = api.plan(model, tp=tp, ep=ep, max_tokens=max_tokens, workload=workload, cache=cache)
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
    ) + f"; {size:,.0f} MiB a layer" * (is_tunable(shape.quantization) and size >= 1)
    if not made.tunable:
        yield f"Not tuned {shape.quantization} runs on kernels that are only counted and measured"
    elif "fp4" in shape.quantization:
        yield "Backend   fp4 is tuned only on GPUs where it runs on Marlin; `doctor MODEL` tells"
    yield f"Buckets   {_listed(made.buckets)}"
    yield f"Traffic   {_listed(made.observed) or 'none is on record yet'}"
    for held in made.cached:
        yield (
            f"Cache     {held.engine} {held.engine_version}, Triton {held.triton_version}, "
            f"{held.device}: {len(held.decided)} token counts, {held.latency_rows} latency rows"
        )
        if held.shape != shape:
            yield f"          as {held.shape}"
        yield f"          left to race: {_listed(held.missing) or 'nothing'}"
    if not made.cached:
        yield "Cache     nothing for this layer; `tune` or a first start fills it"
    for engine, paths in made.bundled.items():
        yield f"Bundled   {engine} has {len(paths) or 'no'} config files for this layer"
        yield from (f"          {path.parent.name}/{path.name}" for path in paths)
    if not made.bundled:
        yield "Bundled   no engine is installed here"


def _listed(counts: Iterable[int]) -> str:
    return ", ".join(map(str, counts))

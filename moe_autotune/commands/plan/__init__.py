"""What the plugin would do for a model, told with no GPU and no engine."""

import dataclasses
import importlib.metadata
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.backends.advice import advice_for
from moe_autotune.backends.forecast import backend_races
from moe_autotune.commands.plan.bundled import bundled_files
from moe_autotune.commands.plan.layout import check_layout
from moe_autotune.commands.plan.outlook import (
    Outlook,
    ServerOptions,
    as_loaded,
    engine_for,
    outlook_of,
)
from moe_autotune.errors import InputError
from moe_autotune.families.untuned import AS_IT_IS
from moe_autotune.formats.model_config import Model, read_model
from moe_autotune.offline.defaults import Limits
from moe_autotune.offline.installed import installed_engines
from moe_autotune.offline.server_command import cache_options, layout_note
from moe_autotune.policy.bans import measurements
from moe_autotune.policy.buckets import MOST_TOKENS, TOKEN_GRID, plan_buckets
from moe_autotune.policy.recorded import RecordedGroup
from moe_autotune.policy.traffic import traffic_of
from moe_autotune.quantization import is_tunable
from moe_autotune.records import DEFAULT_BACKEND, Decision, LayerShape, ModelName, Traffic
from moe_autotune.server import Deployment, Server
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache, Scope
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.next_start import NextStart

_ANY_SERVER = Limits(TOKEN_GRID[-1], (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)))
"""The limits where the engine and the GPU are not known. They are usual ones for a large GPU."""


@dataclass(frozen=True)
class Coverage:
    """What the cache holds for the model's layer group in one environment."""

    engine: str
    engine_version: str
    triton_version: str
    device: str
    shape: LayerShape
    """The shape as the engine built it."""
    decided: list[int]
    missing: list[int]
    """The buckets that a start in this environment would race."""
    latency_rows: int
    is_ours: bool = False
    """Whether this is the group of our kernels, and not the backend's."""


@dataclass(frozen=True)
class Plan:
    """What would be tuned for a model, and what the cache and the engines already have for it."""

    model: str
    shape: LayerShape
    tunable: bool
    """Whether weights of this kind can run on a kernel that is tuned."""
    buckets: list[int]
    """The buckets' token counts, in the order in which they would be raced."""
    observed: list[int]
    """The buckets that observed traffic calls for."""
    cached: list[Coverage]
    bundled: dict[str, list[Path]]
    """Each installed engine's own config files for this shape, on any device."""
    other_shapes: list[LayerShape] = dataclasses.field(default_factory=list)
    """The model's further kinds of MoE layer. All other fields are about `shape`."""
    outlook: Outlook | None = None
    """What the engine would do on the GPU, if a GPU was named."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """What is not known, or holds only for some engines."""
    left_alone: str = ""
    """This and the fields below need a server's command. Why the plugin would do nothing for it."""
    passed_over: list[str] = dataclasses.field(default_factory=list)
    """The server's flags that were not read."""
    is_backend_named: bool = False
    next_command: str = ""
    advice: list[str] = dataclasses.field(default_factory=list)
    """For each backend race in the cache that knows a faster backend, the flags to pass."""


def plan(
    model: str, tp: int, ep: int, max_tokens: int | None, settings: Settings, options: ServerOptions
) -> Plan:
    made = plan_model(read_model(model), tp, ep, max_tokens, settings, options)
    if min(tp, ep) > 1:
        made.notes.append(layout_note(tp, ep))
    if made.outlook is None or made.outlook.next_why:
        return made
    words, why = _next_step(made, made.outlook, max_tokens, settings, options.quantization)
    outlook = dataclasses.replace(made.outlook, next_command=shlex.join(words), next_why=why)
    return dataclasses.replace(made, outlook=outlook)


def _next_step(
    made: Plan, outlook: Outlook, max_tokens: int | None, settings: Settings, quantization: str
) -> tuple[list[str], str]:
    """Returns a command, and what it is for."""
    if is_finished(made, outlook):
        return [], "nothing is left to tune; start the server with MOE_AUTOTUNE=1 and this cache"
    flags = {"--tp": made.shape.tp_size, "--ep": made.shape.ep_size, "--quantization": quantization}
    given = [str(word) for pair in flags.items() if pair[1] not in ("", 1) for word in pair]
    arguments, kept = [made.model, "--engine", outlook.engine, *given], cache_options(settings)
    if outlook.backend is None:
        kept = kept[:2] if "--cache" in kept else []  # `doctor` takes no workload.
        why = "on that GPU, it shows the backend that the engine takes"
        return ["moe-autotune", "doctor", *arguments, *kept], why
    kept += ["--max-tokens", str(max_tokens)] if max_tokens else []
    why = "or start the server with MOE_AUTOTUNE=1, which tunes for a minute of its first starts"
    if not outlook.tuned:
        arguments += ["--moe-backend", "best"]
        why = "it times every backend that the engine accepts, and prints the flag for the fastest"
    return ["moe-autotune", "tune", *arguments, *kept], why


def plan_model(
    found: Model,
    tp: int,
    ep: int,
    max_tokens: int | None,
    settings: Settings,
    options: ServerOptions,
    with_flags: Callable[[Limits], Limits] = lambda usual: usual,
    deployment: Deployment | None = None,
) -> Plan:
    model, engine = found.name, engine_for(options)
    if engine:
        found = as_loaded(found, engine, options.quantization)
    shape, cache, notes = found.sharded(tp, ep), read_cache(settings.cache), list(found.doubts)
    outlook, limits, stock = None, None, None
    if engine:
        backend = deployment.backend if deployment else DEFAULT_BACKEND
        shape = check_layout(engine, shape, found, options.device, backend)
        if options.device:
            outlook, limits, stock = outlook_of(engine, found, shape, options)
    elif shape.num_experts % ep:
        notes.append("the ranks hold unequal numbers of experts, which not every engine allows")
    batch, graph_sizes = with_flags(limits or _ANY_SERVER)
    largest = batch if max_tokens is None else max_tokens
    if not 0 < largest <= MOST_TOKENS:
        raise InputError(f"--max-tokens must be from 1 to {MOST_TOKENS}")
    is_alike = alike_in(cache, model, shape)
    workload = settings.workload
    counted = [t for t in cache.read(Traffic) if is_alike(t.shape) and t.name == workload]
    seen = max(counted, key=lambda t: t.at).shape if counted else shape
    traffic = traffic_of(cache, seen, workload, time.time())
    first = plan_buckets(shape, traffic, graph_sizes, largest, stock or (lambda _: AS_IT_IS), [])
    start, server = NextStart(cache, settings), Server(capture_sizes=graph_sizes)
    scopes = sorted((scope for scope in cache.scopes(Decision) if is_alike(scope[1])), key=str)
    return Plan(
        model,
        shape,
        is_tunable(_fallback(shape.quantization)),
        [bucket.tokens for bucket in first],
        [bucket.tokens for bucket in first if traffic and bucket.share],
        [_coverage(start, scope, server, largest) for scope in scopes],
        {
            f"{e.name} {importlib.metadata.version(e.name)}": bundled_files(e, shape, found)
            for e in installed_engines()
        },
        [dataclasses.replace(other, tp_size=tp, ep_size=ep) for other in found.shapes[1:]],
        outlook,
        notes,
        advice=list(_advice(start, engine.name if engine else "", is_alike, deployment)),
    )


def _advice(
    start: NextStart,
    engine: str,
    is_alike: Callable[[LayerShape], bool],
    deployment: Deployment | None,
) -> Iterator[str]:
    for race in backend_races(start.cache):
        where, server = race[0].environment, deployment or Deployment(requests=race[0].requests)
        fits = engine in ("", where.engine) and is_alike(race[0].shape)
        if fits and (advice := advice_for(start, race, server)):
            yield f"in {where.engine} {where.engine_version} on {where.device}, {advice}"


def is_finished(made: Plan, outlook: Outlook) -> bool:
    """Whether the cache has every layer group of such a server, with nothing left to race."""
    here = outlook.engine, outlook.engine_version, outlook.device
    held = [c for c in made.cached if (c.engine, c.engine_version, c.device) == here]
    if outlook.own_kernels:
        is_whole = any(coverage.is_ours for coverage in held)
    else:
        is_whole = not outlook.tuned or any(not coverage.is_ours for coverage in held)
    return bool(held) and is_whole and not any(coverage.missing for coverage in held)


def alike_in(cache: Cache, model: str, shape: LayerShape) -> Callable[[LayerShape], bool]:
    """Returns a test for shapes that equal this one, but for what only an engine can tell."""
    served_as = {each.shape for each in cache.read(ModelName) if each.name == model}

    def is_alike(live: LayerShape) -> bool:
        details = ["dtype", "activation", "bias", "quant_block", "quant_detail", "fused_shared"]
        # A flag may quantize it, and a GPU without fp4 arithmetic runs fp4 weights on Marlin.
        if live in served_as or _fallback(shape.quantization) == live.quantization:
            details.append("quantization")
        return dataclasses.replace(live, **{n: getattr(shape, n) for n in details}) == shape

    return is_alike


def _fallback(kind: str) -> str:
    """Returns the kind that fp4 weights have with 16-bit activations. Other kinds are unchanged."""
    return next((f"w4a16_{fp4}" for fp4 in ("nvfp4", "mxfp4") if fp4 in kind), kind)


def _coverage(start: NextStart, scope: Scope, server: Server, largest: int) -> Coverage:
    group, where = RecordedGroup(start.cache, *scope), scope[0]
    group.max_tokens = min(largest, group.max_tokens)
    made = start.forecast(group, server=server)
    return Coverage(
        *(where.engine, where.engine_version, where.triton_version, where.device, group.shape),
        sorted(bucket.tokens for bucket in made.planned if bucket.tokens in made.decisions),
        sorted(bucket.tokens for bucket in made.to_race),
        sum(row.latency_ms is not None for row in measurements(start.cache, *scope)),
        where.is_ours,
    )

"""What a cache holds, as the lines that `show` prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from moe_autotune.backends.advice import flags_of
from moe_autotune.backends.forecast import backend_races, choice_for
from moe_autotune.backends.rule import Choice, Standing
from moe_autotune.commands import show
from moe_autotune.formats.sizes import Sizes
from moe_autotune.monitor.verdict import gain_text, label_with_id
from moe_autotune.policy.bans import count_latencies
from moe_autotune.records import (
    BANNED,
    INTERPRETER_NOTE,
    Ban,
    Decision,
    Environment,
    ImportedConfig,
    ImportedTraffic,
    LayerShape,
    ModelName,
    Rejection,
    TunedTactic,
)
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache, without_collection

if TYPE_CHECKING:
    from moe_autotune.warmup.next_start import NextStart

_BUSIEST = 12


@without_collection()
def listing(start: "NextStart") -> list[str]:
    cache = start.cache
    lines = [*_layer_groups(start), *_backend_races(start), *_traffic(start)]
    lines += _imports(cache)
    if set_aside := list(show.set_aside_lines(start)):
        lines += ["", "Set aside by the crash journal", *set_aside]
    return [f"Cache {start.settings.cache}", *(lines or ["It is empty."])]


def heading(cache: Cache, environment: Environment, shape: LayerShape) -> list[str]:
    """Returns the lines that name a layer group, after an empty one."""
    switches = "".join(f", with {switch}" for switch in environment.switches)
    return [
        "",
        f"{environment.engine} {environment.engine_version}, "
        f"Triton {environment.triton_version}, {environment.device}{switches}",
        layer_name(cache, shape),
    ]


def layer_name(cache: Cache, shape: LayerShape) -> str:
    """Returns the shape, after the names of the models that are known to have it."""
    models = ", ".join(model.name for model in cache.read(ModelName, shape=shape))
    return f"{models} [{shape}]".strip()


def _layer_groups(start: "NextStart") -> Iterator[str]:
    cache, rows = start.cache, count_latencies(start.cache)
    others = (scope for kind in (Decision, Rejection, TunedTactic) for scope in cache.scopes(kind))
    for scope in sorted({*rows, *others}, key=str):
        yield from heading(cache, *scope)
        yield from _decisions(show.decisions_of(start, *scope))
        for rejection in cache.read(Rejection, *scope):
            yield f"Rejected {label_with_id(rejection.candidate)}: {rejection.reason}"
        for ban in cache.read(Ban, *scope):
            yield f"Rejected {label_with_id(ban.candidate)}: {BANNED}"
        yield f"{rows.get(scope, 0)} latency rows"
        if tactics := cache.read(TunedTactic, *scope):
            yield f"{len(tactics)} FlashInfer tactics"
        if scope[0].interpreted:
            yield f"All {INTERPRETER_NOTE}."


def _decisions(decisions: list[tuple[Decision, bool]]) -> Iterator[str]:
    if decisions:
        yield " tokens   stock ms  winner ms   gain  winner's id and config"
    for d, is_served in sorted(decisions, key=lambda each: each[0].tokens):
        winner = "stock" if d.stock_won else label_with_id(d.winner)
        if d.workload != Settings.workload:
            winner += f" (workload {d.workload})"
        winner += ("" if is_served else " (not served)") + ("" if d.final else " (so far)")
        yield f"{d.tokens:>7} {d.stock_ms:>10.3f} {d.winner_ms:>10.3f} {gain_text(d):>6}  {winner}"


def _backend_races(start: "NextStart") -> Iterator[str]:
    cache, workload = start.cache, start.settings.workload
    for race in backend_races(cache):
        first, choice = race[0], choice_for(start, race)
        counts = f"1 to {choice.requests} tokens" if choice.requests else "all token counts"
        weights = f"the traffic of {workload!r}" if choice.has_traffic else f"{counts} alike"
        yield from heading(cache, first.environment, first.shape)
        yield f"Backend race of {show.date_of(first.at)}, with gains weighted by {weights}"
        width = max(len("backend"), *(len(curve.backend) for curve in race))
        yield f" {'backend':<{width}}    gain  extra MiB  outcome"
        for each in choice.standings:
            has_gain = each.gain is not None and not first.environment.interpreted
            gain = f"{each.gain:.2f}x" if has_gain else "n/a"
            outcome = _outcome(each, choice)
            yield f" {each.curve.backend:<{width}}  {gain:>6}  {each.growth_mib:>9.0f}  {outcome}"
        if first.environment.interpreted:
            yield f"All {INTERPRETER_NOTE}."


def _outcome(standing: Standing, choice: Choice) -> str:
    if standing is choice.chosen:
        return f"chosen; pass {' '.join(flags_of(choice)) or 'no flag'}"
    return f"not chosen: {standing.objection or f'{choice.chosen.curve.backend} is faster'}"


def _traffic(start: "NextStart") -> Iterator[str]:
    cache = start.cache
    for (shape, name), loads in show.traffic(start).items():
        if not loads:
            continue
        busiest = sorted(loads, key=lambda tokens: -loads[tokens].steps)[:_BUSIEST]
        total = sum(load.steps for load in loads.values())
        yield from ("", f"Traffic {name!r} on {layer_name(cache, shape)}")
        yield (
            f"The {len(busiest)} most frequent of {len(loads)} token counts; "
            "a step's weight halves every week"
        )
        yield " tokens        steps  % of steps"
        for tokens in busiest:
            steps = loads[tokens].steps
            yield f"{tokens:>7} {steps:>12.0f} {100 * steps / total:>11.1f}"


def _imports(cache: Cache) -> Iterator[str]:
    for record in cache.read(ImportedTraffic):
        counts = ", ".join(str(count.padded_tokens) for count in record.counts)
        sizes = Sizes(*(getattr(record, name) for name in Sizes._fields))
        yield from ("", f"Imported traffic {record.name!r} on {sizes}", f"Token counts: {counts}")
    if configs := cache.read(ImportedConfig):
        layers = {
            (c.device, c.quantization, c.local_experts, c.sharded_intermediate) for c in configs
        }
        yield from ("", f"{len(configs)} imported candidates for {len(layers)} layers and devices")

"""What the plugin would do for a model, told with no GPU and no engine."""

import dataclasses
import importlib.metadata
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.engine.description import EngineDescription
from moe_autotune.errors import InputError
from moe_autotune.formats.engine_config import NAME, layer_of
from moe_autotune.formats.model_config import read_model
from moe_autotune.kernels.untuned import AS_IT_IS
from moe_autotune.offline.installed import installed_engines
from moe_autotune.offline.next_start import served_next
from moe_autotune.policy.buckets import MOST_TOKENS, TOKEN_GRID, plan_buckets
from moe_autotune.policy.traffic import traffic_of
from moe_autotune.quantization import is_tunable
from moe_autotune.records import (
    Bucket,
    Candidate,
    Decision,
    LayerShape,
    Measurement,
    ModelName,
    Traffic,
)
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache

_GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
"""vLLM's default graph sizes. SGLang's differ only in counts that are near these."""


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


def plan(model: str, tp: int, ep: int, max_tokens: int | None, path: Path, workload: str) -> Plan:
    shape, cache = read_model(model).sharded(tp, ep), read_cache(path)
    largest = TOKEN_GRID[-1] if max_tokens is None else max_tokens
    if not 0 < largest <= MOST_TOKENS:
        raise InputError(f"--max-tokens must be from 1 to {MOST_TOKENS}")
    served_as = {each.shape for each in cache.read(ModelName) if each.name == model}

    def is_alike(live: LayerShape) -> bool:
        """Whether the shapes are equal, apart from what only an engine's own layer can tell."""
        details = ["dtype", "activation", "bias", "quant_block", "quant_detail", "fused_shared"]
        # A flag may quantize it, and a GPU without fp4 arithmetic runs fp4 weights on Marlin.
        on_marlin = _fallback(shape.quantization) == live.quantization
        details += ["quantization"] * (live in served_as or on_marlin)
        return dataclasses.replace(live, **{n: getattr(shape, n) for n in details}) == shape

    counted = [t for t in cache.read(Traffic) if is_alike(t.shape) and t.name == workload]
    seen = max(counted, key=lambda t: t.at).shape if counted else shape
    traffic = traffic_of(cache, seen, workload, time.time())

    def buckets(stock: Callable[[int], Candidate], decided: list[int]) -> list[Bucket]:
        return plan_buckets(shape, traffic, _GRAPH_SIZES, largest, stock, decided)

    first = buckets(lambda tokens: AS_IT_IS, [])
    return Plan(
        model,
        shape,
        is_tunable(_fallback(shape.quantization)),
        [bucket.tokens for bucket in first],
        [bucket.tokens for bucket in first if traffic and bucket.share],
        list(_coverage(cache, path, is_alike, workload, buckets)),
        {
            f"{e.name} {importlib.metadata.version(e.name)}": list(_bundled(e, shape))
            for e in installed_engines()
        },
    )


def _fallback(kind: str) -> str:
    """Returns the kind that fp4 weights have with 16-bit activations. Other kinds are unchanged."""
    return next((f"w4a16_{fp4}" for fp4 in ("nvfp4", "mxfp4") if fp4 in kind), kind)


def _coverage(
    cache: Cache,
    path: Path,
    is_alike: Callable[[LayerShape], bool],
    workload: str,
    buckets: Callable[[Callable[[int], Candidate], list[int]], list[Bucket]],
) -> Iterator[Coverage]:
    scopes = {(d.environment, d.shape) for d in cache.read(Decision) if is_alike(d.shape)}
    for where, live in sorted(scopes, key=str):
        served = served_next(cache, path, where, live, workload)
        decided = [tokens for tokens, d in served.decisions.items() if d.final]
        missing = sorted({b.tokens for b in buckets(served.rules.stock, decided)} - {*decided})
        rows = sum(m.latency_ms is not None for m in cache.read(Measurement, where, live))
        about = where.engine, where.engine_version, where.triton_version, where.device
        yield Coverage(*about, live, decided, missing, rows)


def _bundled(engine: EngineDescription, shape: LayerShape) -> Iterator[Path]:
    wanted = [(shape.quantization, *sizes) for sizes in engine.files.sizes_in_name(shape)]
    for folder in engine.config_folders():
        for path in sorted(folder.glob("E=*.json")):
            name = NAME.fullmatch(path.name)
            if name and not name["down"] and layer_of(name)[1:] in wanted:
                yield path

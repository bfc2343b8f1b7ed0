"""Where a warmup's examples, seeds and token counts come from."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import moe_autotune
from moe_autotune.families.base import Family
from moe_autotune.formats.bundled import read_folder
from moe_autotune.records import (
    Candidate,
    Decision,
    Environment,
    ImportedConfig,
    ImportedWorkload,
    LayerShape,
    Workload,
)
from moe_autotune.search.prior import Example, device_distance
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache
from moe_autotune.workload.traffic import Load, summarize

SHIPPED = Path(moe_autotune.__file__).parent / "shipped"
_MOST_SEEDS = 3


def gather_examples(
    environment: Environment, cache: Cache, config_folders: Sequence[Path]
) -> Iterator[Example]:
    """Winners from this cache, the shipped ones, imported files and the engine's own files."""
    for source in (cache, *map(read_cache, sorted(SHIPPED.glob("*.msgpack")))):
        for decision in source.read(Decision):
            if environment.interpreted or not decision.environment.interpreted:
                yield Example.from_decision(decision)
    yield from map(Example.from_import, cache.read(ImportedConfig))
    for folder in config_folders:
        yield from read_folder(folder)


def traffic_of(cache: Cache, shape: LayerShape, name: str) -> dict[int, Load]:
    imported = [w for w in cache.read(ImportedWorkload) if w.name == name and w.fits(shape)]
    counted = [w for w in cache.read(Workload, shape=shape) if w.name == name]
    return summarize([*counted, *imported], time.time())


class Imports:
    """The imported files that are for this very layer, on this generation of device."""

    def __init__(self, cache: Cache, environment: Environment, shape: LayerShape) -> None:
        experts = shape.local_experts, shape.local_experts + shape.fused_shared
        # SGLang names an int4 file by the packed width, and vLLM by the whole.
        packed = shape.sharded_intermediate // (2 if shape.quantization == "int4_wo" else 1)
        self.entries = [
            entry
            for entry in cache.read(ImportedConfig)
            if entry.local_experts in experts
            and entry.sharded_intermediate in (shape.sharded_intermediate, packed)
            and entry.quantization == shape.quantization
            and (not entry.device or device_distance(entry.device, environment.device) < 1)
        ]

    @property
    def latest(self) -> dict[Candidate, float]:
        """Each candidate, and when it came. Decisions from before that are raced again."""
        return {e.candidate: e.at for e in sorted(self.entries, key=lambda entry: entry.at)}

    def seeds(self, family: Family, tokens: int) -> list[Candidate]:
        """What the latest files would have the engine launch at this count."""
        files: dict[tuple[float, str], list[ImportedConfig]] = defaultdict(list)
        for entry in self.entries:
            files[entry.at, entry.device].append(entry)
        seeds = []
        for file in sorted(files, reverse=True)[:_MOST_SEEDS]:
            nearest = min(files[file], key=lambda entry: abs(entry.tokens - tokens)).candidate
            up, down = family.adapt(nearest.up), family.adapt(nearest.down)
            if up and down:
                seeds.append(Candidate(nearest.family, up, down))
        return seeds

"""Configs that have won elsewhere, from which a race draws its first candidates."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from moe_autotune import log
from moe_autotune.errors import describe
from moe_autotune.formats.engine_config import NAME, TOKENS, layer_of
from moe_autotune.kernels import triton_knobs
from moe_autotune.kernels.base import KernelFamily
from moe_autotune.records import (
    Candidate,
    Config,
    Decision,
    Environment,
    ImportedConfig,
    Knob,
    LayerShape,
)
from moe_autotune.search.prior import Example, device_distance
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache

SHIPPED = Path(__file__).parents[1] / "shipped"
_MOST_SEEDS = 3


def gather_examples(
    environment: Environment, cache: Cache, config_folders: Sequence[Path]
) -> Iterator[Example]:
    """Yields winners from this cache, the shipped caches, imported files and the engine's files."""
    for source in (cache, *map(read_cache, sorted(SHIPPED.glob("*.msgpack")))):
        for decision in source.read(Decision):
            if environment.interpreted or not decision.environment.interpreted:
                yield Example.from_decision(decision)
    yield from map(Example.from_import, cache.read(ImportedConfig))
    for folder in config_folders:
        yield from read_folder(folder)


class Imports:
    """The entries of imported config files that are for this shape and generation of device."""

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
        """Returns when each candidate was imported. Decisions from before that are raced again."""
        return {e.candidate: e.at for e in sorted(self.entries, key=lambda entry: entry.at)}

    def seeds(self, family: KernelFamily, tokens: int) -> list[Candidate]:
        """Returns what the latest imported files would have the engine launch at this count."""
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


def read_folder(folder: Path) -> Iterator[Example]:
    """Yields the entries of an engine's bundled files, and skips a file that cannot be read."""
    for path in sorted(folder.glob("E=*.json")):
        name = NAME.fullmatch(path.name)
        if name is None or name["down"]:
            continue
        try:
            table, layer = json.loads(path.read_bytes()), layer_of(name)
            if not isinstance(table, dict):
                raise ValueError("it does not map token counts to configs")
        except (OSError, ValueError) as error:
            log.warn_once(f"not using {path} as a source of candidates: {describe(error)}")
            continue
        for tokens, knobs in table.items():
            if TOKENS.fullmatch(tokens) and isinstance(knobs, dict):
                items = tuple(item for item in knobs.items() if isinstance(item[1], int | str))
                yield Example(*layer, int(tokens), _candidate(items))


# Thousands of entries share a few hundred configs, so each candidate is made once.
@functools.lru_cache(maxsize=4096)
def _candidate(knobs: tuple[tuple[str, Knob], ...]) -> Candidate:
    config = Config(dict(knobs))
    return Candidate(triton_knobs.NAME, config, config)

"""Configs that have won elsewhere, from which a race draws its first candidates."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from moe_autotune import log
from moe_autotune.errors import describe
from moe_autotune.families import triton_knobs
from moe_autotune.formats.engine_config import NAME, TOKENS, layer_of
from moe_autotune.records import (
    Candidate,
    Config,
    Decision,
    Environment,
    ImportedConfig,
    Knob,
)
from moe_autotune.search.prior import Example
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache

SHIPPED = Path(__file__).parents[1] / "shipped"


def gather_examples(
    environment: Environment, cache: Cache, config_folders: Sequence[Path]
) -> Iterator[Example]:
    """Yields winners from this cache, the shipped caches, imported files and the engine's files."""
    for source in (cache, *map(read_cache, sorted(SHIPPED.glob("*.msgpack")))):
        for decision in source.read(Decision):
            where = decision.environment
            if (environment.interpreted or not where.interpreted) and not where.is_ours:
                yield Example.from_decision(decision)
    yield from map(Example.from_import, cache.read(ImportedConfig))
    for folder in config_folders:
        yield from read_folder(folder)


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

"""Where the search's examples come from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import moe_autotune
from moe_autotune.formats.engine_config import read_folder
from moe_autotune.records import Decision, Environment
from moe_autotune.search.prior import Example
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache

SHIPPED = Path(moe_autotune.__file__).parent / "shipped"


def gather_examples(
    environment: Environment, cache: Cache, config_folders: Sequence[Path]
) -> Iterator[Example]:
    """Winners from this cache, from the shipped ones, and from the engine's own files."""
    for source in (cache, *map(read_cache, sorted(SHIPPED.glob("*.msgpack")))):
        for decision in source.read(Decision):
            if environment.interpreted or not decision.environment.interpreted:
                yield Example.from_decision(decision)
    for folder in config_folders:
        yield from read_folder(folder)

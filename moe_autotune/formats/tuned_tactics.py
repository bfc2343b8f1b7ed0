"""Converts between the JSON file of FlashInfer's tuner and the cache's records of its entries."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from moe_autotune.errors import CacheError
from moe_autotune.records import Environment, LayerShape, TunedTactic

_LIBRARIES = "_metadata"


def libraries_in(file: Mapping[str, Any]) -> str:
    return json.dumps(file[_LIBRARIES], sort_keys=True)


def is_moe(tactic: TunedTactic) -> bool:
    return "moe" in tactic.op.partition(",")[0].lower()


def as_records(
    file: Mapping[str, Any], environment: Environment, shape: LayerShape, at: float
) -> list[TunedTactic]:
    libraries = libraries_in(file)
    return [
        TunedTactic(environment, shape, libraries, op, json.dumps(tactic), at)
        for op, tactic in file.items()
        if not op.startswith("_")
    ]


def as_file(tactics: Sequence[TunedTactic]) -> bytes:
    """The tactics must have equal libraries. Of two for one op, the later is written."""
    try:
        entries = {t.op: json.loads(t.tactic) for t in sorted(tactics, key=lambda t: t.at)}
        file = {_LIBRARIES: json.loads(tactics[0].libraries), **dict(sorted(entries.items()))}
    except ValueError as error:
        raise CacheError(f"a tactic in the cache is not JSON: {error}") from None
    return f"{json.dumps(file, indent=2)}\n".encode()

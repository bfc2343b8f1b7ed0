"""What a backend race is stored under. Both parts are known before any layer is built."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any

_LAYER_FIELD = re.compile(
    r"expert|moe|intermediate|hidden_(size|act)|num_hidden_layers|top_?k|n_group|scoring|rout"
    r"|swiglu|quant|architectures"
)
_KERNEL_LIBRARY = re.compile(r"flashinfer|deep_?gemm|humming|^triton|^hpc")


def checkpoint_of(config: Any, text_config: Any, *options: object) -> str:
    """Returns a digest of what decides a model's MoE layers, or "" if it has none.

    The configs are Hugging Face's. `options` are the server's, such as its numbers of ranks.
    Fine-tunes of one model get the same digest, whatever their names and context lengths.
    """
    fields = [_layer_fields(vars(each)) for each in (config, text_config)]
    if not any(value and "expert" in name for name, value in fields[1].items()):
        return ""
    text = json.dumps([fields, options], sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def installed_libraries() -> str:
    """Returns the names and versions of the kernel libraries, without importing them.

    A library that an engine bundles has no version of its own, and changes only with the engine.
    """
    names = {re.sub(r"[-_.]+", "_", each.name or "").lower() for each in metadata.distributions()}
    found = sorted(filter(_KERNEL_LIBRARY.search, names))
    return ", ".join(f"{name} {metadata.version(name)}" for name in found)


def _layer_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if _LAYER_FIELD.search(name)}


def _plain(value: Any) -> object:
    return value.to_dict() if hasattr(value, "to_dict") else str(value)

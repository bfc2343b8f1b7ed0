"""What a backend race is stored under. Both parts are known before any layer is built."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NamedTuple

_LAYER_FIELD = re.compile(
    r"expert|moe|intermediate|hidden_(size|act)|num_hidden_layers|top_?k|n_group|scoring|rout"
    r"|swiglu|quant|architectures"
)
_TRAINING = re.compile(r"loss|output_router_logits|jitter|dropout|init")
_KERNEL_LIBRARY = re.compile(r"flashinfer|deep_?gemm|humming|^triton|^hpc")


class Checkpoint(NamedTuple):
    """Two digests of what decides a model's MoE layers. Neither has its name or context length."""

    whole: str
    """The key of a race, and the only digest that earlier releases know."""
    served: str
    """This one leaves out the options of training, in which a model's fine-tunes differ."""


def checkpoint_of(config: Any, text_config: Any, *options: object) -> Checkpoint | None:
    """Returns None for a model without MoE layers.

    The configs are Hugging Face's. `options` are the server's, such as its numbers of ranks.
    """
    whole = [_layer_fields(vars(each)) for each in (config, text_config)]
    if not any(value and "expert" in name for name, value in whole[1].items()):
        return None
    served = [{k: v for k, v in each.items() if not _TRAINING.search(k)} for each in whole]
    texts = (json.dumps([f, options], sort_keys=True, default=_plain) for f in (whole, served))
    return Checkpoint(*(hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts))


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

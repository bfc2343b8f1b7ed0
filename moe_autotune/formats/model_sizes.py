"""The sizes of a model's MoE layers, under the names that the model families give them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from moe_autotune.errors import InputError
from moe_autotune.formats.model_layers import Json
from moe_autotune.formats.text import quoted
from moe_autotune.records import LayerShape

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", "n_experts")
_TOPK = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_top_k", "moe_topk", "moe_k", "moe_router_topk", "n_experts_per_tok"),
)
_LATENT = ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size")
"""These are for experts that work in a narrower space than the rest of the model."""
_HIDDEN = (*_LATENT, "hidden_size", "d_model", "dim")
_OWN_WIDTH = (
    "moe_intermediate_size",
    "expert_intermediate_size",
    "expert_hidden_dim",
    "expert_ffn_hidden_size",
    "expert_inner_dim",
    "moe_expert_inner_dim",
)
_WIDTH = (*_OWN_WIDTH, "intermediate_size", "ffn_hidden_size")
"""Of each size's names, the first that is set holds."""
_SIZE_OF_EXPERTS = re.compile(
    r"(?!.*(share|router|group|mtp|vision))(?=.*(moe|expert)).*(size|dim|width)"
)

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
_FIXED_ACTIVATIONS = {"gpt_oss": "swigluoai", "ergo": "relu2", "nemotron4_text": "relu2"}
"""These model types have one activation function for their experts, whatever the config says."""


def shapes_of(path: Path, levels: Sequence[Json]) -> list[LayerShape]:
    """Returns each kind of layer with 16-bit weights, or nothing for a dense model.

    `levels` are a config and those nested in it, down to that of the language model.
    """
    levels = [*levels[:-1], _with_blocks(levels[-1])]
    text, experts = levels[-1], _setting(levels, *_EXPERTS)
    if not {"hidden_size", "model_type", "dim"} & text.keys() and experts is None:
        raise InputError(f"{path} is not a model's config.json: it has no model_type")
    has_topk = any(text.get(name) for name in _TOPK)
    is_off = text.get("enable_moe_block") is False or text.get("use_moe") is False
    if experts in (0, 1) or is_off:
        return []
    if not (experts or has_topk):
        if place := next(_places_of_experts(levels[0]), None):
            raise InputError(
                f"{path} has experts under {quoted(place)}, where we do not read them, so its "
                "layers are unknown; a server with MOE_AUTOTUNE=1 logs those that it finds"
            )
        return []

    kind = _setting(levels, "model_type")
    activation = str(
        _setting(levels, "mlp_hidden_act", "hidden_activation", "hidden_act") or "silu"
    )
    activation = _FIXED_ACTIVATIONS.get(str(kind)) or _ACTIVATIONS.get(activation, activation)
    dtype = "float16" if _setting(levels, "dtype", "torch_dtype") == "float16" else "bfloat16"
    # Zaya's `ffn_hidden_size` counts the gate's columns too.
    halved = kind == "zaya" and _setting(levels, *_WIDTH[:-1]) is None
    shapes = []
    for count, topk, hidden, width in _sizes(path, levels):
        if topk > count:
            raise InputError(f"{path} sends a token to more experts than it has; correct its top-k")
        sizes = count, topk, hidden, width // 2 if halved else width
        shapes.append(
            LayerShape(*sizes, dtype, activation, activation != "relu2", kind == "gpt_oss")
        )
    return shapes


def unread_sizes(levels: Sequence[Json]) -> list[str]:
    """Returns the settings that look like the experts' sizes, where a general size was taken."""
    if _setting(levels, *_OWN_WIDTH) is not None:
        return []
    given = (name for level in levels for name, value in level.items() if value)
    return [name for name in given if name not in _LATENT and _SIZE_OF_EXPERTS.fullmatch(name)]


def _with_blocks(config: Json) -> Json:
    """Nemotron Puzzle gives each layer sizes of its own. These become lists, one entry a layer."""
    given = config.get("block_configs")
    blocks = [
        block
        for block in (given if type(given) is list else ())
        if type(block) is dict and block.get("block_type") == "moe"
    ]
    return {**config} | {
        name: [block.get(name) or config.get(name) for block in blocks]
        for name in (*_EXPERTS, *_TOPK, *_HIDDEN, *_WIDTH)
        if any(block.get(name) for block in blocks)
    }


def _places_of_experts(config: Json) -> Iterator[str]:
    """Yields each setting at any depth that gives a number of experts, as `outer.inner.name`."""
    waiting = [("", config)]
    for prefix, level in waiting:
        for name, value in level.items():
            if type(value) is dict:
                waiting.append((f"{prefix}{name}.", value))
            elif name in _EXPERTS and type(value) is int and value > 1:
                yield prefix + name


def _setting(levels: Sequence[Json], *names: str) -> Any:
    """Returns the first of these settings that is set, innermost config first."""
    found = (level.get(name) for level in levels[::-1] for name in names)
    unset = (level.get(name) for level in levels[::-1] for name in names)
    return next(filter(None, found), next((value for value in unset if value is not None), None))


def _sizes(path: Path, levels: Sequence[Json]) -> list[tuple[int, ...]]:
    """Returns the distinct sets of sizes, the most frequent first.

    A size may be a list, with an entry for each layer or for each of text and images.
    """
    lists = [
        _values(path, names, _setting(levels, *names))
        for names in (_EXPERTS, _TOPK, _HIDDEN, _WIDTH)
    ]
    lists = [values[:1] if len(set(values)) == 1 else values for values in lists]
    if len({len(values) for values in lists} - {1}) > 1:
        raise InputError(f"{path} gives its layers' sizes in lists of unequal length; correct them")
    layers = itertools.islice(zip(*map(itertools.cycle, lists), strict=False), max(map(len, lists)))
    return [sizes for sizes, _ in Counter(layers).most_common()]


def _values(path: Path, names: tuple[str, ...], value: Any) -> list[int]:
    name = "hidden_size" if names is _HIDDEN else names[0]
    if value is None:
        raise InputError(f"{path} has no {name}, under any name; add it")
    values = value if isinstance(value, list) and value else [value]
    if not all(type(each) is int and 0 < each < 2**31 for each in values):
        raise InputError(f"{path} gives {quoted(value)} for {name}; make it a whole number above 0")
    return values

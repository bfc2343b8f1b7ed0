"""Which of a model's layers have experts, and how a quantization config names them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

Json = Mapping[str, Any]

_ROOTS = ("model.", "language_model.model.", "model.language_model.", "backbone.", "")
_BLOCKS = {
    "block_sparse_moe": r"mixtral|phimoe|granite|minimax|kimi_(linear|k3)",
    "feed_forward": r"llama4|lfm2|jamba",
    "mixer": r"nemotron",
    "moe": r"step|gemma",
    "ffn": r"deepseek_v4|dbrx",
    "mlp": r"",
}
"""The module that holds a layer's experts, with the model types that call it so."""
_PROJECTIONS = ("", ".0.down_proj", ".0.w2")
_MOST_LAYERS = 1024
_MARKS = ("hybrid_override_pattern", "layers_block_type", "mlp_layer_types", "moe_layer_freq")
"""The settings that may have a mark for each layer."""
_SPARSE = (1, "E", "moe", "sparse")


class Experts(NamedTuple):
    """The experts of one layer."""

    layer: int
    block: str

    def names(self, blocks: Iterable[str] = ()) -> list[str]:
        """Returns the names that checkpoints give this module, in this block or in `blocks`."""
        roots = (f"{root}layers.{self.layer}" for root in _ROOTS)
        return [f"{root}.{block}.experts" for root in roots for block in blocks or [self.block]]


def moe_layers(config: Json) -> list[Experts]:
    """Returns the layers that have experts. The others have a dense block of the same name."""
    kind = str(config.get("model_type"))
    block = next(block for block, kinds in _BLOCKS.items() if re.match(kinds, kind))
    return [Experts(layer, block) for layer in _indices(config) or [0]]


def _indices(config: Json) -> list[int]:
    for name in _MARKS:
        marks = config.get(name)
        if isinstance(marks, list | str) and any(mark in _SPARSE for mark in marks):
            return [layer for layer, mark in enumerate(marks[:_MOST_LAYERS]) if mark in _SPARSE]
    if listed := config.get("moe_layers") or config.get("moe_layers_enum"):
        return [int(layer) for layer in re.findall(r"\d{1,4}", str(listed))]

    def number(*names: str) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int), 0)

    first = number("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    step = number("decoder_sparse_step", "interleave_moe_layer_step") or 1
    every, dense = number("moe_layer_freq") or 1, config.get("mlp_only_layers") or ()
    layers = range(max(0, first), min(number("num_hidden_layers", "num_layers"), _MOST_LAYERS))
    return [n for n in layers if (n + 1) % step == 0 and n % every == 0 and n not in dense]


def naming(patterns: Iterable[str], *, parts: bool = False) -> Callable[[Experts], bool]:
    """Returns a test of whether any of a config's patterns means a layer's experts.

    A pattern is a module's name, a glob, or `re:` and a regular expression. It may name the experts
    or one expert's projection. With `parts`, any part of their name will do.
    """
    patterns = list(patterns)
    # A pattern that spells out the experts is tried on every block's name, which makes up for a
    # model type that is new. Any other might mean a dense block beside them.
    spelled = _matching([each for each in patterns if "experts" in each], parts)
    others = _matching([each for each in patterns if "experts" not in each], parts)
    return lambda experts: spelled(experts.names(_BLOCKS)) or others(experts.names())


def _matching(patterns: list[str], parts: bool) -> Callable[[list[str]], bool]:
    expressions = [re.compile(each[3:]) for each in patterns if each.startswith("re:")]
    patterns = [each for each in patterns if each and not each.startswith("re:")]
    if globs := [fnmatch.translate(each) for each in patterns if "*" in each]:
        expressions.append(re.compile("|".join(globs)))
    plain = {re.sub(r"(?<=\.experts)\..*", "", each) for each in patterns if "*" not in each}

    def matches(names: list[str]) -> bool:
        projections = [name + projection for name in names for projection in _PROJECTIONS]
        return (
            not plain.isdisjoint(names)
            or (parts and any(part in name for part in plain for name in names))
            or any(any(map(expression.match, projections)) for expression in expressions)
        )

    return matches

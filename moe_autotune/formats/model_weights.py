"""The kind of a model's expert weights, from its quantization config."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from moe_autotune.formats.model_layers import Experts, Json, naming
from moe_autotune.quantization import w8a8


class Weights(NamedTuple):
    """A kind of expert weights, with what else about them decides an engine's backend."""

    kind: str = ""
    """The common schema's `moe_dtype`, or empty for 16 bits."""
    block: int = 0
    """How many weights share a scale."""
    method: str = ""
    """The checkpoint's format: its `quant_method`, or `modelopt`."""
    static: bool = False
    """Whether the checkpoint holds the activations' scales."""
    symmetric: bool = True
    """Whether the weights have no zero points, and lie in their natural order."""
    is_known: bool = True
    """False for a method that we cannot read. `kind` is then the method's name."""
    per_channel: bool = False
    """Whether each output channel has a scale of its own."""
    reordered: bool = False
    """Whether the groups were formed in the order of the activations' sizes."""


_Rule = tuple[Callable[[Experts], bool], Weights]
"""A test of a layer, and the weights of the layers that pass it."""

_MODELOPT = {
    "FP8": Weights("fp8", static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Weights("fp8", per_channel=True),
    "FP8_PB_WO": Weights("fp8_block", 128),
    "FP8_BLOCK_SCALES": Weights("fp8_block", 128),
    "MXFP8": Weights("mxfp8", 32),
    "NVFP4": Weights("nvfp4", 16),
    "W4A16_NVFP4": Weights("w4a16_nvfp4", 16),
    "W4A8_AWQ": Weights("w4afp8", 128),
}
_FIXED = {
    "mxfp4": Weights("w4a16_mxfp4", 32),
    "gpt_oss_mxfp4": Weights("w4a16_mxfp4", 32),
    "mxfp8": Weights("mxfp8", 32),
    "w4afp8": Weights("w4afp8", 128),
    # This method has no form for experts, which are therefore loaded as they are.
    "fbgemm_fp8": Weights(),
}
_W8A8 = ("fp8", "deepseek_v4_fp8", "blockwise_int8", "w8a8_int8", "w8a8_fp8")
_GROUPED = re.compile(r"(auto_)?(awq|gptq)(_marlin)?|moe_wna16|auto-round|inc|")
_LEFT_OUT = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude", "exclude_modules")
_EXPERT_CLASSES = ("FusedMoE", "RoutedExperts", "Linear")


def weights_of(
    config: Json | None, expert_dtype: str | None, layers: Sequence[Experts]
) -> list[Weights]:
    """Returns the kinds of weights that these layers have, the most frequent first."""
    if not config:
        return [Weights()]
    algorithm = config.get("moe_quant_algo") or config.get("quant_algo")
    method = "modelopt" if algorithm else str(config.get("quant_method", "")).lower()
    method = method.replace("compressed_tensors", "compressed-tensors")
    left_out = [pattern for name in _LEFT_OUT for pattern in config.get(name) or ()]
    rules = [(naming(left_out, parts="awq" in method or method == "modelopt"), Weights())]
    if algorithm:
        rules += _modelopt(config, str(algorithm))
    elif "config_groups" in config:
        rules += _compressed_tensors(list(config["config_groups"].values()))
    elif method == "quark":
        rules += _quark(config)
    else:
        rules += _by_method(config, method, expert_dtype)
    found = (next((w for applies, w in rules if applies(layer)), Weights()) for layer in layers)
    return [w._replace(method=method) if w.kind else w for w, _ in Counter(found).most_common()]


def _every(layer: Experts) -> bool:
    return True


def _unknown(name: str) -> Weights:
    return Weights(name.lower() or "unknown", is_known=False)


def _by_method(config: Json, method: str, expert_dtype: str | None) -> list[_Rule]:
    stored = expert_dtype or config.get("store_dtype") or config.get("expert_dtype")
    # Such a checkpoint has fp4 experts, although its other weights are fp8.
    if stored in ("fp4", "mxfp4"):
        return [(_every, Weights("w4a8_mxfp4_mxfp8", 32))]
    if method in _FIXED:
        return [(_every, _FIXED[method])]
    if method in _W8A8:
        block = int((config.get("weight_block_size") or [0])[-1])
        kind = w8a8("int8" if "int8" in method else "fp8", block)
        static = config.get("activation_scheme") == "static"
        return [(_every, Weights(kind, block, static=static, per_channel=method[:4] == "w8a8"))]
    if not (_GROUPED.fullmatch(method) and (config.get("bits") or config.get("w_bit"))):
        return [(_every, _unknown(method))]
    # GPTQ gives some layers other settings by `+:` and a regular expression, and none by `-:`.
    rules: list[_Rule] = [
        (
            naming([f"re:{re.sub('^[+-]:', '', name)}"]),
            Weights() if name[:2] == "-:" else _grouped({**config, **own}),
        )
        for name, own in (config.get("dynamic") or {}).items()
    ]
    # AutoRound names them one by one.
    rules += _by_name(
        {n: _grouped({**config, **own}) for n, own in (config.get("extra_config") or {}).items()}
    )
    return [*rules, (_every, _grouped(config))]


def _by_name(weights: dict[str, Weights]) -> list[_Rule]:
    """Returns a rule for each distinct kind, as a config may list tens of thousands of names."""
    kinds = dict.fromkeys(weights.values())
    return [(naming(n for n, w in weights.items() if w == kind), kind) for kind in kinds]


def _grouped(config: Json) -> Weights:
    bits = int(config.get("bits") or config["w_bit"])
    if bits >= 16:
        return Weights()
    if (number := str(config.get("data_type", "int"))) != "int":
        return _auto_round_floats(config, number, bits)
    group = max(0, int(config.get("group_size") or config.get("q_group_size") or 0))
    reordered = bool(config.get("desc_act"))
    plain = config.get("sym", not config.get("zero_point")) and not reordered
    return Weights(f"int{bits}_wo", group, symmetric=bool(plain), reordered=reordered)


def _auto_round_floats(config: Json, number: str, bits: int) -> Weights:
    """AutoRound names a family of types, with or without its bits: `mx_fp` or `mx_fp4e2m1`."""
    size = config.get("group_size")
    if number in ("fp", "fp8") and bits == 8 and isinstance(size, list):
        return Weights("fp8_block", int(size[-1]))
    block = 32 if "mx_fp" in number else 16 if "nv_fp" in number else 0
    if not block or bits not in (4, 8):
        return _unknown(f"{number}{bits}")
    activation_bits = int(config.get("act_bits") or 16)
    return _of_numbers(f"fp{bits}", f"fp{activation_bits}" if activation_bits < 16 else "", block)


def _modelopt(config: Json, algorithm: str) -> list[_Rule]:
    def weights(name: str) -> Weights:
        return _MODELOPT.get(name.upper()) or _unknown(name)

    # Where a whole checkpoint has this algorithm, the engine builds its experts without blocks.
    if algorithm.upper() == "FP8_PB_WO":
        return [(_every, weights("FP8"))]
    if algorithm.upper() != "MIXED_PRECISION":
        return [(_every, weights(algorithm))]
    if not (layers := config.get("quantized_layers")):
        return [(_every, _unknown(algorithm))]
    return _by_name({name: weights(how["quant_algo"]) for name, how in layers.items()})


def _compressed_tensors(groups: list[Json]) -> list[_Rule]:
    """A group that names the experts holds before one that takes all modules of a class."""
    kinds = [(group.get("targets") or ["Linear"], _of_group(group)) for group in groups]
    rules: list[_Rule] = [(naming(targets), kind) for targets, kind in kinds]
    by_class = (kind for name in _EXPERT_CLASSES for targets, kind in kinds if name in targets)
    return [*rules, (_every, next(by_class, Weights()))]


def _of_group(group: Json) -> Weights:
    weights, activations = group["weights"], group.get("input_activations")
    if not weights:
        return Weights()

    def number(numbers: Json) -> str:
        return f"{'fp' if numbers.get('type') == 'float' else 'int'}{int(numbers['num_bits'])}"

    block = int(weights.get("group_size") or (weights.get("block_structure") or [0])[-1])
    made = _of_numbers(number(weights), number(activations) if activations else "", max(0, block))
    reordered = weights.get("actorder") in ("group", "dynamic")
    static = bool(activations and not activations.get("dynamic"))
    return made._replace(
        static=static,
        symmetric=bool(weights.get("symmetric", True)) and not reordered,
        per_channel=weights.get("strategy") == "channel",
        reordered=reordered,
    )


def _quark(config: Json) -> list[_Rule]:
    layers = config.get("layer_quant_config") or {}
    rules = _by_name({name: _of_quark(how) for name, how in layers.items()})
    return [*rules, (_every, _of_quark(config["global_quant_config"]))]


def _of_quark(how: Json) -> Weights:
    weights, activations = how.get("weight"), how.get("input_tensors")
    if not weights:
        return Weights()
    # A list means that the weights were quantized twice over.
    if isinstance(weights, list) or isinstance(activations, list):
        return _unknown("quark")

    def number(numbers: Json) -> str:
        return re.sub(r"^u|_e\dm\d$", "", numbers["dtype"])

    block = int(weights.get("group_size") or (weights.get("block_size") or [0])[-1])
    made = _of_numbers(number(weights), number(activations) if activations else "", max(0, block))
    static = bool(activations and not activations.get("is_dynamic"))
    return made._replace(static=static, per_channel=weights.get("qscheme") == "per_channel")


def _of_numbers(weights: str, activations: str, block: int) -> Weights:
    """Returns the kind for two number types. That of the activations is empty for 16 bits."""
    fp4 = "nvfp4" if block == 16 else "mxfp4"
    match weights, activations:
        case "fp4", "":
            return Weights(f"w4a16_{fp4}", block)
        case "fp4", "fp4":
            return Weights(fp4, block)
        case "fp4", "fp8":
            return Weights(f"w4a8_{fp4}_fp8", block)
        case "fp8", _ if block == 32:
            return Weights("mxfp8", block)
        case _, "" if re.fullmatch(r"fp8|int\d", weights):
            return Weights(f"{weights}_wo", block)
        case "int4", "fp8":
            return Weights("w4afp8", block)
        case "int4", "int8":
            return Weights("w4a8_int4_int8", block)
        case ("fp8", "fp8") | ("int8", "int8"):
            return Weights(w8a8(weights, block), block)
    return _unknown(f"{weights}_{activations}".strip("_"))

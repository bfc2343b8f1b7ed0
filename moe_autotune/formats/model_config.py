"""Reads the shape of a model's MoE layers from its Hugging Face `config.json`."""

import dataclasses
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_autotune.errors import InputError, describe
from moe_autotune.formats.model_weights import Json, weights_of
from moe_autotune.formats.text import MAX_NESTED_BYTES, decode, parse_json, quoted, read_bytes
from moe_autotune.records import LayerShape

_FIELDS = {
    "num_experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "topk": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
        *("top_k_experts", "moe_top_k", "moe_topk", "moe_k"),
    ),
    # The first two are for experts that work in a narrower, latent space.
    "hidden_size": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size"),
    "inter_size": ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size"),
}
"""The names that model families give each size. The first that is set holds."""
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_QUANTIZATION_FILE = "hf_quant_config.json"


@dataclass(frozen=True)
class Model:
    """A model's name, its config files and the shape of its MoE layers."""

    name: str
    config_file: Path
    shape: LayerShape
    """The shape on a single rank. It may differ in details from what an engine builds."""
    quantization_file: Path | None = None

    def sharded(self, tp: int, ep: int) -> LayerShape:
        """Returns the shape over tp x ep ranks. `tp` and `ep` are those of the MoE layers."""
        shape = self.shape
        for flag, ranks, size, what in (
            ("--tp", tp, shape.inter_size, "an expert's intermediate size"),
            ("--ep", ep, shape.num_experts, "the number of experts"),
        ):
            if ranks < 1 or size % ranks:
                fitting = ", ".join(str(n) for n in range(1, 17) if size % n == 0)
                raise InputError(f"{flag} {ranks} does not divide {what}, {size}; use {fitting}")
        return dataclasses.replace(shape, tp_size=tp, ep_size=ep)


def read_model(model: str) -> Model:
    """`model` is a `config.json`, a folder that has one, or a Hugging Face id."""
    path, quantization_path = _locate(model)
    levels = list(_levels(_read(path)))

    def setting(*names: str) -> Any:
        """Returns the first of these settings that is set, innermost config first."""
        found = (level.get(name) for level in levels[::-1] for name in names)
        return next((value for value in found if value is not None), None)

    text = levels[-1]
    experts = setting(*_FIELDS["num_experts"])
    if "hidden_size" not in text and "model_type" not in text and experts is None:
        raise InputError(f"{path} is not a model's config.json: it has no model_type")
    has_topk = any(text.get(name) for name in _FIELDS["topk"])
    if experts in (0, 1) or text.get("enable_moe_block") is False or not (experts or has_topk):
        raise InputError(f"{model} is a dense model, with no MoE layer to tune; serve it as it is")
    sizes = {field: _size(path, names, setting(*names)) for field, names in _FIELDS.items()}
    if sizes["topk"] > sizes["num_experts"]:
        raise InputError(f"{path} sends a token to more experts than it has; correct its top-k")

    activation = str(setting("mlp_hidden_act", "hidden_act", "hidden_activation") or "silu")
    is_gpt_oss = text.get("model_type") == "gpt_oss"
    beside = _read(quantization_path).get("quantization") if quantization_path else None
    try:
        kind, block = weights_of(setting("quantization_config") or beside, setting("expert_dtype"))
    except (AttributeError, TypeError, ValueError, LookupError):
        raise InputError(f"{path} has a malformed quantization_config; restore it") from None
    shape = LayerShape(
        **sizes,  # type: ignore[arg-type]
        dtype="float16" if setting("dtype", "torch_dtype") == "float16" else "bfloat16",
        activation="swigluoai" if is_gpt_oss else _ACTIVATIONS.get(activation, activation),
        gated=activation != "relu2",
        bias=is_gpt_oss,
        quantization=kind,
        quant_block=block,
    )
    return Model(model, path, shape, quantization_path)


def _read(path: Path) -> Json:
    return parse_json(path, decode(path, read_bytes(path, MAX_NESTED_BYTES)))


def _levels(config: Json) -> Iterator[Json]:
    yield config
    if inner := next((config[n] for n in _NESTED if isinstance(config.get(n), dict)), None):
        yield from _levels(inner)


def _size(path: Path, names: tuple[str, ...], value: Any) -> int:
    name = "hidden_size" if "hidden_size" in names else names[0]
    if value is None:
        raise InputError(f"{path} has no {name}, under any name; add it")
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        # Some models give the same size once for each layer.
        value = value[0]
    if type(value) is not int or not 0 < value < 2**31:
        raise InputError(f"{path} gives {quoted(value)} for {name}; make it a whole number above 0")
    return value


def _locate(model: str) -> tuple[Path, Path | None]:
    """Returns the paths of the config, and of ModelOpt's quantization file if there is one."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - unlike Path's, it never raises
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and _HUB_ID.fullmatch(model) and not model.endswith(".json"):
        return _download(model)
    if not path.exists():
        raise InputError(f"there is no {path}; give a config.json, its folder or a Hugging Face id")
    beside = path.with_name(path.name.removesuffix("config.json") + _QUANTIZATION_FILE)
    return path, beside if beside.is_file() else None


def _download(model: str) -> tuple[Path, Path | None]:
    from huggingface_hub import errors, hf_hub_download

    try:
        path = Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # noqa: BLE001 - the errors of its HTTP library pass through
        raise InputError(
            f"{model} is no folder here, and Hugging Face did not give its config.json "
            f"({describe(error)}); set HF_TOKEN if it is gated, or give the file"
        ) from None
    try:
        return path, Path(hf_hub_download(model, _QUANTIZATION_FILE))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError):
        return path, None

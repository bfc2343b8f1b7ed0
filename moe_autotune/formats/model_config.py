"""Reads the shape of a model's MoE layers from its Hugging Face `config.json`."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from moe_autotune.errors import InputError, describe
from moe_autotune.formats.model_layers import Json, moe_layers
from moe_autotune.formats.model_sizes import shapes_of, unread_sizes
from moe_autotune.formats.model_weights import Weights, weights_of
from moe_autotune.formats.text import read_object
from moe_autotune.records import LayerShape

_NESTED = ("text_config", "llm_config", "language_config", "thinker_config", "ffn_config", "moe")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_QUANTIZATION_FILE = "hf_quant_config.json"


@dataclass(frozen=True)
class Model:
    """A model's name, its config files and the shapes of its MoE layers."""

    name: str
    config_file: Path
    shapes: tuple[LayerShape, ...]
    """Each kind of MoE layer on a single rank. Details may differ from what an engine builds."""
    quantization_file: Path | None = None
    weights: Weights = dataclasses.field(default_factory=Weights)
    """The weights of the first kind of layer."""
    model_type: str = ""
    doubts: tuple[str, ...] = ()
    """Sentences that say what the config leaves unknown."""
    text_config: Json = dataclasses.field(default_factory=dict, compare=False)
    """The language model's own part of the config."""

    @property
    def shape(self) -> LayerShape:
        """The most frequent kind of layer, or that for text if images have their own."""
        return self.shapes[0]

    def sharded(self, tp: int, ep: int) -> LayerShape:
        """Returns the shape over tp x ep ranks. `tp` and `ep` are those of the MoE layers."""
        shape = self.shape
        if tp < 1 or shape.inter_size % tp:
            fitting = ", ".join(str(n) for n in range(1, 17) if shape.inter_size % n == 0)
            raise InputError(
                f"--tp {tp} does not divide an expert's intermediate size, {shape.inter_size}; "
                f"use {fitting}"
            )
        if not 0 < ep <= shape.num_experts:
            raise InputError(
                f"--ep {ep} does not divide the number of experts; use 1 to {shape.num_experts}"
            )
        return dataclasses.replace(shape, tp_size=tp, ep_size=ep)


@dataclass(frozen=True)
class Hub:
    """How a server gets a model from Hugging Face, beyond what this process's variables say."""

    revision: str = ""
    token: str = dataclasses.field(default="", repr=False)
    cache_dir: str = ""
    endpoint: str = ""
    local_files_only: bool = False

    @classmethod
    def of(cls, variables: Mapping[str, str], revision: str = "", token: str = "") -> "Hub":
        home = Path(os.path.expanduser(variables.get("HF_HOME", "")))  # noqa: PTH111
        has_home, saved = "HF_HOME" in variables, home / "token"
        token = token or variables.get("HF_TOKEN") or variables.get("HUGGING_FACE_HUB_TOKEN", "")
        return cls(
            revision,
            token or (saved.read_text().strip() if has_home and saved.is_file() else ""),
            variables.get("HF_HUB_CACHE") or (str(home / "hub") if has_home else ""),
            variables.get("HF_ENDPOINT", ""),
            variables.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"),
        )


def read_model(model: str, hub: Hub | None = None) -> Model:
    """`model` is a `config.json`, a folder that has one, or a Hugging Face id."""
    path, quantization_path = _locate(model, hub or Hub())
    levels = list(_levels(read_object(path)))
    shapes = shapes_of(path, levels)
    if not shapes:
        raise InputError(f"{model} is a dense model, with no MoE layer to tune; serve it as it is")
    # A setting of an inner config holds before that of an outer one.
    config = {name: value for level in levels for name, value in level.items() if value}
    beside = read_object(quantization_path) if quantization_path else {}
    stated = config.get("quantization_config") or config.get("compression_config")
    try:
        quantization = stated or beside.get("quantization")
        # ModelOpt may nest its settings in the config as it does in its own file.
        quantization = quantization and quantization.get("quantization", quantization)
        kinds = weights_of(quantization, config.get("expert_dtype"), moe_layers(config))
    except (AttributeError, TypeError, ValueError, LookupError, re.error):
        raise InputError(f"{path} has a malformed quantization_config; restore it") from None
    layers = dict.fromkeys(
        dataclasses.replace(shape, quantization=weights.kind, quant_block=weights.block)
        for shape in shapes
        for weights in kinds
    )
    doubts = [
        f"the quantization {weights.kind!r} is not one that we can read, so the experts' kind of "
        "weights is unknown"
        for weights in kinds
        if not weights.is_known
    ]
    if (config.get("dtype") or config.get("torch_dtype")) not in ("float16", "bfloat16"):
        doubts.append("the config names no 16-bit dtype, so the engine may take float16 instead")
    if unread := unread_sizes(levels):
        doubts.append(f"the config also sets {', '.join(unread)}, so the sizes may be wrong")
    kind = str(config.get("model_type", ""))
    return Model(
        model, path, tuple(layers), quantization_path, kinds[0], kind, tuple(doubts), levels[-1]
    )


def _levels(config: Json) -> Iterator[Json]:
    yield config
    nested = (config.get(name) for name in _NESTED)
    if inner := next((each for each in nested if each and type(each) is dict), None):
        yield from _levels(inner)


def _locate(model: str, hub: Hub) -> tuple[Path, Path | None]:
    """Returns the paths of the config, and of ModelOpt's quantization file if there is one."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - unlike Path's, it never raises
    if path.is_dir():
        path = _config_in(path)
    elif not path.exists() and _HUB_ID.fullmatch(model) and not model.endswith(".json"):
        return _download(model, hub)
    if not path.exists():
        raise InputError(f"there is no {path}; give a config.json, its folder or a Hugging Face id")
    beside = path.with_name(path.name.removesuffix("config.json") + _QUANTIZATION_FILE)
    return path, beside if beside.is_file() else None


def _config_in(folder: Path) -> Path:
    """Mistral's own checkpoints have `params.json` in place of `config.json`."""
    usual, mistral = folder / "config.json", folder / "params.json"
    return mistral if mistral.exists() and not usual.exists() else usual


def _download(model: str, hub: Hub) -> tuple[Path, Path | None]:
    from huggingface_hub import errors, hf_hub_download

    settings = {name: value for name, value in dataclasses.asdict(hub).items() if value}
    try:
        path = Path(hf_hub_download(model, "config.json", **settings))
    except Exception as error:  # noqa: BLE001 - the errors of its HTTP library pass through
        raise InputError(
            f"{model} is no folder here, and Hugging Face did not give its config.json "
            f"({describe(error)}); set HF_TOKEN if it is gated, or give the file"
        ) from None
    try:
        return path, Path(hf_hub_download(model, _QUANTIZATION_FILE, **settings))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError):
        return path, None

"""A config for each MoE architecture that the engine serves, and the layers that it builds of it.

A config is the defaults of the architecture's own config class. A model that brings its config
class along has none here, so its config is `COMMON` and the names that the engine's code reads.
"""

import contextlib
import functools
import importlib
import inspect
import json
import re
from unittest import mock

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from moe_autotune.engine.description import known_engines
from moe_autotune.offline.installed import building
from moe_autotune.offline.plugin import Target
from tests.engine.architecture_settings import (
    BESIDES,
    COMMON,
    LEFT_OUT,
    PARTICULAR,
    TYPES,
    UNSET,
    WITHOUT_CLASS,
    WITHOUT_OWN_EXPERTS,
    WRAPPERS,
)
from tests.engine.engine import NAME

ENGINE = known_engines()[NAME]
offline, symbols = (
    importlib.import_module(f"moe_autotune_{ENGINE.name}.offline"),
    importlib.import_module(f"moe_autotune_{ENGINE.name}.symbols"),
)

_NOT_TARGETS = r"NextN|MTP|Eagle|Draft|DFlash|DSpark|Assistant|^Transformers|^QuantMixtral"
"""Draft models, which `plan` does not read, and classes that no checkpoint names."""

if NAME == "vllm":
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.models import registry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY as OWN_CONFIGS

    SERVED = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
    MODULES = {name: registry.ModelRegistry.models[name].module_name for name in SERVED}
else:
    from sglang.srt.hf_transformers.common import _CONFIG_REGISTRY as OWN_CONFIGS
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.models.registry import ModelRegistry

    MODULES = {
        name: model.__module__
        for name, model in ModelRegistry.models.items()
        if not re.search(_NOT_TARGETS, name)
    }

_NOT_MOE = re.compile(
    r"Attention|Attn|MLA$|Rotary|Indexer|GatedDelta|Mamba|KDA"
    r"|Vision|Visual|Vi[tT]|Audio|Radio|Projector|Resampler|MultimodalEmbedder|PerceptionEncoder"
)
_OWN_CONFIG_CLASS = {"model_type": "own_code", "auto_map": {"AutoConfig": "own_code.Config"}}
_CODE = """
from transformers import CONFIG_MAPPING, PretrainedConfig
class Config(PretrainedConfig):
    model_type = "own_code"

    def __init__(self, **settings):
        for name, inner in list(settings.items()):
            if name.endswith("_config") and isinstance(inner, dict):
                kind = inner.get("model_type")
                made = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else PretrainedConfig
                settings[name] = made(**inner)
        if "llm_config" in settings:
            settings["text_config"] = settings["llm_config"]
        super().__init__(**settings)
"""


@functools.cache
def _source(module):
    path = ENGINE.installed_at().parent / module.replace(".", "/")
    files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
    return "".join(file.read_text() for file in files)


def _stem(name):
    return re.sub(r"[^a-z0-9]", "", re.sub(r"For[A-Z].*|Config$|Model$", "", name).lower())


@functools.cache
def _config_classes():
    """Returns the config classes by the stem of their own name, their type or an architecture."""
    types = {_stem(kind): kind for kind in CONFIG_MAPPING}
    for table in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        types |= {name: kind for kind, name in table.items()}
    return types | {
        _stem(n): kind for kind in OWN_CONFIGS for n in (kind, OWN_CONFIGS[kind].__name__)
    }


def _filled(config):
    def value(name, given):
        if isinstance(given, dict):
            return _filled(given)
        if name == "max_position_embeddings":
            return 2048
        return given or UNSET.get(name, given)

    filled = {name: value(name, given) for name, given in config.items()}
    if any("expert" in name for name in filled):
        filled |= {name: v for name, v in BESIDES.items() if filled.get(name) is None}
    return filled


def _merged(config, settings):
    """A setting that is itself a config adds to the one that is there."""
    inner = {
        name: _merged(config[name], given)
        for name, given in settings.items()
        if name.endswith("_config") and type(given) is dict and config.get(name)
    }
    return {name: v for name, v in (config | settings | inner).items() if v is not LEFT_OUT}


def config_of(architecture):
    """Returns None if the architecture has no experts."""
    own = {"architectures": [architecture], "dtype": "bfloat16"}
    config = _plain_config(architecture)
    if config is None or re.match(WITHOUT_OWN_EXPERTS, architecture):
        return None
    fitting = (each for pattern, each in PARTICULAR.items() if re.match(pattern, architecture))
    return functools.reduce(_merged, fitting, config | own)


def _plain_config(architecture):
    for pattern, (model_type, name, inner) in WRAPPERS.items():
        if re.match(pattern, architecture):
            outer = {"model_type": model_type} if model_type else _OWN_CONFIG_CLASS
            return outer | {name: config_of(inner)} if name else config_of(inner) | outer
    kinds = _config_classes() | TYPES
    kind = kinds.get(architecture) or kinds.get(_stem(architecture))
    # Transformers' class for ERNIE-VL has other names than the published checkpoints.
    if (kind in OWN_CONFIGS or kind in CONFIG_MAPPING) and not architecture.startswith(
        "Ernie4_5_VL"
    ):
        made = OWN_CONFIGS[kind] if kind in OWN_CONFIGS else CONFIG_MAPPING[kind]
        with contextlib.suppress(Exception):  # some classes have no defaults
            text = made().to_json_string(use_diff=False)
            if "expert" in text:
                return _filled(json.loads(text))
            if "hidden_size" in text:
                return None
    if not re.search("Mo[eE]", architecture) and not re.search(
        r"Mo[eE](Factory)?\(|moe_impl_class\(|Mo[eE]ForCausalLM\b|\(Deepseek",
        _source(MODULES[architecture]),
    ):
        return None
    sizes = next(sizes for name, sizes in WITHOUT_CLASS.items() if re.match(name, architecture))
    return BESIDES | COMMON | sizes | _OWN_CONFIG_CLASS


def write(config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own_code.py").write_text(_CODE)
    return folder


def load(architecture):
    """Import the model's code here, or vLLM would start a process to inspect it."""
    if NAME == "vllm":
        models = registry.ModelRegistry
        model = models.models[architecture].load_model_cls()
        models.register_model(architecture, model)
        # Several models import this as they are built, too late for `leave_out_all_but_moe`.
        importlib.import_module("vllm.model_executor.models.deepseek_v2")
        # A model may look up its image token as it is built, and these configs have no tokenizer.
        for kind in model.__mro__[:-1]:
            inspect.getmodule(kind).cached_tokenizer_from_config = mock.MagicMock()


class _Enough(BaseException):
    pass


def leave_out_all_but_moe():
    """Attention and image encoders need GPU libraries, and have no say in the MoE layers."""

    def hollow(self, *args, **kwargs):
        torch.nn.Module.__init__(self)

    kinds, seen = [torch.nn.Module], set()
    while kinds:
        new = set(type.__subclasses__(kinds.pop())) - seen
        seen |= new
        kinds += new
    for kind in seen:
        # These methods build image encoders from other libraries' classes.
        for name in ("_init_vision_module", "_init_vision_model", "_init_mlp1"):
            if name in vars(kind):
                setattr(kind, name, mock.MagicMock())
        if (
            _NOT_MOE.search(kind.__name__)
            and not re.search("For[A-Z]|Decoder|Mo[eE]$", kind.__name__)
            and kind.__module__.startswith(NAME)
        ):
            kind.__init__ = hollow
            kind.__getattr__ = lambda self, name: (
                False if name.startswith("defer") else mock.MagicMock()
            )
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock()


def first_layers(folder, plain, count=2):
    """Returns the shapes of the first MoE layers that the engine makes. Needs a process of its own.

    They get no weights, and the rest of the model need not be one that runs without a GPU. `plain`
    is a model whose options SGLang takes, as it refuses many on a CPU for their attention alone.
    """
    shapes = []

    def note(shape):
        shapes.append(shape)
        if len(shapes) == count:
            raise _Enough

    if NAME == "vllm":
        finish = FusedMoEConfig.__post_init__

        def finish_and_note(config):
            try:
                finish(config)
            finally:
                note(
                    importlib.import_module(f"moe_autotune_{ENGINE.name}.layer").shape_of(
                        config, None
                    )
                )

        FusedMoEConfig.__post_init__ = finish_and_note
    else:
        construct = symbols.FusedMoE.__init__

        @functools.wraps(construct)
        def construct_and_note(layer, *args, **kwargs):
            construct(layer, *args, **kwargs)
            note(
                importlib.import_module(f"moe_autotune_{ENGINE.name}.discovery").shape_of(
                    layer, None, 0
                )
            )

        symbols.FusedMoE.__init__ = construct_and_note
        build, path = offline._hollow_model, str(folder)
        offline._hollow_model = lambda _, device: build(
            symbols.ModelConfig(path, trust_remote_code=True), device
        )
        folder = plain

    leave_out_all_but_moe()
    offline.load_some = mock.Mock(side_effect=_Enough)
    target = Target(str(folder), 1, 1, "", "auto", trust_remote_code=True)
    try:
        with offline.build(target, torch.device("cpu"), 8):
            pass
    except (_Enough, Exception) as error:
        if not shapes and not isinstance(error, _Enough):
            raise
    return shapes


SMALL = COMMON | {
    **{"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16"},
    **{"num_hidden_layers": 2, "hidden_size": 256, "num_experts": 4, "moe_intermediate_size": 256},
}


def built_groups(model, quantization="", max_tokens=8):
    """Returns the layer groups of a small model with its weights. Needs a process of its own."""
    leave_out_all_but_moe()
    construct = LinearBase.__init__

    def unquantized(*args, **kwargs):
        """The router's quantized GEMM would need a GPU."""
        given = inspect.signature(construct).bind(*args, **kwargs).arguments
        construct(**given | {"quant_config": None})

    LinearBase.__init__ = unquantized
    target = Target(model.name, 1, 1, quantization, "auto", trust_remote_code=False)
    with building(ENGINE, model, target, torch.device("cpu"), max_tokens) as built:
        return built.groups

"""A config for each MoE architecture that the engine serves, and the layers that it builds of it.

A config is the defaults of the architecture's own config class. A model that brings its config
class along has none here, so its config is `COMMON` and the names that the engine's code reads.
"""

import contextlib
import functools
import inspect
import json
import re
from unittest import mock

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from moe_autotune.engine.description import known_engines
from moe_autotune.offline.installed import Target, building
from tests.engine.engine import NAME

ENGINE = known_engines()[NAME]
offline, symbols = ENGINE.module("offline"), ENGINE.module("symbols")

_NOT_TARGETS = r"NextN|MTP|Eagle|Draft|DFlash|DSpark|Assistant|^Transformers"
"""Draft models, which `plan` does not read, and wrappers that are no model's architecture."""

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

COMMON = {
    **{"hidden_size": 512, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 1024},
    **{"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64, "hidden_act": "silu"},
    **{"rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "tie_word_embeddings": False},
    **{"first_k_dense_replace": 0, "moe_layer_freq": 1, "norm_topk_prob": True, "use_bias": False},
    **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "use_qkv_bias": False},
    **{"n_shared_experts": 0, "num_shared_experts": 0, "attention_bias": False, "pad_token_id": 0},
    **{"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "rope_theta": 1e4},
    **{"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64},
    **{"v_head_dim": 64, "embedding_dropout": 0.0, "num_experts_per_tok": 3},
}
ROUTED = {"n_routed_experts": 24, "moe_intermediate_size": 384}
NUMBERED = {"num_experts": 24, "moe_intermediate_size": 384}
LOCAL = {"num_local_experts": 24}
WITHOUT_CLASS = {
    r"Deepseek|Pangu|Mistral|MiMo|Glm|Dots|Ernie55|MiniCPM|Unlimited": ROUTED,
    r"Phi|Grok|MiniMax|Granite": LOCAL,
    r"": NUMBERED,
}
"""The names of the sizes, by the first pattern that fits an architecture."""
UNSET = {
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), 24),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "top_k_experts"), 3),
    **{"moe_intermediate_size": 384, "enable_moe_block": True, "moe_topk": 3},
}
"""Values for the sizes that a config class has, but leaves empty."""
BESIDES = {
    **{
        n: v
        for n, v in COMMON.items()
        if not re.search("expert|^(hidden|intermediate)_size|rope_p", n)
    },
    **{"first_k_dense_replace": 1, "score_func": "sigmoid", "route_norm": True, "n_groups": 1},
    **{
        "full_attention_interval": 4,
        "layer_group_size": 4,
        "decoder_sparse_step": 1,
        "rotary_dim": 64,
    },
    **{"sliding_window": 128, "use_moe_router_bias": True, "use_embed_norm": False, "mhc": False},
    **{
        "kda_allow_negative_eigenvalues": False,
        "no_kda_lora": True,
        "hybrid_override_pattern": "EE",
    },
    **{"hybrid_layer_pattern": [0] * 128, "output_gate_type": "silu", "moe_layer_start_index": 1},
    **{"moe_shared_expert_intermediate_size": 384, "mla_use_nope": True, "mova_num_experts": 0},
    **{"mla_scale_q_lora": False, "mla_scale_kv_lora": False, "scoring_func": "sigmoid"},
    **{"layernorm_epsilon": 1e-6, "use_qk_norm": False, "index_head_dim": 128, "index_topk": 128},
    **{
        "topk_method": "noaux_tc",
        "local_layer_ids": [],
        "router_score_function": "sigmoid",
        "index_n_heads": 8,
        "swiglu_alpha": 1.7,
        "swiglu_limit": 7.0,
    },
}
"""Settings of published checkpoints that the engines' code needs and some config classes lack."""
_ALL_FULL = ["full_attention"] * 128
PARTICULAR = {
    r"HYV3": {"expert_hidden_dim": 1536},
    r"MiMoV2|MiniMaxM3": {"moe_layer_freq": [1] * 128},
    r"MiniMaxM3SparseForCausalLM|Lfm2|Step3p5|Step5ForCausalLM": {
        "num_hidden_layers": 4,
        "layer_types": _ALL_FULL[:4],
    },
    r"Step3Text|Step3p5": {"moe_layers_enum": "1,2,3"},
    r"ExaoneMo": {"is_moe_layer": [True] * 128},
    r"Longcat": {
        "zero_expert_type": "identity",
        "n_routed_experts": 24,
        "rope_scaling": {"rope_type": "default", "rope_theta": 1e4},
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    r"Xllm|K2Horizon": {"sliding_window": None},
    r"NemotronHForCausalLM": {"layers_block_type": None, "num_hidden_layers": 2},
    r"HunYuanMoE": {"num_experts": 24, "moe_topk": [3] * 32, "moe_intermediate_size": [384] * 32},
    r"Step3p5": {
        "swiglu_limits": [0] * 4,
        "swiglu_limits_shared": [0] * 4,
        "mlp_layer_types": None,
        "partial_rotary_factors": [1.0] * 4,
        "rope_theta": [1e4] * 4,
        "need_fp32_gate": True,
        "norm_expert_weight": True,
        "use_head_wise_attn_gate": False,
        "yarn_only_types": [],
        "moe_router_scaling_factor": 1.0,
    },
    r"DeepseekV4ForCausalLM|Ernie5": {"compress_ratios": [0] * 128},
    r"KimiK3Linear": {"attn_res_block_size": None},
    r"Ernie4_5_VL": {
        **{
            "moe_num_experts": [24, 24],
            "moe_intermediate_size": [384, 128],
            "moe_k": 3,
            "num_experts": None,
            "num_experts_per_tok": None,
        },
        **{"moe_layer_start_index": [0, 0], "moe_layer_end_index": [3, 3], "moe_layer_interval": 1},
        **{
            "pixel_hidden_size": 1280,
            "im_patch_id": 1,
            "moe_num_shared_experts": 0,
            "vision_config": {},
            "spatial_conv_size": 2,
            "temporal_conv_size": 2,
        },
    },
    r"Alice": {
        "router_bias_correction": True,
        "block_attn_res_block_size": 2,
        "layer_types": _ALL_FULL[:4],
        "shared_expert_intermediate_size": 384,
    },
    r"K2Horizon": {
        "rope_head_dim": 64,
        "query_key_norm": False,
        "attention_gate_func": None,
        "layernorm_num_groups": 1,
        "mlp_only_layers": [],
        "moe_gate_bias": False,
        "router_scaling_factor": 1.0,
        "router_score_func": "softmax",
        "mova_num_experts_per_tok": 0,
    },
    r"Inkling(ForCausal)": {
        "gate_activation": "sigmoid",
        "norm_after_topk": True,
        "use_gate_bias": False,
        "use_global_scale": False,
    },
    r"KimiLinear": {
        "mla_use_nope": True,
        "linear_attn_config": {"kda_layers": [], "full_attn_layers": [1, 2, 3, 4]},
        "num_hidden_layers": 4,
    },
}
"""The same for single architectures, by a pattern of their names."""
_NOT_MOE = re.compile(
    r"Attention|Attn|MLA$|Vision|Visual|Audio|Rotary|Indexer|GatedDelta|Mamba|KDA|Projector|Resampler"
)
_CODE = """
from transformers import PretrainedConfig
class Config(PretrainedConfig):
    model_type = "own_code"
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


def config_of(architecture):
    """Returns None if the architecture has no experts."""
    own = {"architectures": [architecture], "dtype": "bfloat16"}
    for pattern, settings in PARTICULAR.items():
        own |= settings if re.match(pattern, architecture) else {}
    kind = _config_classes().get(architecture) or _config_classes().get(_stem(architecture))
    # Transformers' class for ERNIE-VL has other names than the published checkpoints.
    if kind and not architecture.startswith("Ernie4_5_VL"):
        made = OWN_CONFIGS[kind] if kind in OWN_CONFIGS else CONFIG_MAPPING[kind]
        with contextlib.suppress(Exception):  # some classes have no defaults
            text = made().to_json_string(use_diff=False)
            if "expert" in text:
                return _filled(json.loads(text)) | own
            if "hidden_size" in text:
                return None
    if not re.search("Mo[eE]", architecture) and not re.search(
        r"FusedMoE(Factory)?\(|moe_impl_class\(|Mo[eE]ForCausalLM\b|\(Deepseek",
        _source(MODULES[architecture]),
    ):
        return None
    sizes = next(sizes for name, sizes in WITHOUT_CLASS.items() if re.match(name, architecture))
    code = {"model_type": "own_code", "auto_map": {"AutoConfig": "own_code.Config"}}
    return BESIDES | COMMON | sizes | code | own


def write(config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own_code.py").write_text(_CODE)
    return folder


def load(architecture):
    """Import the model's code here, or vLLM would start a process to inspect it."""
    if NAME == "vllm":
        models = registry.ModelRegistry
        models.register_model(architecture, models.models[architecture].load_model_cls())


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
                note(ENGINE.module("layer").shape_of(config, None))

        FusedMoEConfig.__post_init__ = finish_and_note
    else:
        construct = symbols.FusedMoE.__init__

        @functools.wraps(construct)
        def construct_and_note(layer, *args, **kwargs):
            construct(layer, *args, **kwargs)
            note(ENGINE.module("discovery").shape_of(layer, None, 0))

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

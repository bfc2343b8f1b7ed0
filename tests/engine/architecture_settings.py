"""What `architectures.py` adds to a config class's defaults, so that the engine accepts them."""

import re

from tests.engine.engine import NAME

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
    r"Deepseek|Xing|Pangu|Mistral|MiMo|Glm|Dots|Ernie55|MiniCPM|Unlimited": ROUTED,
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
LEFT_OUT = object()
"""This value takes a setting out of a config."""

_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_IMAGES = {"hidden_size": 64, "out_hidden_size": 512, "rms_norm_eps": 1e-6, "width": 64}
_IMAGES |= {"image_size": 28, "patch_size": 14, "num_attention_heads": 1, "output_dim": 64}
_IMAGES |= {"swiglu_limit": 7.0}
_INKLING = {"gate_activation": "sigmoid", "norm_after_topk": True}
_INKLING |= {"use_gate_bias": False, "use_global_scale": False}
_LOOP = {"num_passes": 2, "core_start": 6, "core_end": 12, "gate_rank": 8, "is_varloop": False}
_STEP = _FOUR_LAYERS | {
    **{"moe_layers_enum": "1,2,3", "swiglu_limits": [0] * 4, "swiglu_limits_shared": [0] * 4},
    **{"mlp_layer_types": None, "partial_rotary_factors": [1.0] * 4, "rope_theta": [1e4] * 4},
    **{"need_fp32_gate": True, "norm_expert_weight": True, "use_head_wise_attn_gate": False},
    **{"yarn_only_types": [], "moe_router_scaling_factor": 1.0},
}
_STEP5 = _STEP | {"use_moe": True, "sparse_config": {"enabled": False}}
_STEP5 |= {"use_moe_router_bias": True, "moe_layer_list": LEFT_OUT}

PARTICULAR = {
    r"Alice": _FOUR_LAYERS
    | {
        **{"router_bias_correction": True, "block_attn_res_block_size": 2},
        "shared_expert_intermediate_size": 384,
    },
    r"DeepseekForCausal": {"model_type": "deepseek"},
    r"Deepseek(VL|OCR)|UnlimitedOCR": {"tile_tag": "2D"},
    r"DeepseekOCR": {"language_config": {"use_mla": False, "topk_method": "greedy"}},
    r"DeepseekV4": {"compress_ratios": [0] * 128},
    r"DeepseekV4ForCond": {"vision_n_layers": 0},
    r"DeepseekV41": {"model_type": "deepseek_v41"},
    r"DeepseekV41|Xing4": {"hc_eps": 1e-6, "hc_mult": 1, "hc_sinkhorn_iters": 1},
    r"Lfm2": _FOUR_LAYERS,
    r"DotsVLM": COMMON | ROUTED | {"language_config": LEFT_OUT},
    r"Ergo": {
        **{"first_dense_intermediate_size": 64, "shared_intermediate_size": 64},
        "moe_routed_scaling_factor": 1.0,
    },
    r"Ernie4_5_VL": {
        **{"moe_num_experts": [24, 24], "moe_intermediate_size": [384, 128], "moe_k": 3},
        **{"num_experts": None, "num_experts_per_tok": None, "moe_num_shared_experts": 0},
        **{"moe_layer_start_index": [0, 0], "moe_layer_end_index": [3, 3], "moe_layer_interval": 1},
        **{"pixel_hidden_size": 1280, "im_patch_id": 1, "vision_config": {}},
        **{"spatial_conv_size": 2, "temporal_conv_size": 2},
    },
    r"ExaoneMo": {"is_moe_layer": [True] * 128},
    r"Gemma4ForCond|InternS[12](For|Pro|Mobius)|Glm5NextForCond": {"vision_config": _IMAGES},
    r"Glm5Next": {
        "text_config": {
            **{"index_topk_freq": 1, "index_skip_topk_offset": 1, "num_key_value_heads": 64},
            "architectures": ["Glm5NextForConditionalGeneration"],
        }
    },
    r"HunYuanMoE": {"num_experts": 24, "moe_topk": [3] * 32, "moe_intermediate_size": [384] * 32},
    r"HYV3": {"expert_hidden_dim": 1536},
    r"InklingForCausal": _INKLING,
    r"InklingForCond": {"text_config": _INKLING},
    r"Inkling2Loop": {"model_type": "inkling2_loop", "text_config": {"loop_config": _LOOP}},
    r"InternS1For": {
        **{"downsample_ratio": 0.5, "vision_feature_layer": -1},
        "vision_config": {"image_size": [28, 28], "patch_size": [14, 14]},
    },
    r"InternS1Pro": {"text_config": {"rope_parameters": _ROPE | {"fope_init_factor": 0.5}}},
    r"InternS2MobiusForCond": {
        **{"image_token_id": 1, "video_token_id": 2},
        "text_config": {"num_blocks": 2},
    },
    r"K2Horizon": {
        **{"rope_head_dim": 64, "query_key_norm": False, "attention_gate_func": None},
        **{"layernorm_num_groups": 1, "mlp_only_layers": [], "moe_gate_bias": False},
        **{"router_scaling_factor": 1.0, "router_score_func": "softmax"},
        "mova_num_experts_per_tok": 0,
    },
    r"K2Horizon|Xllm": {"sliding_window": None},
    r"KimiK25": {"text_config": {"architectures": ["DeepseekV3ForCausalLM"]}},
    r"KimiK31?ForCond": {"text_config": {"mla_use_nope": True}},
    r"Kimi(K3)?Linear": {
        **{"mla_use_nope": True, "num_hidden_layers": 4},
        "linear_attn_config": {"kda_layers": [], "full_attn_layers": [1, 2, 3, 4]},
    },
    r"KimiK3Linear": {"attn_res_block_size": None},
    r"Longcat": {
        **{"zero_expert_type": "identity", "n_routed_experts": 24},
        **{"rope_scaling": _ROPE, "rope_parameters": _ROPE},
    },
    r"MiMoV2|MiniMaxM3": {"moe_layer_freq": [1] * 128},
    r"MiniCPMForCausal": {
        **{"model_type": "minicpm", "num_experts": 24},
        **{"scale_depth": 1, "scale_emb": 1, "dim_model_base": 64},
    },
    r"MiniMaxM3SparseForCausalLM": _FOUR_LAYERS | {"mlp_layer_types": ["sparse"] * 4},
    r"MistralLarge4": {"index_kv_dtype": "fp8"},
    r"Moondream3|HfMoondream": {
        **{"model_type": "moondream3", "text_config": LEFT_OUT, "vision_config": LEFT_OUT},
    },
    r"NemotronHForCausalLM": {"layers_block_type": None, "num_hidden_layers": 2},
    r"NemotronHPuzzle": {
        "block_configs": [
            {"block_type": "moe", "n_routed_experts": 24, "moe_intermediate_size": 384},
            {"block_type": "moe", "n_routed_experts": 12, "num_experts_per_tok": 3},
        ],
    },
    r"NemotronH_": {
        **{"force_image_size": 512, "patch_size": 16, "template": "", "downsample_ratio": 0.5},
        **{"ps_version": "v2", "image_tag_type": "internvl", "video_temporal_patch_size": 2},
        "vision_config": {
            "args": {"model": "vit_huge_patch16_224"},
            "video_temporal_patch_size": 2,
        },
    },
    r"Step3Text": {"moe_layers_enum": "1,2,3"},
    r"Step3VL": {
        "text_config": {"architectures": ["Step3TextForCausalLM"], "moe_layers_enum": "1,2"}
    },
    r"Step3p5": _STEP,
    r"Step3p7": {
        "text_config": _STEP | {"architectures": ["Step3p5ForCausalLM"]},
        "vision_config": _IMAGES,
    },
    r"Step5ForCausal": _STEP5,
    r"Step5ForCond": {"text_config": _STEP5 | {"architectures": ["Step5ForCausalLM"]}},
    r"UnlimitedOCRFor": {"language_config": {"model_type": "unlimited_language"}},
    r"Xverse": {"model_type": "xverse", "moe_top_k": 3},
    r"Zaya": {"hybrid_layer_pattern": LEFT_OUT},
}
"""The same for single architectures, by a pattern of their names. Each that fits is applied."""
WRAPPERS = {
    r"Deepseek(VL|OCR)": ("deepseek_vl_v2", "language_config", "DeepseekV2ForCausalLM"),
    r"UnlimitedOCRFor": ("unlimited-ocr", "language_config", "DeepseekV2ForCausalLM"),
    r"InternS1(Pro)?For": ("", "text_config", "Qwen3MoeForCausalLM"),
    r"NemotronH_(Nano|Super)": (
        "NemotronH_Nano_VL_V2" if NAME == "sglang" else "",
        "llm_config",
        "NemotronHForCausalLM",
    ),
    r"NemotronHPuzzle": (
        "nemotron_h_puzzle",
        "",
        "NemotronHForCausalLM",
    ),
    r"InternS2MobiusForCond": ("", "text_config", "Qwen3_5MoeForCausalLM"),
}
"""The models that wrap a language model, by a pattern of their names.

Each has its model type, the key of its inner config, and the inner model's architecture. An empty
type means that the checkpoint brings its config class. An empty key means that nothing is nested.
"""
TYPES = {
    "Step5ForConditionalGeneration": "step5_vl",
    "KimiK3LinearForCausalLM": "kimi_linear",
    "Qwen4MoeForConditionalGeneration": "qwen4_exp",
}
"""The model types that cannot be told from their architectures' names."""
WITHOUT_OWN_EXPERTS = r"Qwen3_5For|MiniCPMV"
"""These are dense models, though their config classes or modules are shared with MoE models."""

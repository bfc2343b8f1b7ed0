"""A tiny Mixtral or DeepSeek with random weights and a byte tokenizer."""

import json
from pathlib import Path

MAX_TOKENS = 32

_COMMON = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 256,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # This is about 1/sqrt(hidden), which keeps activations near 1. Smaller outputs would pass any
    # check.
    "initializer_range": 0.1,
}
TINY_MODELS: dict[str, dict[str, object]] = {
    "mixtral": {"model_type": "mixtral", "num_local_experts": 8},
    "deepseek": {
        "model_type": "deepseek_v3",
        "moe_intermediate_size": 64,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        # Off CUDA, SGLang applies this factor twice, so it must be 1.
        "routed_scaling_factor": 1.0,
        # SGLang expects a DeepSeek model to have rope scaling.
        "rope_scaling": {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 64},
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 32),
        **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), 32),
    },
}


def write_model(name: str, folder: Path, **changes: object) -> None:
    """Write the model and its tokenizer with `transformers`, which both engines install."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**(_COMMON | TINY_MODELS[name] | changes))
    transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE(dict(zip(alphabet, range(256), strict=True)), merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ messages }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

"""How `plan` reads a model's config. `tests/engine` has the engines read them too."""

import json

import pytest

import moe_autotune

QWEN = {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
QWEN |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
QWEN |= {"num_hidden_layers": 3}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FLOAT8 = {"num_bits": 8, "type": "float"}
GROUP = {"targets": ["Linear"], "weights": FLOAT8, "input_activations": FLOAT8}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"a": GROUP}}
GPTQ, NVFP4 = {"quant_method": "gptq", "bits": 4, "group_size": 64}, {"quant_algo": "NVFP4"}
EXPERTS = [f"model.layers.{layer}.mlp.experts" for layer in range(3)]


def quark(weight, activations, **others):
    how = {"weight": weight, "input_tensors": activations}
    return {"quant_method": "quark", "global_quant_config": how, **others}


@pytest.fixture
def plan(tmp_path, cache):
    def plan(config, name="config.json", **options):
        (tmp_path / name).write_text(json.dumps({"dtype": "bfloat16"} | config))
        return moe_autotune.plan(tmp_path, **options)

    return plan


def sizes(made):
    return [
        (s.num_experts, s.topk, s.hidden_size, s.inter_size)
        for s in (made.shape, *made.other_shapes)
    ]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {
                "model_type": "dbrx",
                "d_model": 6144,
                "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4},
            },
            [(16, 4, 6144, 10752)],
        ),
        (
            {
                "hidden_size": 2560,
                "moe_intermediate_size": [1536, 512],
                "moe_num_experts": [64, 64],
                "moe_k": 6,
            },
            [(64, 6, 2560, 1536), (64, 6, 2560, 512)],
        ),
        (QWEN | {"num_experts_per_tok": [4, 8, 8]}, [(128, 8, 2048, 768), (128, 4, 2048, 768)]),
        (
            {
                "hidden_size": 6144,
                "ffn_hidden_size": 12288,
                "expert_ffn_hidden_size": 2048,
                "n_routed_experts": 512,
                "moe_topk": 12,
            },
            [(512, 12, 6144, 2048)],
        ),
        (
            {
                "model_type": "zaya",
                "hidden_size": 2048,
                "ffn_hidden_size": 4096,
                "num_experts": 16,
                "moe_router_topk": 1,
            },
            [(16, 1, 2048, 2048)],
        ),
        (QWEN | {"moe_intermediate_size": None, "expert_hidden_dim": 1536}, [(128, 8, 2048, 1536)]),
        (
            QWEN
            | {
                "block_configs": [
                    {"block_type": "moe", "num_experts_per_tok": 4, "moe_intermediate_size": 512},
                    {"block_type": "mamba"},
                    *[{"block_type": "moe", "num_experts_per_tok": 6}] * 2,
                ]
            },
            [(128, 6, 2048, 768), (128, 4, 2048, 512)],
        ),
        (QWEN | {"moe_hidden_size": 512}, [(128, 8, 512, 768)]),
        (QWEN | {"routed_expert_hidden_size": 0}, [(128, 8, 2048, 768)]),
    ],
    ids=[
        "dbrx",
        "text and images",
        "by layer",
        "longcat",
        "zaya",
        "hunyuan",
        "puzzle",
        "latent",
        "not latent",
    ],
)
def test_each_familys_names_give_its_sizes(plan, config, expected):
    made = plan(config)
    assert sizes(made) == expected and made.notes == []


@pytest.mark.parametrize("kind", ["ergo", "nemotron4_text"])
def test_experts_whose_code_has_no_gate_are_read_without_one(plan, kind):
    shape = plan(QWEN | {"model_type": kind}).shape
    assert (shape.activation, shape.gated) == ("relu2", False)


def test_mistrals_own_format_is_read_from_its_folder(plan):
    moe = {"num_experts": 128, "num_experts_per_tok": 4, "expert_hidden_dim": 4096}
    made = plan({"dim": 7168, "hidden_dim": 16384, "moe": moe}, "params.json")
    assert sizes(made) == [(128, 4, 7168, 4096)]


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (quark({"dtype": "fp8_e4m3"}, {"dtype": "fp8_e4m3"}), [("fp8", 0)]),
        (quark({"dtype": "fp4", "group_size": 32}, None), [("w4a16_mxfp4", 32)]),
        (quark({"dtype": "int8"}, {"dtype": "int8"}, exclude=["*.experts.*"]), [("", 0)]),
        (COMPRESSED | {"ignore": [r"re:.*mlp\.experts\..*"]}, [("", 0)]),
        (COMPRESSED | {"ignore": ["re:.*shared_experts.*", "re:.*gate$"]}, [("fp8", 0)]),
        (COMPRESSED | {"config_groups": {"a": GROUP | {"targets": ["re:.*attn.*"]}}}, [("", 0)]),
        (FP8 | {"modules_to_not_convert": EXPERTS}, [("", 0)]),
        (FP8 | {"ignored_layers": [f"{EXPERTS[0]}.7.up_proj"]}, [("fp8_block", 128), ("", 0)]),
        (FP8 | {"ignored_layers": ["mtp.layers.0.mlp.experts"]}, [("fp8_block", 128)]),
        (GPTQ | {"dynamic": {r"+:.*\.2\..*": {"bits": 8}}}, [("int4_wo", 64), ("int8_wo", 64)]),
        (GPTQ | {"dynamic": {"-:.*experts": {}}}, [("", 0)]),
        (GPTQ | {"quant_method": "awq", "modules_to_not_convert": ["mlp"]}, [("", 0)]),
        (NVFP4 | {"ignore": ["model.layers.0*"]}, [("nvfp4", 16), ("", 0)]),
        ({"quant_algo": "FP8_PB_WO"}, [("fp8", 0)]),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, [("mxfp8", 32)]),
    ],
)
def test_the_experts_weights_are_told_layer_by_layer(plan, quantization, expected):
    made = plan(QWEN | {"quantization_config": quantization})
    assert [(s.quantization, s.quant_block) for s in (made.shape, *made.other_shapes)] == expected
    assert made.tunable == (expected[0][0] != "mxfp8") and made.notes == []


@pytest.mark.parametrize(
    "dense",
    [
        {"first_k_dense_replace": 1},
        {"mlp_only_layers": [0]},
        {"moe_layer_freq": [0, 1, 1]},
        {"model_type": "gemma4"},
    ],
)
def test_a_dense_block_that_is_left_out_is_not_taken_for_experts(plan, dense):
    made = plan(QWEN | dense | {"quantization_config": NVFP4 | {"ignore": ["model.layers.0.mlp*"]}})
    assert (made.shape.quantization, made.other_shapes) == ("nvfp4", [])


def test_what_cannot_be_known_is_said(plan, run, tmp_path):
    made = plan(QWEN | {"quantization_config": {"quant_method": "hqq", "bits": 4}})
    assert not made.tunable and "'hqq' is not one that we can read" in made.notes[0]
    assert "names no 16-bit dtype" in plan(QWEN | {"dtype": "float32"}).notes[0]
    plan(QWEN | {"moe_intermediate_size": None, "expert_width": 768})
    assert "also sets expert_width, so the sizes may be wrong" in run("plan", tmp_path).out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts": [64, 32], "moe_intermediate_size": [1, 2, 3]}, "lists of unequal length"),
        ({"quantization_config": COMPRESSED | {"ignore": ["re:("]}}, "malformed quantization"),
    ],
)
def test_a_config_that_contradicts_itself_is_refused(plan, changes, cause):
    with pytest.raises(moe_autotune.AutotuneError, match=cause):
        plan(QWEN | changes)


def test_experts_in_a_place_that_we_do_not_read_are_not_called_dense(plan):
    config = {"model_type": "moondream3", "config": {"text": {"moe": {"num_experts": 64}}}}
    with pytest.raises(moe_autotune.AutotuneError, match=r"under 'config\.text\.moe\.num_experts'"):
        plan(config)


def test_experts_are_split_unevenly_only_by_an_engine_that_does_so(plan):
    assert plan(QWEN, ep=6, engine="vllm").shape.local_experts == 22
    assert "not every engine allows" in plan(QWEN, ep=6).notes[0]
    with pytest.raises(moe_autotune.AutotuneError, match="128, as SGLang needs it to"):
        plan(QWEN, ep=6, engine="sglang")
    with pytest.raises(moe_autotune.AutotuneError, match="use 1 to 128"):
        plan(QWEN, ep=129)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"data_type": "mx_fp", "bits": 4, "act_bits": 4}, ("mxfp4", 32)),
        ({"data_type": "mx_fp4e2m1", "bits": 4}, ("w4a16_mxfp4", 32)),
        ({"data_type": "mx_fp", "bits": 8, "act_bits": 8}, ("mxfp8", 32)),
        ({"data_type": "nv_fp", "bits": 4, "act_bits": 4, "group_size": 16}, ("nvfp4", 16)),
        ({"data_type": "fp", "bits": 8, "group_size": [128, 128]}, ("fp8_block", 128)),
    ],
)
def test_auto_rounds_floating_point_weights_are_known(plan, settings, weights):
    quantization = {"quant_method": "auto-round", "group_size": 32} | settings
    made = plan(QWEN | {"quantization_config": quantization})
    assert (made.shape.quantization, made.shape.quant_block) == weights and not made.notes

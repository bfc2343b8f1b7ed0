"""A quantization config of every method and scheme that the engines read, for a two-layer model."""

from tests.engine.checkpoints import BLOCKS, CONFIGS, FP8, GPTQ, compressed

FIRST, SECOND = (f"model.layers.{layer}.mlp.experts" for layer in (0, 1))
AWQ, CHANNELS = CONFIGS["int4 AWQ"], CONFIGS["fp8 per channel"]


def numbers(bits, kind, strategy, **others):
    return {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True, **others}


def grouped(bits, kind, size, **others):
    return numbers(bits, kind, "tensor_group" if size == 16 else "group", group_size=size, **others)


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **others}


def quark(weight, activations=None, **others):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": activations},
        **{"layer_quant_config": {}, "layer_type_quant_config": {}, "exclude": []},
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        **others,
    }


def of_quark(dtype, scheme, dynamic=False, **others):
    return {"dtype": dtype, "qscheme": scheme, "is_dynamic": dynamic, "symmetric": True, **others}


TENSOR, PER_TOKEN = numbers(8, "float", "tensor"), numbers(8, "float", "token", dynamic=True)
QUARK_FP8 = of_quark("fp8_e4m3", "per_tensor")
QUARK_FP4 = of_quark("fp4", "per_group", group_size=32, scale_format="e8m0")
INT4 = compressed(grouped(4, "int", 128), layout="pack-quantized")
MXFP4, NVFP4 = (grouped(4, "float", size) for size in (32, 16))
TWO_GROUPS = {
    "group_0": CHANNELS["config_groups"]["group_0"],
    "group_1": INT4["config_groups"]["group_0"]
    | {"targets": [r"re:.*layers\.1\.mlp\.experts\..*"], "format": "pack-quantized"},
}

QUANTIZATIONS = CONFIGS | {
    "fp8 static": FP8 | {"activation_scheme": "static"},
    "fp8 without its first layer": FP8
    | {"ignored_layers": [f"{FIRST}.0.down_proj", f"{FIRST}.0.gate_proj", f"{FIRST}.0.up_proj"]},
    "fp8 without experts": FP8 | BLOCKS | {"modules_to_not_convert": [FIRST, SECOND]},
    "fp8 without routers": FP8 | {"ignored_layers": ["lm_head", "model.layers.0.mlp.gate"]},
    "fp8 with fp4 experts": FP8 | BLOCKS | {"store_dtype": "mxfp4"},
    "fbgemm_fp8": {
        "quant_method": "fbgemm_fp8",
        "modules_to_not_convert": [],
        "activation_scale_ub": 1200.0,
    },
    "w8a8_fp8": {"quant_method": "w8a8_fp8"},
    "w8a8_int8": {"quant_method": "w8a8_int8"},
    "w4afp8": {"quant_method": "w4afp8"},
    "mxfp4": {"quant_method": "mxfp4"},
    "mxfp8": FP8
    | {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ["lm_head"]},
    "AWQ without experts": AWQ | {"modules_to_not_convert": ["mlp.experts"]},
    "GPTQ without its first layer": GPTQ | {"dynamic": {r"-:.*layers\.0\..*": {}}},
    "GPTQ with a layer in 8 bits": GPTQ | {"dynamic": {r"+:.*layers\.0\..*": {"bits": 8}}},
    "AutoRound": GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"},
    "compressed fp8 static": compressed(TENSOR, TENSOR),
    "compressed fp8 blocks": compressed(
        numbers(8, "float", "block", block_structure=[128, 128]),
        grouped(8, "float", 128, dynamic=True),
    ),
    "compressed int4": INT4,
    "compressed int8 weights": compressed(grouped(8, "int", 128), layout="pack-quantized"),
    "compressed w4afp8": compressed(grouped(4, "int", 128), PER_TOKEN, "pack-quantized"),
    "compressed mxfp4": compressed(MXFP4, layout="mxfp4-pack-quantized"),
    "compressed mxfp8": compressed(
        grouped(8, "float", 32, scale_dtype="torch.uint8"),
        grouped(8, "float", 32, dynamic=True),
        "mxfp8-quantized",
    ),
    "compressed nvfp4": compressed(NVFP4, NVFP4, "nvfp4-pack-quantized"),
    "compressed nvfp4 weights": compressed(NVFP4, layout="nvfp4-pack-quantized"),
    "compressed without experts": CHANNELS | {"ignore": [r"re:.*mlp\.experts\..*"]},
    "compressed without shared experts": CHANNELS
    | {"ignore": ["re:.*shared_experts.*", "re:.*gate$"]},
    "compressed in two groups": CHANNELS
    | {"config_groups": TWO_GROUPS, "format": "mixed-precision"},
    "ModelOpt fp8": modelopt("FP8"),
    "ModelOpt fp8 per channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "ModelOpt fp8 blocks": modelopt("FP8_PB_WO"),
    "ModelOpt mxfp8": modelopt("MXFP8"),
    "ModelOpt nvfp4": modelopt("NVFP4", group_size=16),
    "ModelOpt nvfp4 weights": modelopt("W4A16_NVFP4", group_size=16),
    "ModelOpt without its first layer": modelopt("FP8", ignore=["lm_head", "model.layers.0*"]),
    "ModelOpt mixed": modelopt("MIXED_PRECISION", quantized_layers={SECOND: {"quant_algo": "FP8"}}),
    "Quark fp8": quark(QUARK_FP8, QUARK_FP8),
    "Quark fp8 per channel": quark(
        of_quark("fp8_e4m3", "per_channel"), of_quark("fp8_e4m3", "per_channel", True)
    ),
    "Quark int8": quark(of_quark("int8", "per_channel"), of_quark("int8", "per_channel", True)),
    "Quark mxfp4": quark(QUARK_FP4, QUARK_FP4 | {"is_dynamic": True}),
    "Quark without its first layer": quark(
        QUARK_FP8, QUARK_FP8, exclude=[f"{FIRST}.0.{p}_proj" for p in ("gate", "up", "down")]
    ),
}

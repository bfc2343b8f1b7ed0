"""The quantization configs of published checkpoints, and a checkpoint in one of them."""

import json

import torch
from safetensors.torch import load_file, save_file

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def compressed(weights, activations=None, layout="float-quantized"):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
    }


def w8a8(kind, layout):
    numbers = {"num_bits": 8, "type": kind, "symmetric": True}
    per_token = numbers | {"strategy": "token", "dynamic": True}
    return compressed(numbers | {"strategy": "channel"}, per_token, layout)


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = {"weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
CONFIGS = {
    "fp8 per tensor": FP8,
    "fp8 per channel": w8a8("float", "float-quantized"),
    "fp8 blocks": FP8 | BLOCKS,
    "int8 w8a8": w8a8("int", "int-quantized"),
    "int8 blocks": FP8 | BLOCKS | {"quant_method": "blockwise_int8"},
    "int8 w8a16": GPTQ | {"bits": 8},
    "int4 GPTQ": GPTQ,
    "int4 AWQ": {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True},
}


def write_with_fp8_experts(source, folder):
    """The model in `source`, with its routed experts in fp8 blocks as DeepSeek's are."""
    folder.mkdir()
    for file in source.glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    tensors, plain = load_file(source / "model.safetensors"), set()
    for name, weight in list(tensors.items()):
        if ".experts." in name:
            scale = weight.float().abs().max() / FP8_MAX  # an expert's matrix is one block
            tensors[name] = (weight.float() / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale.reshape(1, 1)
        else:
            plain.add(name.rpartition(".")[0])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = CONFIGS["fp8 blocks"] | {"ignored_layers": sorted(plain)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder

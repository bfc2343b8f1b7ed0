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


def write_with_int4_experts(source, folder, group_size=32):
    """The model in `source`, with its routed experts in compressed-tensors' int4, as Kimi's are."""
    folder.mkdir()
    for file in source.glob("*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        weight = tensors.pop(name)
        groups = weight.float().unflatten(1, (-1, group_size))
        scales = groups.abs().amax(2, keepdim=True) / 7
        nibbles = ((groups / scales).round().long() + 8).view(len(weight), -1, 8)
        tensors[f"{name}_packed"] = (nibbles << 4 * torch.arange(8)).sum(2).int()
        tensors[f"{name}_scale"] = scales.squeeze(2).to(weight.dtype)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = int4_experts(group_size)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def int4_experts(group_size):
    numbers = {"num_bits": 4, "type": "int", "symmetric": True}
    weights = numbers | {"strategy": "group", "group_size": group_size}
    plain = ["lm_head", "re:.*self_attn.*", "re:.*gate$"]
    return compressed(weights, layout="pack-quantized") | {"ignore": plain}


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

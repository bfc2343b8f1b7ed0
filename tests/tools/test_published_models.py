"""`plan` on the published configs that AIConfigurator ships, against its own reading of them."""

import json
import subprocess

from tests.tools.installed import AICONFIGURATOR, MODEL_CONFIGS

THEIR_READING = """
import json, pathlib, sys
from aiconfigurator_core.sdk.utils import _parse_hf_config_json as parse
read = {name: parse(json.loads(pathlib.Path(name).read_text())) for name in sys.argv[1:]}
sizes = ("num_experts", "topk", "hidden_size", "moe_inter_size")
print(json.dumps({name: [each[size] for size in sizes] for name, each in read.items()}))
"""
LATENT = {"Nemotron-3-Super": 1024, "Nemotron-3-Ultra": 2048, "Kimi-K3": 3584}
"""These experts take a narrower input than the model's hidden size."""
WEIGHTS = {
    "mistralai--Mixtral-8x7B-v0.1": "",
    "deepseek-ai--DeepSeek-V3": "fp8_block",
    "moonshotai--Kimi-K2.5": "int4_wo",
    "openai--gpt-oss-120b": "w4a16_mxfp4",
    "nvidia--GLM-5-NVFP4": "nvfp4",
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": "fp8",
}


def test_every_model_has_the_right_shape_or_is_dense(run):
    files = [str(path) for path in MODEL_CONFIGS.glob("*.json") if "hf_quant" not in path.name]
    command = [AICONFIGURATOR / "bin/python", "-c", THEIR_READING, *files]
    theirs = json.loads(subprocess.check_output(command).splitlines()[-1])
    dense = [file for file in files if not theirs[file][0]]
    assert (len(files), len(dense)) == (89, 21)
    for file, (experts, topk, hidden, inter) in theirs.items():
        ended = run("plan", file, "--json")
        if file in dense:
            assert "is a dense model" in ended.error
            continue
        hidden = next((size for name, size in LATENT.items() if name in file), hidden)
        topk = 16 if "Kimi-K3" in file else topk  # under a name that its parser does not know
        ours = json.loads(ended.out)
        sizes = [ours[name] for name in ("num_experts", "topk", "hidden_size", "inter_size")]
        assert sizes == [experts, topk, hidden, inter], file


def test_the_kind_of_weights_comes_from_every_kind_of_quantization_config(run):
    for name, kind in WEIGHTS.items():
        planned = json.loads(run("plan", MODEL_CONFIGS / f"{name}_config.json", "--json").out)
        assert (planned["quantization"], planned["tunable"]) == (kind, True)

"""A trained model: its download, its first layers, and what `transformers` makes of them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.engine.engine import PLAIN_VARIABLES

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def download():
    """This process is cut off from the network, so another one fetches the files."""
    code = f"import huggingface_hub; print(huggingface_hub.snapshot_download({GRANITE!r}))"
    return Path(
        subprocess.check_output(
            [sys.executable, "-c", code], env=PLAIN_VARIABLES, text=True
        ).strip()
    )


def write_first_layers(whole, count, folder):
    shutil.copytree(whole, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((whole / "config.json").read_text()) | {"num_hidden_layers": count}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {
        name: weight
        for name, weight in load_file(whole / "model.safetensors").items()
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < count
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


class Reference:
    """The model in `transformers`, in 32 bits. It shares no kernel with the engines."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def logprobs(self, tokens):
        return self._model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).numpy()

    @torch.no_grad()
    def loads(self, tokens, layer):
        """Returns how many of the tokens each of a layer's experts gets."""
        block, seen = self._model.model.layers[layer].block_sparse_moe, []
        with block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
            self._model(torch.tensor([tokens]))
        (router,) = block.router.parameters()
        ids = (seen[0] @ router.T).topk(self._model.config.num_experts_per_tok).indices
        return ids.flatten().bincount(minlength=len(router)).numpy()

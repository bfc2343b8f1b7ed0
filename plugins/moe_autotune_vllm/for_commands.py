"""What the commands ask of vLLM, as `offline.plugin.Plugin` describes it."""

import importlib.util
import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from moe_autotune.errors import InputError
from moe_autotune.offline.plugin import Endpoint, Launch, Load, Setup, Target
from moe_autotune_vllm import emulation
from moe_autotune_vllm.defaults import DEFAULTS as DEFAULTS
from moe_autotune_vllm.flags import read_flags as read_flags
from moe_autotune_vllm.symbols import POINTS as POINTS

if TYPE_CHECKING:
    import torch

    from moe_autotune.offline.first_rank import Built

emulate = emulation.enter


def build(target: Target, device: "torch.device", tokens: int) -> AbstractContextManager["Built"]:
    from moe_autotune_vllm import offline

    return offline.build(target, device, tokens)


def benchmark_client(server: Endpoint, load: Load, seed: int, result: Path) -> list[str]:
    options: list[object] = ["--base-url", server.url, "--model", server.tokenizer, "--seed", seed]
    options += ["--served-model-name", server.model, "--ignore-eos", "--temperature", 0]
    options += ["--num-prompts", load.requests, "--max-concurrency", load.concurrency]
    options += ["--num-warmups", load.concurrency, "--save-result", "--result-filename", result]
    if server.trust_remote_code:
        options.append("--trust-remote-code")
    if load.prompts:
        if not importlib.util.find_spec("pandas"):
            raise InputError("vLLM's client needs pandas to read prompts", fix="install it here")
        prompts = result.with_name("prompts.jsonl")
        prompts.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in load.prompts))
        options += ["--dataset-name", "custom", "--dataset-path", prompts, "--skip-chat-template"]
        options += ["--custom-output-len", load.output_tokens]
    else:
        options += ["--dataset-name", "random", "--random-input-len", load.input_tokens]
        options += ["--random-output-len", load.output_tokens]
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve", *map(str, options)]


def demo_launch(setup: Setup, variables: Mapping[str, str]) -> Launch:
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(setup.model)]
    command += ["--moe-backend", setup.backend, "--max-num-seqs", str(setup.max_requests)]
    command += ["--max-model-len", str(setup.context)]
    command += ["--max-num-batched-tokens", str(setup.max_tokens)]
    variables = {**variables, "MOE_AUTOTUNE": "1"}
    if setup.emulated:
        command += [] if setup.is_tiny else ["--kv-cache-memory-bytes", "1G"]
        return Launch([*command, "--enforce-eager"], emulation.environment(variables))
    variables |= emulation.LOOPBACK
    if setup.is_tiny:
        command += ["--gpu-memory-utilization", "0.2"]
        # The tiny DeepSeek's latent size is not one that the MLA kernels support.
        variables["VLLM_MLA_DISABLE"] = "1"
    return Launch(command, variables)

"""What the commands ask of vLLM, as `offline.plugin.Plugin` describes it."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from moe_autotune.offline.plugin import Launch, Setup, Target
from moe_autotune_vllm import emulation
from moe_autotune_vllm.defaults import DEFAULTS as DEFAULTS
from moe_autotune_vllm.symbols import POINTS as POINTS

if TYPE_CHECKING:
    import torch

    from moe_autotune.offline.first_rank import Built

emulate = emulation.enter


def build(target: Target, device: "torch.device", tokens: int) -> AbstractContextManager["Built"]:
    from moe_autotune_vllm import offline

    return offline.build(target, device, tokens)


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

"""How the demo starts `vllm serve`."""

import sys
from collections.abc import Mapping

from moe_autotune.commands.demo.server import Launch, Setup
from moe_autotune_vllm import emulation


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

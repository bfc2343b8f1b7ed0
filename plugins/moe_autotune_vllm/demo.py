"""How the demo starts `vllm serve`."""

import sys
from collections.abc import Mapping
from pathlib import Path

from moe_autotune.commands.demo.server import Launch
from moe_autotune_vllm import emulation


def demo_launch(
    model: Path, max_tokens: int, variables: Mapping[str, str], *, emulated: bool
) -> Launch:
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += ["--moe-backend", "triton", "--max-num-seqs", "4"]
    command += ["--max-model-len", str(max_tokens), "--max-num-batched-tokens", str(max_tokens)]
    variables = {**variables, "MOE_AUTOTUNE": "1"}
    if emulated:
        return Launch([*command, "--enforce-eager"], emulation.environment(variables))
    # The tiny DeepSeek's latent size is not one that the MLA kernels support.
    variables = {**variables, **emulation.LOOPBACK, "VLLM_MLA_DISABLE": "1"}
    return Launch([*command, "--gpu-memory-utilization", "0.2"], variables)

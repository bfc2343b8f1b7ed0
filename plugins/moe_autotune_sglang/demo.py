"""How the demo starts `sglang.launch_server`."""

import sys
from collections.abc import Mapping
from pathlib import Path

from moe_autotune.commands.demo.server import Launch
from moe_autotune_sglang import FLAG, emulation


def demo_launch(
    model: Path, max_tokens: int, variables: Mapping[str, str], *, emulated: bool
) -> Launch:
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model), FLAG]
    command += ["--moe-runner-backend", "triton", "--max-running-requests", "4"]
    command += ["--chunked-prefill-size", str(max_tokens), "--disable-radix-cache"]
    command += ["--enable-metrics"]
    if emulated:
        return Launch([*command, *emulation.flags()], emulation.environment(variables))
    # The tiny DeepSeek's latent size is not one that the other attention kernels support.
    command += ["--attention-backend", "triton", "--mem-fraction-static", "0.2"]
    return Launch(command, {**variables, **emulation.loopback()})

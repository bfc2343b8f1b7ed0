"""Runs the real vLLM and its real Triton kernels on a CPU, under Triton's interpreter.

python -m moe_autotune_vllm.emulation vllm serve MODEL ...
"""

import importlib
import os
from collections.abc import Mapping
from pathlib import Path

from moe_autotune.emulation import launch

_SITE = Path(__file__).parent / "site"

LOOPBACK = launch.LOOPBACK | {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
"""Without these variables, vLLM reports usage and contacts an outside address to learn its own."""


def environment(base: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables under which a process runs vLLM in emulation."""
    return launch.interpreted(base, _SITE) | LOOPBACK | {"VLLM_MLA_DISABLE": "1"}


def enter(*, interpret: bool = True) -> None:
    launch.enter("vllm", environment(os.environ), _SITE, interpret=interpret)
    importlib.import_module(f"{__name__}.cpu_worker")


def platform() -> str | None:
    """Returns the emulated platform's class, if GPUs are hidden. This is an entry point of vLLM."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        return None
    return f"{__name__}.cpu_platform.EmulatedPlatform"

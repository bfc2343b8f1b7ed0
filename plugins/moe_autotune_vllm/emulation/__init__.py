"""Runs the real vLLM and its real Triton kernels on a CPU, under Triton's interpreter.

    python -m moe_autotune_vllm.emulation vllm serve MODEL ...

The wheel registers no platform with vLLM. The entry point lies in `site/`, which only this launcher
puts on the path, so no variable or flag can switch emulation on in a production server.
"""

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

_SITE = str(Path(__file__).parent / "site")

LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
"""Without these, vLLM reports usage and contacts an outside address to learn its own."""


def environment(base: Mapping[str, str]) -> dict[str, str]:
    """The variables under which a process runs vLLM in emulation."""
    variables = {
        **base,
        **LOOPBACK,
        "PYTHONPATH": os.pathsep.join(filter(None, (_SITE, base.get("PYTHONPATH")))),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # if unset, vLLM swaps Triton for a placeholder
        "VLLM_MLA_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
    }
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # it costs 20 s per import of vLLM
    return variables


def enter(*, interpret: bool = True) -> None:
    """Emulate in this process, which must not have imported vLLM or Triton yet.

    Without `interpret`, kernels are left to the real compiler, and the caller brings a driver.
    """
    if "vllm" in sys.modules or "triton" in sys.modules:
        raise RuntimeError("emulation must begin before vLLM and Triton are imported")
    os.environ.update(environment(os.environ), TRITON_INTERPRET=str(int(interpret)))
    sys.path.insert(0, _SITE)
    sys.dont_write_bytecode = False
    importlib.import_module(f"{__name__}.cpu_worker")


def platform() -> str | None:
    """vLLM's platform entry point."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        return None
    return f"{__name__}.cpu_platform.EmulatedPlatform"

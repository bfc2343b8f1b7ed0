"""Runs the real SGLang and its real Triton kernels on a CPU, under Triton's interpreter.

python -m moe_autotune_sglang.emulation python -m sglang.launch_server --device cpu ...
"""

import importlib
import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path

from moe_autotune.emulation import launch

_SITE = Path(__file__).parent / "site"
_PLUGIN = "moe_autotune_emulation"

OPTIONS: dict[str, str | float] = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "disable_overlap_schedule": True,
    "disable_custom_all_reduce": True,
    "max_total_tokens": 512,
    "mem_fraction_static": 0.5,
}
"""The options that SGLang must be started with in emulation."""


def flags() -> list[str]:
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in OPTIONS.items())
    return [flag if value is True else f"{flag}={value}" for flag, value in pairs]


def loopback() -> dict[str, str]:
    """Returns variables that keep one start of SGLang on the loopback interface.

    Without them, SGLang contacts an outside address to learn its own. Its ranks' store would also
    listen on every interface, whatever `--host` says.
    """
    store = Path(tempfile.gettempdir(), f"moe-autotune-store-{uuid.uuid4().hex}")
    return launch.LOOPBACK | {
        "SGLANG_HOST_IP": "127.0.0.1",
        "HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": store.as_uri(),
    }


def environment(base: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables under which a process runs SGLang in emulation."""
    variables = launch.interpreted(base, _SITE) | loopback()
    variables |= {"TORCHDYNAMO_DISABLE": "1", "SGLANG_NCCL_SO_PATH": os.devnull}
    if allowed := base.get("SGLANG_PLUGINS"):
        variables["SGLANG_PLUGINS"] = f"{allowed},{_PLUGIN}"
    return variables


def enter(*, interpret: bool = True) -> None:
    launch.enter("sglang", environment(os.environ), _SITE, interpret=interpret)
    install()


def install() -> None:
    """Apply the emulation's patches. SGLang calls this as a plugin's entry point."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        importlib.import_module(f"{__name__}.on_cpu")

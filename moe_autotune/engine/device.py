"""Facts that only the device or its driver can give."""

import ctypes
import hashlib
import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import triton

from moe_autotune.errors import UnsupportedError
from moe_autotune.families.base import H100, DeviceLimits
from moe_autotune.records import INTERPRETER_DEVICE, Environment

_CU_LIMIT_STACK_SIZE = 0


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def current_platform() -> str:
    return "cuda" if is_interpreted() else triton.runtime.driver.active.get_current_target().backend


def require_accelerator(device: torch.device) -> None:
    if device.type not in ("cuda", "xpu") and not is_interpreted():
        raise UnsupportedError(f"the engine runs on {device.type}, which has no kernel to tune")


def describe_environment(
    engine: str, engine_version: str, kernel: Any, device: torch.device, switches: Iterable[str]
) -> Environment:
    """`kernel` is a Triton kernel, or the name of one that the engine ships compiled."""
    if isinstance(kernel, str):
        source = kernel.encode()
    elif hasattr(kernel, "fn"):
        source = Path(inspect.getfile(kernel.fn)).read_bytes()
    else:
        raise UnsupportedError("the engine found no usable Triton in this process")
    kernel_hash = "+".join([hashlib.sha256(source).hexdigest()[:16], *sorted(switches)])
    return Environment(engine, engine_version, kernel_hash, triton.__version__, device_name(device))


def device_name(device: torch.device) -> str:
    if is_interpreted():
        return INTERPRETER_DEVICE
    if device.type in ("cuda", "xpu"):
        return str(torch.get_device_module(device).get_device_name(device))
    return device.type


def read_limits(device: torch.device) -> DeviceLimits:
    if is_interpreted():
        return H100
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(driver.get_current_device())
    on_nvidia = device.type == "cuda" and target.backend == "cuda"
    return DeviceLimits(
        platform=target.backend,
        capability=target.arch if target.backend == "cuda" else 0,
        processors=properties["multiprocessor_count"],
        shared_bytes=properties["max_shared_mem"],
        l2_bytes=(
            torch.cuda.get_device_properties(device).L2_cache_size
            if device.type == "cuda"
            else H100.l2_bytes
        ),
        warp_size=target.warp_size,
        stack_bytes=_context_stack_bytes() if on_nvidia else DeviceLimits.stack_bytes,
    )


def _context_stack_bytes() -> int:
    size = ctypes.c_size_t()
    failed = ctypes.CDLL("libcuda.so.1").cuCtxGetLimit(ctypes.byref(size), _CU_LIMIT_STACK_SIZE)
    return DeviceLimits.stack_bytes if failed else size.value


def without_gradients(*, inference_mode: bool) -> AbstractContextManager[object]:
    return torch.inference_mode() if inference_mode else torch.no_grad()

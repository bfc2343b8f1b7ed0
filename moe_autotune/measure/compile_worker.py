"""A compiler process: reads jobs as JSON lines, fills Triton's cache, and answers each in a line.

It sees no GPU, and ends when its parent closes the pipe or dies.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from filelock import FileLock
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from moe_autotune.errors import UnsupportedError, describe
from moe_autotune.measure.kernel_source import load_kernel


@dataclass(frozen=True)
class OfflineDriver:
    """All that Triton asks of a driver in order to compile."""

    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    # Triton and ptxas print to standard output, which must carry only our answers.
    os.dup2(2, 1)
    os.nice(10)  # The process that times kernels must get the CPU first.
    kernels: dict[str, Any] = {}
    for line in sys.stdin:
        try:
            answer = _build(json.loads(line), kernels)
        except Exception as error:  # noqa: BLE001 - any failure costs this kernel only
            answer = {"error": describe(_root_cause(error))}
        print(json.dumps(answer), file=answers)


def _build(job: dict[str, Any], kernels: dict[str, Any]) -> dict[str, Any]:
    triton.runtime.driver.set_active(OfflineDriver(GPUTarget(**job["target"])))
    if job["source_hash"] not in kernels:
        kernel = load_kernel(job["kernel"])
        if kernel.cache_key != job["source_hash"]:
            raise UnsupportedError("the kernel in the server differs from its source file")
        kernels[job["source_hash"]] = kernel
    kernel = kernels[job["source_hash"]]
    cache_hits: list[bool] = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: cache_hits.append(cache_hit)
    with _once_per_host(job) as built:
        compiled = kernel.preload(job["specialization"])
        built.append(compiled)
    kernel.device_caches.clear()
    return {
        "shared_bytes": compiled.metadata.shared,
        "stack_bytes": _stack_bytes(compiled),
        "files": list(compiled.metadata_group.values()),
        "compiled": not any(cache_hits),
    }


@contextlib.contextmanager
def _once_per_host(job: dict[str, Any]) -> Iterator[list[Any]]:
    """Copy the kernel from another rank that has built it, or else share it once it is built.

    This is needed because vLLM gives each rank a Triton cache of its own.
    """
    built: list[Any] = []
    if not job["exchange"] or not Path(job["exchange"]).is_dir():
        yield built
        return
    identity = f"{job['source_hash']}{job['specialization']}".encode()
    shelf = Path(job["exchange"], hashlib.sha256(identity).hexdigest())
    with FileLock(f"{shelf}.lock"):
        for folder in shelf.glob("*.complete"):
            _import_into_cache(folder)
        yield built
        if not any(shelf.glob("*.complete")):
            # If the copy fails, the other ranks compile the kernel themselves.
            with contextlib.suppress(OSError):
                _export_from_cache(built[0], shelf)


def _export_from_cache(compiled: Any, shelf: Path) -> None:
    folder = shelf / compiled.hash
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in compiled.metadata_group.items():
        shutil.copyfile(path, folder / name)
    folder.rename(folder.with_suffix(".complete"))


def _import_into_cache(folder: Path) -> None:
    cache = get_cache_manager(folder.stem)
    metadata = next(folder.glob("*.json")).name
    if not cache.get_group(metadata):
        files = {file.name: cache.put(file.read_bytes(), file.name) for file in folder.iterdir()}
        cache.put_group(metadata, files)


def _stack_bytes(compiled: Any) -> int:
    """Returns the kernel's stack size per thread. The stack is where registers spill to."""
    if "cubin" in compiled.asm:
        cubin = next(
            path for name, path in compiled.metadata_group.items() if name.endswith("cubin")
        )
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        report, pattern = subprocess.check_output(command, text=True), r"STACK:(\d+)"
    elif "amdgcn" in compiled.asm:
        report, pattern = compiled.asm["amdgcn"], r"\.private_segment_fixed_size:\s*(\d+)"
    else:
        return 0
    return max(int(size) for size in re.findall(pattern, report))


def _root_cause(error: BaseException) -> BaseException:
    """Returns the innermost cause, as Triton wraps errors in others that begin with a position."""
    return _root_cause(error.__cause__) if error.__cause__ else error


if __name__ == "__main__":
    main()

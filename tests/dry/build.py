"""Builds the dry device against this environment's CUDA headers, and puts a process on it."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from moe_autotune_sglang.emulation import loopback
from moe_autotune_vllm.emulation import LOOPBACK

_SOURCES = Path(__file__).parent / "library"
_BUILDS = Path(__file__).parents[2] / ".tools/dry-device"
_PACKAGES = Path(sysconfig.get_path("purelib"))
_CUDA = _PACKAGES / "nvidia/cu13"
_LIBRARY = "libcuda.so.1"
_NO_DOWNLOADS = {
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "file:///nonexistent",
}
_NO_LONG_BUILDS = dict.fromkeys(
    ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM", "SGLANG_ENABLE_JIT_DEEPGEMM"), "0"
)
"""Each of these runs nvcc for many minutes, to build kernels that are no part of what we tune."""


def is_dry(driver: ctypes.CDLL) -> bool:
    return hasattr(driver, "dry_take_runs")


def offline(base: Mapping[str, str]) -> dict[str, str]:
    """The variables under which neither engine nor FlashInfer reaches beyond this host."""
    variables = {**base, **LOOPBACK, **loopback(), **_NO_DOWNLOADS}
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), base["PATH"]])
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # it costs 20 s per import of an engine
    return variables


def environment(base: Mapping[str, str]) -> dict[str, str]:
    """The variables under which a process, and all that it starts, runs on the dry device."""
    toolkit = _built()
    folders = ("CUDA_HOME", "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH")
    libraries = ("LD_PRELOAD", "VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH")
    return (
        offline(base)
        | _NO_LONG_BUILDS
        | dict.fromkeys(folders, str(toolkit))
        | dict.fromkeys(libraries, str(toolkit / _LIBRARY))
    )


def _built() -> Path:
    """A folder that holds the library. The engines' builds take it for a CUDA toolkit."""
    inputs = b"".join(path.read_bytes() for path in (Path(__file__), *sorted(_SOURCES.iterdir())))
    folder = _BUILDS / hashlib.sha256(inputs + bytes(_CUDA)).hexdigest()[:12]
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / _LIBRARY).exists():
            shutil.rmtree(folder, ignore_errors=True)
            _lay_out_toolkit(folder)
            _compile(folder)
    return folder


def _lay_out_toolkit(folder: Path) -> None:
    (folder / "lib64/stubs").mkdir(parents=True)
    links = {name: _CUDA / name for name in ("bin", "include", "nvvm")}
    links |= {f"lib64/{path.name}": path for path in (_CUDA / "lib").iterdir()}
    links["lib64/libcudart.so"] = _CUDA / "lib/libcudart.so.13"
    for name in ("libcuda.so", "libnvidia-ml.so.1", "lib64/stubs/libcuda.so"):
        links[name] = folder / _LIBRARY
    for name, target in links.items():
        (folder / name).symlink_to(target)


def _compile(folder: Path) -> None:
    """Every function that the sources leave out is given a body that only reports success."""
    defaults = (
        f"__attribute__((weak)) long {name}() {{ return 0; }}" for name in _function_names()
    )
    (folder / "defaults.c").write_text("\n".join(defaults))
    options = ["-O1", "-fPIC", "-isystem", str(_CUDA / "include")]
    sources = sorted(map(str, _SOURCES.glob("*.cpp")))
    link = ["-shared", f"-Wl,-soname,{_LIBRARY}", "defaults.o", "-o", _LIBRARY]
    subprocess.run(["gcc", "-fPIC", "-c", "defaults.c"], cwd=folder, check=True)
    subprocess.run(
        ["g++", "-std=c++20", "-Wall", *options, *sources, *link], cwd=folder, check=True
    )


def _function_names() -> list[str]:
    """Of the CUDA runtime, cuBLAS, NCCL, the driver and NVML."""
    libraries = [_CUDA / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    libraries.append(_PACKAGES / "nvidia/nccl/lib/libnccl.so.2")
    exported = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    header = subprocess.check_output(["gcc", "-E", _CUDA / "include/cuda.h"], text=True)
    nvml_callers = (_PACKAGES / name for name in ("pynvml.py", "torch/lib/libc10_cuda.so"))
    callers = "".join(path.read_text("latin-1") for path in nvml_callers)
    return sorted(
        {
            *re.findall(r" [TW] ((?:__cuda|cuda|cublas|nccl)\w+)", exported),
            *re.findall(r"CUresult\s+(cu\w+)", header),
            *re.findall(r"\bnvml[A-Z]\w+", callers, re.ASCII),
        }
    )

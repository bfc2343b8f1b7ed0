"""Finds which compiled variants of a kernel a call needs, has them built, and vets them.

One config compiles to several kernels, which we call variants: the up and the down GEMM differ,
and Triton specializes on whether each integer argument is 1 or divisible by 16. We do not predict
which variants a call needs. We make the call with launches turned off, and see what it asks for.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import triton

from moe_autotune.families.base import DeviceLimits
from moe_autotune.measure.device import is_interpreted
from moe_autotune.measure.kernel_source import describe_kernel
from moe_autotune.measure.pool import CompilerPool

Variants = frozenset[str]


class Priority(IntEnum):
    """The order in which variants are compiled: those for serving come first."""

    SERVING = 0
    RACE = 1


@dataclass(frozen=True)
class Flaw:
    """A reason why a compiled variant must not be launched."""

    reason: str
    lasting: bool
    """Whether another start would find the same flaw. A compiler's failure may be a passing one."""


class _NoKernel:
    """Takes a compiled kernel's place. Every method that a launch calls on it does nothing."""

    def __getattr__(self, name: str) -> Callable[..., "_NoKernel"]:
        return lambda *arguments: self  # Triton 3.6 launches what a kernel's `result` returns


class _NoKernels:
    """Takes the place of a kernel's compiled variants, and notes which of them are asked for."""

    def __init__(self, described: Container[str]) -> None:
        self.asked_for: set[str] = set()
        self._described = described

    def get(self, key: str, default: None = None) -> _NoKernel | None:
        """Answer for a variant that we know, so that Triton does not spend time describing it."""
        self.asked_for.add(key)
        return _NoKernel() if key in self._described else default


class Builder:
    """Has one Triton kernel's variants compiled by the pool, and loads them into this process.

    Without a kernel, or under the interpreter, nothing is compiled and a call needs no variants.
    """

    def __init__(self, kernel: Any, limits: DeviceLimits, pool: CompilerPool) -> None:
        self._kernel, self._limits, self._pool = kernel, limits, pool
        self._specializations: dict[str, str] = {}
        self._loaded: set[str] = set()
        self._job: dict[str, Any] = {}
        if kernel is not None and not is_interpreted():
            self._job = {
                "kernel": describe_kernel(kernel),
                "source_hash": kernel.cache_key,
                # With the rest of the job, these three say whether an earlier build still holds.
                "triton": triton.runtime.cache.triton_key(),
                "switches": triton._C.libtriton.get_cache_invalidating_env_vars(),
                "variables": sorted(item for item in os.environ.items() if "TRITON" in item[0]),
                "target": vars(triton.runtime.driver.active.get_current_target()),
            }

    def variants(self, call: Callable[[], object]) -> Variants:
        if not self._job:
            return Variants()
        with self._launches_off() as asked_for:
            call()
        return Variants(asked_for)

    def request(self, variants: Variants, priority: Priority) -> None:
        for key in sorted(self._missing(variants)):
            job = self._job | {"specialization": self._specializations[key]}
            # vLLM moves Triton's cache while it starts, so ask where it is now.
            self._pool.submit(key, job, triton.knobs.cache.dir, priority)

    def is_built(self, variants: Variants) -> bool:
        return all(key in self._pool.builds for key in self._missing(variants))

    def flaw(self, variants: Variants, *, is_stock: bool) -> Flaw | None:
        """Returns the first flaw among those of the variants that are built, or None."""
        limits = self._limits
        for build in filter(None, map(self._pool.builds.get, sorted(variants))):
            if build.error:
                return Flaw(f"it does not compile: {build.error}", lasting=False)
            if build.shared_bytes > limits.shared_bytes:
                need = f"{build.shared_bytes} bytes of shared memory, of {limits.shared_bytes}"
                return Flaw(f"it needs {need}", lasting=True)
            # The driver would grow every thread's stack and keep it, at the KV cache's expense.
            if build.stack_bytes > limits.stack_bytes and not is_stock:
                need = f"{build.stack_bytes} bytes of stack, of {limits.stack_bytes}"
                return Flaw(f"it spills registers and needs {need}", lasting=True)
        return None

    def load(self, variants: Variants) -> None:
        """Bring built variants from Triton's disk cache into this process."""
        for key in self._missing(variants):
            self._kernel.preload(self._specializations[key])
            self._loaded.add(key)

    def unload_all_but(self, keep: Collection[str]) -> None:
        """A loaded kernel holds device memory. Those that the engine loaded itself are left."""
        for key in self._loaded.difference(keep):
            self._in_process().pop(key, None)
        self._loaded.intersection_update(keep)

    def _missing(self, variants: Variants) -> list[str]:
        return [key for key in variants if key not in self._in_process()]

    def _in_process(self) -> dict[str, Any]:
        kernels: dict[str, Any] = self._kernel.device_caches[_current_device()][0]
        return kernels

    @contextlib.contextmanager
    def _launches_off(self) -> Iterator[set[str]]:
        """Hide the compiled kernels, so that a new variant reaches the hook, which refuses it."""
        stand_in = _NoKernels(self._specializations)
        runtime, caches, device = (
            triton.knobs.runtime,
            self._kernel.device_caches,
            _current_device(),
        )
        previous_hook, state = runtime.jit_cache_hook, caches[device]

        def hook(**call: Any) -> object:
            if call["fn"].jit_function is not self._kernel:
                return previous_hook and previous_hook(**call)
            self._specializations[call["key"]] = call["compile"]["specialization_data"]
            return True

        runtime.jit_cache_hook, caches[device] = hook, (stand_in, *state[1:])
        try:
            yield stand_in.asked_for
        finally:
            runtime.jit_cache_hook, caches[device] = previous_hook, state


def _current_device() -> Any:
    return triton.runtime.driver.active.get_current_device()

"""Finds which compiled variants of a kernel a call needs, has them built, and vets them.

One config compiles to several kernels, which we call variants: the up and the down GEMM differ,
and Triton specializes on whether each integer argument is 1 or divisible by 16. We do not predict
which variants a call needs. We make the call with launches turned off, and see what it asks for.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import triton

from moe_autotune.engine.device import is_interpreted
from moe_autotune.families.base import DeviceLimits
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

    def __init__(self, kernel: Any, described: Container[str], asked_for: set[str]) -> None:
        self._kernel, self._described, self._asked_for = kernel, described, asked_for

    def get(self, key: str, default: None = None) -> _NoKernel | None:
        """Answer for a variant that we know, so that Triton does not spend time describing it."""
        self._asked_for.add(variant := _variant(self._kernel, key))
        return _NoKernel() if variant in self._described else default


class Builder:
    """Has Triton kernels' variants compiled by the pool, and loads them into this process.

    Without a kernel, or under the interpreter, nothing is compiled and a call needs no variants.
    """

    def __init__(self, kernels: Sequence[Any], limits: DeviceLimits, pool: CompilerPool) -> None:
        self._limits, self._pool = limits, pool
        self._kernels = {} if is_interpreted() else {kernel.__name__: kernel for kernel in kernels}
        self._jobs = {name: _job_for(kernel) for name, kernel in self._kernels.items()}
        self._specializations: dict[str, str] = {}
        self._loaded: set[str] = set()

    def variants(self, call: Callable[[], object]) -> Variants:
        if not self._kernels:
            return Variants()
        with self._launches_off() as asked_for:
            call()
        return Variants(asked_for)

    def request(self, variants: Variants, priority: Priority) -> None:
        for variant in sorted(self._missing(variants)):
            job = self._jobs[_name_in(variant)] | {"specialization": self._specializations[variant]}
            # vLLM moves Triton's cache while it starts, so ask where it is now.
            self._pool.submit(variant, job, triton.knobs.cache.dir, priority)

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
        for variant in self._missing(variants):
            self._kernels[_name_in(variant)].preload(self._specializations[variant])
            self._loaded.add(variant)

    def unload_all_but(self, keep: Collection[str]) -> None:
        """A loaded kernel holds device memory. Those that the engine loaded itself are left."""
        for variant in self._loaded.difference(keep):
            self._in_process(variant).pop(_key_in(variant), None)
        self._loaded.intersection_update(keep)

    def _missing(self, variants: Variants) -> list[str]:
        return [each for each in variants if _key_in(each) not in self._in_process(each)]

    def _in_process(self, variant: str) -> dict[str, Any]:
        """Returns the compiled variants of this one's kernel, by Triton's keys."""
        kernel = self._kernels[_name_in(variant)]
        compiled: dict[str, Any] = kernel.device_caches[_current_device()][0]
        return compiled

    @contextlib.contextmanager
    def _launches_off(self) -> Iterator[set[str]]:
        """Hide the compiled kernels, so that a new variant reaches the hook, which refuses it."""
        runtime, device, asked_for = triton.knobs.runtime, _current_device(), set[str]()
        previous_hook = runtime.jit_cache_hook
        states = [(kernel, kernel.device_caches[device]) for kernel in self._kernels.values()]

        def hook(**call: Any) -> object:
            kernel = call["fn"].jit_function
            if self._kernels.get(kernel.__name__) is not kernel:
                return previous_hook and previous_hook(**call)
            described = call["compile"]["specialization_data"]
            self._specializations[_variant(kernel, call["key"])] = described
            return True

        runtime.jit_cache_hook = hook
        for kernel, (_, *rest) in states:
            stand_in = _NoKernels(kernel, self._specializations, asked_for)
            kernel.device_caches[device] = stand_in, *rest
        try:
            yield asked_for
        finally:
            runtime.jit_cache_hook = previous_hook
            for kernel, state in states:
                kernel.device_caches[device] = state


def _job_for(kernel: Any) -> dict[str, Any]:
    return {
        "kernel": describe_kernel(kernel),
        "source_hash": kernel.cache_key,
        # With the rest of the job, these three say whether an earlier build still holds.
        "triton": triton.runtime.cache.triton_key(),
        "switches": triton._C.libtriton.get_cache_invalidating_env_vars(),
        "variables": sorted(item for item in os.environ.items() if "TRITON" in item[0]),
        "target": vars(triton.runtime.driver.active.get_current_target()),
    }


def _variant(kernel: Any, key: str) -> str:
    """A variant is named by its kernel and by Triton's key, which two kernels may share."""
    return f"{kernel.__name__} {key}"


def _name_in(variant: str) -> str:
    return variant.partition(" ")[0]


def _key_in(variant: str) -> str:
    return variant.partition(" ")[2]


def _current_device() -> Any:
    return triton.runtime.driver.active.get_current_device()

"""vLLM and Triton's real compiler, aimed at a GPU that is not there."""

from types import SimpleNamespace
from typing import Any

from moe_autotune_vllm import emulation

DEVICES = {
    80: ("A100", 108, 166_912),
    89: ("L40S", 142, 101_376),
    90: ("H100", 132, 232_448),
}
"""By compute capability: a name, its processors, and the shared memory that a block may use."""


def begin() -> None:
    """Call before vLLM or Triton is imported."""
    emulation.enter(interpret=False)


def stand_in_for(capability: int, launcher: Any = lambda *launch: None) -> None:
    """Triton compiles for this device from now on. `launcher` stands in for it at each launch."""
    import triton
    from triton.backends.compiler import GPUTarget

    from moe_autotune.measure.compile_worker import OfflineDriver

    _, processors, shared_bytes = DEVICES[capability]

    class Driver(OfflineDriver):
        launcher_cls = staticmethod(lambda source, metadata: launcher)
        utils = SimpleNamespace(
            get_device_properties=lambda device: {
                "multiprocessor_count": processors,
                "max_shared_mem": shared_bytes,
            },
            # A module, a function, registers, spills and the most threads.
            load_binary=lambda *binary: (object(), object(), 0, 0, 1024),
            unload_module=lambda module: None,
        )

    triton.runtime.driver.set_active(Driver(GPUTarget("cuda", capability, 32)))


def aim_at(capability: int, launcher: Any = lambda *launch: None) -> None:
    """The same, and vLLM takes that device's code paths."""
    from vllm.model_executor.layers.fused_moe.utils import enable_swap_ab
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    from moe_autotune_vllm import symbols

    stand_in_for(capability, launcher)
    symbols.kernel.device_caches.clear()
    type(current_platform).get_device_capability = classmethod(
        lambda cls, device_id=0: DeviceCapability(*divmod(capability, 10))
    )
    enable_swap_ab.cache_clear()

"""A vLLM platform that takes the GPU code paths on a CPU."""

from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum

from moe_autotune.records import INTERPRETER_DEVICE

MEMORY_BYTES = 8 << 30
_KV_CACHE_BYTES = 4 << 20


def _answer(value: object) -> Any:
    return classmethod(lambda cls, *args, **kwargs: value)


class EmulatedPlatform(Platform):  # type: ignore[misc]
    """A platform whose device is the CPU, and whose kernels are those for a GPU."""

    # vLLM builds no MoE kernel for an out-of-tree platform, and another one for its CPU platform.
    _enum = PlatformEnum.UNSPECIFIED
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    get_device_name = _answer(INTERPRETER_DEVICE)
    get_device_total_memory = _answer(MEMORY_BYTES)
    get_current_memory_usage = _answer(0)
    num_compute_units = _answer(1)
    is_pin_memory_available = _answer(False)
    supports_fp8 = opaque_attention_op = _answer(True)
    import_kernels = set_device = manual_seed_all = _answer(None)
    check_runner_kv_caches_multi_layer = _answer(None)
    get_attn_backend_cls = _answer("vllm.v1.attention.backends.triton_attn.TritonAttentionBackend")
    get_device_communicator_cls = _answer(f"{__package__}.communicator.EmulatedCommunicator")

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.parallel_config.worker_cls = f"{__package__}.cpu_worker.EmulatedWorker"
        config.parallel_config.disable_custom_all_reduce = True
        config.scheduler_config.async_scheduling = False
        config.compilation_config.custom_ops = ["none"]
        # There is no device memory to profile.
        cache = config.cache_config
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or _KV_CACHE_BYTES

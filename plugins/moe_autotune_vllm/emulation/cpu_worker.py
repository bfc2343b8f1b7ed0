"""vLLM's GPU worker, with only the set-up of its device replaced."""

import contextlib
import pkgutil
from types import SimpleNamespace
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 - vLLM's own no-op streams and events; must come first
from vllm.model_executor.layers.fused_moe.experts.triton_moe import (
    TritonExperts,
    TritonWNA16Experts,
)
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.v1.attention.ops import triton_reshape_and_cache_flash
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import gpu_worker

from moe_autotune.measure.interpreter import adjust_interpreter
from moe_autotune_vllm.emulation import ops  # noqa: F401 - registers the stand-ins
from moe_autotune_vllm.emulation.cpu_platform import MEMORY_BYTES


class _TorchOfAmpere:
    """A stand-in for `torch` that reports an Ampere GPU.

    The KV cache's kernel asks CUDA for a capability, only to choose a tile size.
    """

    cuda = SimpleNamespace(get_device_capability=lambda device=None: (8, 0))

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _sample_without_triton(logits: Any, k: Any, p: Any, *args: Any, **kwargs: Any) -> Any:
    """Sample in plain torch, because the top-k and top-p kernel does not run in the interpreter."""
    return topk_topp_sampler.apply_top_k_top_p_pytorch(logits, k, p)


adjust_interpreter()
for experts_class in (TritonExperts, TritonWNA16Experts):
    experts_class._supports_current_device = staticmethod(lambda: True)
unquantized._get_priority_backends = lambda config: [unquantized.UnquantizedMoeBackend.TRITON]
topk_topp_sampler.apply_top_k_top_p_triton = _sample_without_triton
triton_reshape_and_cache_flash.torch = _TorchOfAmpere()


class EmulatedWorker(gpu_worker.Worker):  # type: ignore[misc]
    """A GPU worker that sets up the CPU as its device."""

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self.init_snapshot = SimpleNamespace(free_memory=MEMORY_BYTES, total_memory=MEMORY_BYTES)
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        gpu_worker.set_random_seed(self.model_config.seed)
        if hasattr(self, "_init_workspace_and_model_runner"):
            self._init_workspace_and_model_runner()
        else:
            # In vLLM 0.30, these steps are part of the method that this one replaces.
            gpu_worker.init_workspace_manager(self.device)
            module = "gpu.model_runner" if self.use_v2_model_runner else "gpu_model_runner"
            runner_class = pkgutil.resolve_name(f"vllm.v1.worker.{module}:GPUModelRunner")
            self.model_runner = runner_class(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

"""Hooks in a vLLM worker: tune before graphs are captured, then count the steps that it serves."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from moe_autotune.engine.boundary import falling_back_to_stock
from moe_autotune.errors import UnsupportedError
from moe_autotune.measure.device import require_accelerator
from moe_autotune.settings import Settings
from moe_autotune.warmup.ranks import server_ranks
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.tuner import Tuner
from moe_autotune_vllm import symbols
from moe_autotune_vllm.counting import count_steps, gathered
from moe_autotune_vllm.description import DESCRIPTION
from moe_autotune_vllm.discovery import find_groups
from moe_autotune_vllm.launch import hook_triton

_TUNER, _TUNED = "_moe_autotune_tuner", "_moe_autotune_tuned"


def attach(worker: Any, settings: Settings) -> None:
    if not isinstance(worker, symbols.gpu_worker.Worker):
        raise UnsupportedError(f"{type(worker).__name__} is not vLLM's GPU worker")
    require_accelerator(worker.device)
    if symbols.envs.VLLM_BATCH_INVARIANT:
        raise UnsupportedError("VLLM_BATCH_INVARIANT needs one config for all token counts")
    if worker.lora_config is not None:
        raise UnsupportedError("LoRA gives the MoE configs another meaning")
    layout = worker.parallel_config
    if layout.enable_elastic_ep or layout.prefill_context_parallel_size > 1:
        raise UnsupportedError("elastic EP and prefill context parallelism are not supported")
    hook_triton()
    _hook_worker_class()
    setattr(worker, _TUNER, Tuner(settings))


def _tune(tuner: Tuner, worker: Any) -> None:
    # After the first time, captured graphs have frozen the configs.
    if vars(worker).get(_TUNED):
        return
    setattr(worker, _TUNED, True)
    layout = worker.parallel_config
    captured = worker.vllm_config.compilation_config.cudagraph_capture_sizes or ()
    server = Server(
        model=worker.model_config.model,
        capture_sizes=[gathered([size] * layout.data_parallel_size, layout) for size in captured],
        config_folders=DESCRIPTION.config_folders(),
    )
    ranks = server_ranks(layout.local_world_size * max(1, layout.data_parallel_size_local))
    with (
        # The KV cache is sized from the warmup's peak memory, which must not include our scratch.
        (symbols.outside_memory_profile or contextlib.nullcontext)(worker),
        # Some backends need a forward context. `set_forward_context` would start a collective under
        # DP.
        symbols.override_forward_context(symbols.create_forward_context(None, worker.vllm_config)),
    ):
        tuner.warm_up(functools.partial(find_groups, worker), server, ranks)


def _start_counting(tuner: Tuner, worker: Any) -> None:
    if counter := tuner.start_counting():
        count_steps(worker, counter)


@functools.cache
def _hook_worker_class() -> None:
    module, worker = symbols.gpu_worker, symbols.gpu_worker.Worker
    # We tune after vLLM's own kernel warmup, which has collectives. It comes after torch.compile
    # and before graph capture.
    module.kernel_warmup = _then(module.kernel_warmup, _tune)
    # Counting starts last, because the engine's warmup steps pass through the model runner too, and
    # are not traffic.
    worker.compile_or_warm_up_model = _then(worker.compile_or_warm_up_model, _start_counting)
    worker.shutdown = _then(worker.shutdown, lambda tuner, worker: tuner.stop_counting())


def _then(original: Callable[..., Any], step: Callable[[Tuner, Any], None]) -> Callable[..., Any]:
    """Returns a worker method that calls `original`, and then our `step` behind the catch-all."""

    @functools.wraps(original)
    def hooked(worker: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(worker, *args, **kwargs)
        if tuner := vars(worker).get(_TUNER):
            with falling_back_to_stock():
                step(tuner, worker)
        return result

    return hooked

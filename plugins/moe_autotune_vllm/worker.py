"""Hooks in a vLLM worker: tune before graphs are captured, then count the steps that it serves."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from moe_autotune.engine.boundary import falling_back_to_stock
from moe_autotune.engine.device import require_accelerator
from moe_autotune.errors import UnsupportedError
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.tuner import LoadedModel, Tuner
from moe_autotune.warmup.ranks import server_ranks
from moe_autotune_vllm import symbols
from moe_autotune_vllm.counting import count_steps, gathered
from moe_autotune_vllm.deployment import deployment_of
from moe_autotune_vllm.description import DESCRIPTION
from moe_autotune_vllm.discovery import find_groups
from moe_autotune_vllm.launch import hook_triton

_STATE = "_moe_autotune"


@dataclass
class _State:
    """The plugin's state in one worker."""

    tuner: Tuner
    model: LoadedModel | None = None
    """It is set from the first warmup on. Captured graphs have then frozen the configs."""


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
    setattr(worker, _STATE, _State(Tuner(settings)))


def option_of(config: Any, name: str) -> Any:
    """Implements `Option`. vLLM keeps each option in one of the sections of its config."""
    sections = ("parallel", "load", "model", "kernel", "scheduler")
    owners = [config, *(getattr(config, f"{section}_config", None) for section in sections)]
    return next((getattr(owner, name) for owner in owners if hasattr(owner, name)), None)


def _loaded_model(worker: Any) -> LoadedModel:
    layout = worker.parallel_config
    captured = worker.vllm_config.compilation_config.cudagraph_capture_sizes or ()
    server = Server(
        model=worker.model_config.model,
        capture_sizes=[gathered([size] * layout.data_parallel_size, layout) for size in captured],
        config_folders=DESCRIPTION.config_folders(),
        deployment=deployment_of(functools.partial(option_of, worker.vllm_config), os.environ),
    )

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        # Some backends need this. `set_forward_context` would start a collective under DP.
        forward = symbols.create_forward_context(None, worker.vllm_config)
        # The KV cache is sized from the warmup's peak memory, which must not include our scratch.
        unprofiled = (symbols.outside_memory_profile or contextlib.nullcontext)(worker)
        with unprofiled, symbols.override_forward_context(forward):
            yield

    on_host = layout.local_world_size * max(1, layout.data_parallel_size_local)
    ranks = functools.partial(server_ranks, on_host, None)
    find = functools.partial(find_groups, worker)
    return LoadedModel(find, server, ranks, context)


def _around_kernel_warmup(state: _State, worker: Any, original: Callable[[], None]) -> None:
    """vLLM's own has collectives and runs FlashInfer's tuner. Graph capture comes after it."""
    if state.model is None:
        with falling_back_to_stock():
            state.model = _loaded_model(worker)
        if state.model:
            return state.tuner.before_capture(state.model, original)
    return original()


def _around_warmup(state: _State, worker: Any, original: Callable[[], object]) -> object:
    """Counting starts last, as the engine's warmup steps pass through the model runner too."""
    result = _watched(state, worker, original)
    with falling_back_to_stock():
        if state.model and (counter := state.tuner.after_capture(state.model)):
            count_steps(worker, counter)
    return result


def _watched(state: _State, worker: Any, original: Callable[[], object]) -> object:
    with state.tuner.watching():
        return original()


def _around_shutdown(state: _State, worker: Any, original: Callable[[], None]) -> None:
    original()
    with falling_back_to_stock():
        state.tuner.stop_counting()


@functools.cache
def _hook_worker_class() -> None:
    module, worker = symbols.gpu_worker, symbols.gpu_worker.Worker
    _hook(module, "kernel_warmup", _around_kernel_warmup)
    _hook(worker, "determine_available_memory", _watched)
    _hook(worker, "compile_or_warm_up_model", _around_warmup)
    _hook(worker, "shutdown", _around_shutdown)


def _hook(owner: Any, name: str, around: Callable[[_State, Any, Callable[[], Any]], Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(worker: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, worker, *args, **kwargs)
        return around(state, worker, call) if (state := vars(worker).get(_STATE)) else call()

    setattr(owner, name, hooked)

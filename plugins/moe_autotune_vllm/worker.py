"""Hooks in a vLLM worker: tune before graphs are captured, then count the steps that it serves."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from moe_autotune.engine.boundary import (
    falling_back_to_stock,
    keeping_the_backend,
    keeping_the_tactics,
)
from moe_autotune.errors import UnsupportedError
from moe_autotune.measure.device import device_name, require_accelerator
from moe_autotune.settings import Settings
from moe_autotune.warmup import probation, tactics
from moe_autotune.warmup.ranks import server_ranks
from moe_autotune.warmup.server import Server
from moe_autotune.warmup.tuner import Tuner
from moe_autotune_vllm import symbols
from moe_autotune_vllm.choice import Swapping, choose_backend
from moe_autotune_vllm.counting import count_steps, gathered
from moe_autotune_vllm.description import DESCRIPTION
from moe_autotune_vllm.discovery import find_groups
from moe_autotune_vllm.launch import hook_triton

_STATE = "_moe_autotune"


@dataclass
class _State:
    """The plugin's state in one worker."""

    settings: Settings
    tuner: Tuner
    swapping: Swapping | None = None
    tactics_entry: str = ""
    """The crash journal's entry for the tactics that this start has restored."""
    has_tuned: bool = False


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
    state = _State(settings, Tuner(settings))
    setattr(worker, _STATE, state)
    with keeping_the_backend():
        state.swapping = choose_backend(worker, settings)


def _restore_tactics(state: _State, worker: Any) -> None:
    if not state.has_tuned:
        ranks, device = server_ranks(1, step="tactics"), device_name(worker.device)
        with keeping_the_tactics():
            find = functools.partial(find_groups, worker)
            state.tactics_entry = tactics.restore(state.settings, "vllm", device, ranks, find)


def _tune(state: _State, worker: Any) -> None:
    # After the first time, captured graphs have frozen the configs.
    if state.has_tuned:
        return
    state.has_tuned = True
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
        state.tuner.warm_up(functools.partial(find_groups, worker), server, ranks)


def _start_counting(state: _State, worker: Any) -> None:
    if counter := state.tuner.start_counting():
        count_steps(worker, counter)
    state.tuner.record_tactics()


def _end_probation(state: _State, worker: Any) -> None:
    if state.swapping:
        state.swapping.end()
    probation.end(state.tactics_entry)
    state.swapping, state.tactics_entry = None, ""


def _stop(state: _State, worker: Any) -> None:
    state.tuner.stop_counting()


@functools.cache
def _hook_worker_class() -> None:
    module, worker = symbols.gpu_worker, symbols.gpu_worker.Worker
    # We tune after vLLM's own kernel warmup, which has collectives and runs FlashInfer's tuner. It
    # comes after torch.compile and before graph capture.
    module.kernel_warmup = _with_steps(module.kernel_warmup, [_tune], first=[_restore_tactics])
    # Counting starts last, because the engine's warmup steps pass through the model runner too, and
    # are not traffic.
    last = [_end_probation, _start_counting]
    worker.compile_or_warm_up_model = _with_steps(worker.compile_or_warm_up_model, last)
    worker.shutdown = _with_steps(worker.shutdown, [_stop])


_Step = Callable[[_State, Any], None]


def _with_steps(
    original: Callable[..., Any], then: Sequence[_Step], first: Sequence[_Step] = ()
) -> Callable[..., Any]:
    """Returns a worker method that runs our steps around `original`, each behind the catch-all."""

    def run(steps: Sequence[_Step], worker: Any) -> None:
        if state := vars(worker).get(_STATE):
            for step in steps:
                with falling_back_to_stock():
                    step(state, worker)

    @functools.wraps(original)
    def hooked(worker: Any, *args: Any, **kwargs: Any) -> Any:
        run(first, worker)
        result = original(worker, *args, **kwargs)
        run(then, worker)
        return result

    return hooked

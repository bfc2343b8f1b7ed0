"""Hooks in a vLLM worker: tune before graphs are captured, then count the steps that it serves."""

import atexit
import functools
import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from moe_autotune.errors import UnsupportedError
from moe_autotune.records import LayerShape
from moe_autotune.settings import Settings
from moe_autotune.store.writer import CacheWriter
from moe_autotune.warmup.layer import Server
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.steps import warm_up
from moe_autotune.workload.counter import StepCounter
from moe_autotune_vllm import symbols
from moe_autotune_vllm.launch import hook_launches
from moe_autotune_vllm.layers import find_adapters
from moe_autotune_vllm.plugin import falling_back_to_stock

_TUNER = "_moe_autotune_tuner"
_LAST_SAVE_TIMEOUT_S = 2.0
_warmups = itertools.count()


def attach(worker: Any, settings: Settings) -> None:
    if not isinstance(worker, symbols.gpu_worker.Worker):
        raise UnsupportedError(f"{type(worker).__name__} is not vLLM's GPU worker")
    if worker.parallel_config.enable_elastic_ep:
        raise UnsupportedError("elastic EP is not supported")
    hook_launches()
    _hook_worker_class()
    setattr(worker, _TUNER, _Tuner(settings))


def counting(prepare_inputs: Callable[..., Any], counter: StepCounter) -> Callable[..., Any]:
    """In the model runner, because a layer's Python code does not run when a graph replays."""
    count = counter.count
    # Otherwise padded rows are routed like any other, and cost as much.
    skips_padding = symbols.envs.VLLM_MOE_SKIP_PADDING

    @functools.wraps(prepare_inputs)
    def counted(*args: Any, **kwargs: Any) -> Any:
        batch = prepare_inputs(*args, **kwargs)
        padded = batch.num_tokens_after_padding
        count(batch.num_tokens if skips_padding else padded, padded)
        return batch

    return counted


class _Tuner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tuned = False
        self._to_count: list[LayerShape] = []
        self._counting: tuple[StepCounter, CacheWriter] | None = None

    def tune(self, worker: Any) -> None:
        if self._tuned:  # captured graphs have frozen the configs by now
            return
        self._tuned = True
        server = Server(
            model=worker.model_config.model,
            capture_sizes=worker.vllm_config.compilation_config.cudagraph_capture_sizes or (),
            config_folders=[Path(inspect.getfile(symbols.stock_config)).parent / "configs"],
        )
        # The KV cache is sized from the warmup's peak, and our scratch is no part of serving.
        with symbols.outside_memory_profile(worker):
            find = functools.partial(find_adapters, worker)
            self._to_count = warm_up(find, server, self._settings, _ranks(worker))

    def start_counting(self, worker: Any) -> None:
        if self._counting or not self._to_count:
            return
        writer = CacheWriter(self._settings.cache)
        counter = StepCounter(self._to_count, self._settings.workload, writer.id, writer.add)
        runner = worker.model_runner
        runner.prepare_inputs = counting(runner.prepare_inputs, counter)
        self._counting = counter, writer
        counter.start()
        atexit.register(self.stop_counting)

    def stop_counting(self, worker: Any = None) -> None:
        if self._counting:
            counter, writer = self._counting
            counter.stop()
            writer.flush(_LAST_SAVE_TIMEOUT_S)


def _ranks(worker: Any) -> Ranks:
    number = next(_warmups)  # a process may start several engines on one store
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Ranks()
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"moe_autotune/{number}", c10d._get_default_store())
    on_host = worker.parallel_config.local_world_size
    return Ranks(store, dist.get_rank(), dist.get_world_size(), on_host)


@functools.cache
def _hook_worker_class() -> None:
    module = symbols.gpu_worker
    # After the original, which has collectives. It follows torch.compile and precedes capture.
    module.kernel_warmup = _then(module.kernel_warmup, _Tuner.tune)
    # The engine's warmup steps pass through the model runner too, and are not traffic.
    warm_up_model = module.Worker.compile_or_warm_up_model
    module.Worker.compile_or_warm_up_model = _then(warm_up_model, _Tuner.start_counting)
    module.Worker.shutdown = _then(module.Worker.shutdown, _Tuner.stop_counting)


def _then(original: Callable[..., Any], step: Callable[[_Tuner, Any], None]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(worker: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(worker, *args, **kwargs)
        if tuner := vars(worker).get(_TUNER):
            with falling_back_to_stock():
                step(tuner, worker)
        return result

    return hooked

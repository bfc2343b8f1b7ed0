"""Counts steps in vLLM's model runner: a layer's Python code does not run when a graph replays."""

import functools
from collections.abc import Callable
from typing import Any

from moe_autotune.workload.counter import StepCounter
from moe_autotune_vllm import symbols

Function = Callable[..., Any]

_V1_STEP = "_determine_batch_execution_and_padding"


def count_steps(worker: Any, counter: StepCounter) -> None:
    runner = worker.model_runner
    if hasattr(runner, _V1_STEP):  # vLLM 0.30's older runner
        setattr(runner, _V1_STEP, counter.after(getattr(runner, _V1_STEP), _of_v1_step))
    elif worker.parallel_config.data_parallel_size > 1:
        # Not `prepare_inputs`: a rank without requests skips it, yet runs the others' tokens.
        module = symbols.model_runner
        module.dispatch_cg_and_sync_dp = counter.after(module.dispatch_cg_and_sync_dp, _gathered)
    else:
        runner.prepare_inputs = counting(runner.prepare_inputs, counter)


def counting(prepare_inputs: Function, counter: StepCounter) -> Function:
    # Otherwise padded rows are routed like any other, and cost as much.
    skips_padding = symbols.envs.VLLM_MOE_SKIP_PADDING
    return counter.after(prepare_inputs, functools.partial(_of_batch, skips_padding))


def _of_batch(skips_padding: bool, batch: Any, *call: Any) -> tuple[int, int]:
    padded = batch.num_tokens_after_padding
    return batch.num_tokens if skips_padding else padded, padded


def _gathered(result: Any, *call: Any) -> tuple[int, int]:
    _, sync = result
    tokens = sum(sync.num_tokens_across_dp.tolist()) if sync else 0  # a tensor on the CPU
    return tokens, tokens


def _of_v1_step(result: Any, *call: Any) -> tuple[int, int]:
    _, batch, _, across_dp, *_ = result
    tokens = batch.num_tokens if across_dp is None else sum(across_dp.tolist())
    return tokens, tokens

"""Counts steps in vLLM's model runner: a layer's Python code does not run when a graph replays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from moe_autotune.monitor.counter import StepCounter
from moe_autotune_vllm import symbols

Function = Callable[..., Any]

_V1_STEP = "_determine_batch_execution_and_padding"


def count_steps(worker: Any, counter: StepCounter) -> None:
    runner, layout = worker.model_runner, worker.parallel_config
    # Only the older model runner of vLLM 0.30 has this method.
    if hasattr(runner, _V1_STEP):
        tokens_of = functools.partial(_of_v1_step, layout)
        setattr(runner, _V1_STEP, counter.after(getattr(runner, _V1_STEP), tokens_of, ahead=True))
    elif layout.data_parallel_size > 1:
        # We cannot hook `prepare_inputs`, because a rank without requests skips it, and yet runs
        # the other ranks' tokens.
        module, tokens_of = symbols.model_runner, functools.partial(_of_dp_step, layout)
        module.dispatch_cg_and_sync_dp = counter.after(
            module.dispatch_cg_and_sync_dp, tokens_of, ahead=True
        )
    else:
        runner.prepare_inputs = counting(runner.prepare_inputs, counter)


def counting(prepare_inputs: Function, counter: StepCounter) -> Function:
    # Unless the kernel skips them, padded rows are routed like any other and cost as much.
    skips_padding = symbols.envs.VLLM_MOE_SKIP_PADDING
    return counter.after(prepare_inputs, functools.partial(_of_batch, skips_padding), ahead=True)


def _of_batch(skips_padding: bool, batch: Any, *call: Any) -> tuple[int, int]:
    padded = batch.num_tokens_after_padding
    return batch.num_tokens if skips_padding else padded, padded


def gathered(per_rank: Sequence[int], layout: Any) -> int:
    """Returns the tokens that the kernel sees, from all data-parallel ranks.

    Sequence parallelism pads each rank's tokens to a multiple of TP.
    """
    step = layout.tensor_parallel_size if layout.use_sequence_parallel_moe else 1
    return sum(-(-tokens // step) * step for tokens in per_rank)


def _of_dp_step(layout: Any, result: Any, *call: Any) -> tuple[int, int]:
    _, sync = result
    # The tensor is on the CPU, so reading it does not wait for the device.
    tokens = gathered(sync.num_tokens_across_dp.tolist(), layout) if sync else 0
    return tokens, tokens


def _of_v1_step(layout: Any, result: Any, *call: Any) -> tuple[int, int]:
    _, batch, _, across_dp, *_ = result
    tokens = batch.num_tokens if across_dp is None else gathered(across_dp.tolist(), layout)
    return tokens, tokens

"""What an engine's worker needs from kernels that the dry device does not run."""

import functools
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from moe_autotune.backends import backend_curve
from moe_autotune.families.own_names import DECODE, GROUPED
from moe_autotune.kernels import decode_device, grouped_device
from moe_autotune.measure import own_check, runner
from moe_autotune.measure.check import Match
from tests.dry import device

_TRITON_KNOBS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
_TRITON_DEFAULTS = {"num_warps": 4, "num_stages": 3}
_OWN_KNOBS = (
    *("BM", "BN", "BK", "UNROLL", "SLOTS", "TILES", "ORDER", "GROUP", "SWAP", "STAGES"),
    "num_warps",
)
_MARLIN_TILE = ("thread_k", "thread_n", "blocks_per_sm")
_READ_EVERY_S = 0.1
_SCRATCH_BYTES = 1 << 30
"""What a check takes for a moment. The tests' own batches are too small to move a KV cache."""


SLOW_FAMILY = "TEST_SLOW_FAMILY"
"""The variable that makes one kernel family, `triton` or `marlin`, take three times as long."""


def gemm_ms(config: dict[str, Any], rows: int) -> float:
    """A made-up time. Configs differ by up to 60%, and differently at each doubling of rows."""
    identity = repr((sorted(config.items()), rows.bit_length()))
    luck = random.Random(identity).random()
    return (0.05 + rows / 50_000) * (1 + 0.6 * luck)


def own_gemm_ms(family: str, config: dict[str, Any], rows: int) -> float:
    """At top-8, the decode kernel is made to win up to 4 tokens and the backend around 64."""
    luck = 1 + 0.15 * random.Random(repr(sorted(config.items()))).random()
    if family == DECODE:
        return (0.01 + rows / 1500) * luck
    return (0.035 + rows / 80_000) * luck * (3 if 360 < rows < 730 else 1)


def stand_in(engine: str, note: Callable[..., None]) -> None:
    """`note` is told of each MoE GEMM that the device runs, and of each rule that is broken."""
    pass_the_output_check()
    time_our_kernels()
    {"vllm": _in_vllm, "sglang": _in_sglang}[engine]()
    threading.Thread(target=_read_device, args=(note,), daemon=True).start()


def pass_the_output_check() -> None:
    """There is no output to compare. Both candidates are still launched."""

    def compare(ours: Any, *others: Any, **options: Any) -> Match:
        ours.new_empty(_SCRATCH_BYTES // ours.element_size())
        return Match.SAME

    vars(runner)["compare_outputs"] = vars(backend_curve)["compare_outputs"] = compare
    vars(own_check).update(compare_outputs=compare, match_of_errors=compare)


@functools.cache
def time_our_kernels() -> None:
    for gemm in ("up", "down"):
        _time_ours(getattr(decode_device, f"decode_{gemm}"), DECODE, gemm)
        _time_ours(getattr(grouped_device, f"grouped_{gemm}"), GROUPED, gemm)


def _time_ours(kernel: Any, family: str, gemm: str) -> None:
    launch = kernel.run

    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        config = {knob: given[knob] for knob in _OWN_KNOBS if knob in given}
        rows = given["ids"].numel() if family == DECODE else given["pairs"]
        label = {"gemm": gemm, "rows": rows, "config": config}
        with device.launches_take(own_gemm_ms(family, config, rows), label):
            return launch(*args, **kwargs)

    kernel.run = run


def _read_device(note: Callable[..., None]) -> None:
    while True:
        if runs := device.take_runs():
            note("ran", runs=[{**run.label, "replayed": run.replayed} for run in runs])
        for rule in device.take_broken_rules():
            note("broke_rule", rule=rule)
        time.sleep(_READ_EVERY_S)


def _as_gemm(config: dict[str, Any], rows: int, *, is_down: bool) -> Any:
    """`rows` is the token count times top-k."""
    label = {"gemm": "down" if is_down else "up", "rows": rows, "config": config}
    family = "marlin" if "block_size_m" in config else "triton"
    slowdown = 3 if os.environ.get(SLOW_FAMILY) == family else 1
    return device.launches_take(slowdown * gemm_ms(config, rows), label)


def _time_triton(kernel: Any) -> None:
    launch = kernel.run

    def run(*args: Any, **kwargs: Any) -> Any:
        given = _TRITON_DEFAULTS | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        config = {knob: given[knob] for knob in (*_TRITON_KNOBS, *_TRITON_DEFAULTS)}
        with _as_gemm(config, given["num_valid_tokens"], is_down=bool(given["MUL_ROUTED_WEIGHT"])):
            return launch(*args, **kwargs)

    kernel.run = run


def _time_marlin(gemm: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gemm)
    def timed(*args: Any, **given: Any) -> Any:
        config = {knob: given[knob] for knob in _MARLIN_TILE if knob in given}
        config["block_size_m"] = given["moe_block_size"]
        with _as_gemm(config, given["size_m"] * given["top_k"], is_down=given["mul_topk_weights"]):
            return gemm(*args, **given)

    return timed


def _in_vllm() -> None:
    from vllm import _custom_ops as ops
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    from moe_autotune_vllm import symbols

    _time_triton(symbols.kernel)
    _time_triton(symbols.grouped_kernel)
    ops.moe_wna16_marlin_gemm = _time_marlin(ops.moe_wna16_marlin_gemm)
    read_output = AsyncOutput.get_output

    def with_sampled_tokens(output: Any) -> Any:
        output.num_sampled_tokens_np.fill(1)
        output.sampled_token_ids.fill(1)
        return read_output(output)

    AsyncOutput.get_output = with_sampled_tokens


def _in_sglang() -> None:
    import torch
    from sgl_kernel import elementwise

    from moe_autotune_sglang import symbols

    _time_triton(symbols.kernel)
    _time_triton(symbols.grouped_kernel)
    # Marlin's GEMM would take nvcc many minutes to build, and the device would not run it.
    symbols.marlin_moe.moe_wna16_marlin_gemm = _time_marlin(lambda _, out, *a, **k: out.zero_())
    # FlashInfer's norms are CuTe DSL kernels, whose loader needs more of a driver than this one is.
    elementwise._has_flashinfer = False
    sample = symbols.ModelRunner.sample

    def with_sampled_tokens(*call: Any, **named: Any) -> Any:
        tokens = sample(*call, **named)
        return tokens.copy_(torch.ones(tokens.shape, dtype=tokens.dtype))

    symbols.ModelRunner.sample = with_sampled_tokens

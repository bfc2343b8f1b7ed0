"""What the benchmark adds to each of an engine's workers, at the moment that it loads weights."""

import functools
import time
import traceback
from collections.abc import Iterable
from typing import Any

import torch
import triton

from moe_autotune import tuner
from moe_autotune.monitor.summary import Summary
from moe_autotune.offline.random_weights import fill
from starting import notes

_MOE_FOLDERS = ("/layers/fused_moe/", "/layers/moe/")


def fill_experts(modules: Iterable[Any], moe_class: type, hidden_size: int) -> None:
    """The engines' own dummy weights give outputs that are too small to check a candidate by."""
    device = torch.device("cuda", torch.cuda.current_device())
    for seed, module in enumerate(m for m in modules if isinstance(m, moe_class)):
        fill(module, hidden_size, device, seed)


@functools.cache
def watch() -> None:
    """Takes notes of every Triton kernel that this process builds or loads, and of our warmups."""
    triton.knobs.compilation.listener = _note_compilation
    warm_up = tuner.warm_up  # type: ignore[attr-defined]

    def noted(*call: Any) -> Any:
        began, free_bytes, budget = time.monotonic(), _free_bytes(), call[-1]
        led = []
        try:
            return (led := warm_up(*call))
        finally:
            notes.write(
                "warmed_up",
                seconds=time.monotonic() - began - budget.engine_builds_s,
                engine_builds_s=budget.engine_builds_s,
                device=torch.cuda.current_device(),
                kept_bytes=free_bytes - torch.cuda.mem_get_info()[0],
                groups=[coverage(summary) for summary in led],
            )

    tuner.warm_up = noted  # type: ignore[attr-defined,assignment]


def coverage(summary: Summary) -> dict[str, Any]:
    return {"planned": summary.planned, "decided": summary.decided, "timings": summary.timings}


def _note_compilation(*, src: Any, **_: Any) -> None:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    in_moe_layer = any(folder in file for file in files for folder in _MOE_FOLDERS)
    notes.write("compiled", kernel=src.name, in_moe_layer=in_moe_layer)


def _free_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]

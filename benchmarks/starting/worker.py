"""What the benchmark adds to each of an engine's workers, at the moment that it loads weights."""

import functools
import time
import traceback
from collections.abc import Iterable
from typing import Any

import torch
import triton

from moe_autotune import tuner
from moe_autotune.engine.front import Front
from moe_autotune.families.own_names import kernel_source
from moe_autotune.monitor.summary import Summary
from moe_autotune.offline.random_weights import fill
from starting import notes

_MOE_FOLDERS = ("/layers/fused_moe/", "/layers/moe/")


def fill_experts(modules: Iterable[Any], moe_class: type, hidden_size: int) -> None:
    """The engines' own dummy weights give outputs that are too small to check a candidate by."""
    device = torch.device("cuda", torch.cuda.current_device())
    for seed, module in enumerate(m for m in modules if isinstance(m, moe_class)):
        fill(module, hidden_size, device, seed)


class _Captures:
    """Notes which kernel serves each call that the engine captures in a graph after our warmup."""

    def __init__(self) -> None:
        self.backend, self.is_ours = "", False
        serve = Front.serve

        def noted(front: Front, read: Any, hidden: torch.Tensor, *rest: Any) -> Any:
            output, tokens = serve(front, read, hidden, *rest), hidden.size(0)
            if self.backend and not self.is_ours and torch.cuda.is_current_stream_capturing():
                source = (
                    self.backend if output is None else kernel_source(front.winners[tokens].family)
                )
                notes.write("captured", served={tokens: source})
            return output

        Front.serve = noted  # type: ignore[assignment]


@functools.cache
def watch() -> None:
    """Takes notes of every Triton kernel that this process builds or loads, and of our warmups."""
    triton.knobs.compilation.listener = _note_compilation
    warm_up, captures = tuner.warm_up, _Captures()  # type: ignore[attr-defined]

    def noted(*call: Any) -> Any:
        began, free_bytes, budget = time.monotonic(), _free_bytes(), call[-1]
        led, (find, server, *rest) = [], call
        captures.is_ours = True

        def find_and_note() -> Any:
            groups = find()
            if backends := [getattr(group, "beneath", group) for group in groups]:
                captures.backend = backends[0].kernel_source
                notes.write("graphs", served=dict.fromkeys(server.capture_sizes, captures.backend))
            return groups

        try:
            return (led := warm_up(find_and_note, server, *rest))
        finally:
            captures.is_ours = False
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

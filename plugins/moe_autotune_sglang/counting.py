"""Counts steps in SGLang's model runner: a layer's code does not run when a graph replays."""

import bisect
import sys
from pathlib import Path
from typing import Any

from moe_autotune.monitor.counter import StepCounter
from moe_autotune_sglang import symbols

_HTTP_SERVERS = ("launch_server", "sglang")


def count_steps(runner: Any, counter: StepCounter) -> None:
    # A spawned scheduler has its parent's command line, which tells how the server was started.
    over_http = Path(sys.argv[0]).stem in _HTTP_SERVERS
    warms_up = over_http and not symbols.option(runner, "skip_server_warmup")
    dp_size, masked = symbols.get_parallel().attn_dp_size, masks_padding(runner)
    steps = Steps(runner, dp_size, warms_up=warms_up, masks_padding=masked)
    runner.forward = counter.after(runner.forward, steps.tokens)


def masks_padding(runner: Any) -> bool:
    """Whether the rows that pad a decode graph are sent to no expert.

    SGLang does that only under DP attention. With EP alone, it tells the router the real count only
    behind an all-to-all exchange, where nothing is tuned.
    """
    layout = symbols.get_parallel()
    if layout.attn_dp_size == 1 or symbols.option(runner, "speculative_algorithm"):
        return False
    if layout.moe_ep_size > 1:
        return bool(symbols.ep_skips_padding)
    model_agrees = getattr(runner, "moe_skips_dp_pad_rows", True)
    return bool(symbols.dp_skips_padding and symbols.dp_skips_padding() and model_agrees)


class Steps:
    """Reads a step's token counts from SGLang's batch, and leaves out the server's own requests."""

    def __init__(
        self, runner: Any, dp_size: int, *, warms_up: bool, masks_padding: bool = False
    ) -> None:
        """`warms_up` says whether the first request is one that the server sends to itself."""
        self._runner, self._dp_size, self._masks_padding = runner, dp_size, masks_padding
        self._own_requests: list[str] | None = None if warms_up else []
        self._health_check: str = symbols.health_check_prefix

    def tokens(self, output: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
        """Returns a step's real and padded token counts.

        Under DP attention, padding counts as real unless SGLang sends it to no expert.
        """
        batch = args[0] if args else kwargs["forward_batch"]
        if requests := batch.rids:
            if self._own_requests is None:
                self._own_requests = list(requests)
            if requests == self._own_requests or (
                len(requests) == 1 and requests[0].startswith(self._health_check)
            ):
                return 0, 0
        # DP attention gathers the tokens of all ranks. Their sum is set in every batch but a decode
        # graph's.
        if batch.global_dp_buffer_len:
            tokens = batch.global_dp_buffer_len
        elif output.can_run_graph:
            tokens = self._captured_size(batch)
        else:
            tokens = len(batch.input_ids)
        if self._masks_padding and output.can_run_graph and batch.forward_mode.is_cuda_graph():
            return min(sum(batch.original_global_num_tokens_cpu), tokens), tokens
        return (min(len(batch.input_ids), tokens) if self._dp_size == 1 else tokens), tokens

    def _captured_size(self, batch: Any) -> int:
        if batch.forward_mode.is_cuda_graph():
            graphs = self._runner.decode_cuda_graph_runner
            width = getattr(graphs, "captured_req_width", None) or graphs.num_tokens_per_bs
            return int(graphs.bs * width * self._dp_size)
        sizes = self._runner.prefill_cuda_graph_runner.capture_num_tokens
        return int(sizes[bisect.bisect_left(sizes, len(batch.input_ids))])

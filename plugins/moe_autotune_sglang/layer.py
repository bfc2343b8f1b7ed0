"""Describes one of SGLang's MoE layers to the core, and runs its local experts."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from moe_autotune.hosting.layer import Backend, Slot
from moe_autotune.records import LayerShape
from moe_autotune_sglang import symbols


class SglangLayer:
    skips_padding = False

    def __init__(
        self, module: Any, device: torch.device, shape: LayerShape, backend: Backend, slot: Slot
    ) -> None:
        self.module, self.device, self.shape = module, device, shape
        self.backend, self.slot = backend, slot
        self.padded_hidden_size: int = module.moe_runner_config.hidden_size
        first = module.moe_ep_rank * shape.local_experts
        self.local_expert_ids: Sequence[int] = range(first, first + shape.local_experts)
        config = module.moe_runner_config
        self.signature: Hashable = config.apply_router_weight_on_input, config.no_combine
        self.router: Any = None
        """The config of the model's top-k, for a backend that routes by itself."""

    def select(
        self, hidden: torch.Tensor, logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.router is not None:
            return logits, logits
        shape = self.shape
        # Not the model's router: that records expert load, and may be under torch.compile.
        weights, ids = symbols.fused_topk(hidden, logits, shape.topk, True)
        if shared := shape.fused_shared:  # they take the last slots, and receive every token
            last = torch.arange(shared, dtype=ids.dtype, device=ids.device) + shape.num_experts
            ids = torch.cat([ids, last.expand(len(ids), -1)], dim=1)
            weights = torch.nn.functional.pad(weights, (0, shared), value=1)
        # Under EP, this turns the ids into the rank's own, with -1 for other ranks' experts.
        routed = self.module.dispatcher.dispatch(hidden, symbols.TopKOutput(weights, ids, logits))
        return routed.topk_output.topk_weights, routed.topk_output.topk_ids

    def run(self, hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if self.router is not None:
            routing = symbols.BypassedTopKOutput(hidden, weights, self.router)
        else:  # Marlin reads the logits' length, and nothing else of them
            routing = symbols.TopKOutput(weights, ids, weights)
        with _locally(self.module.moe_runner_config):
            output = self.module.run_moe_core(symbols.DispatchOutput(hidden, None, routing))
        result: torch.Tensor = output.hidden_states
        return result.flatten(1)


@contextlib.contextmanager
def _locally(config: Any) -> Iterator[None]:
    """Without overwriting the input, and without symmetric memory, which takes a collective."""
    allocator = symbols.allocator
    before = config.inplace, allocator.is_symmetric_memory_enabled
    config.inplace, allocator.is_symmetric_memory_enabled = False, lambda: False
    try:
        yield
    finally:
        config.inplace, allocator.is_symmetric_memory_enabled = before

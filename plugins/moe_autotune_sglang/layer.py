"""Describes one of SGLang's MoE layers to the core, and runs its local experts."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from moe_autotune.engine.front import Slot
from moe_autotune.engine.layer import Backend, TopK
from moe_autotune.records import LayerShape
from moe_autotune_sglang import symbols
from moe_autotune_sglang.slots import LayerSlot


class SglangLayer:
    """One of SGLang's `FusedMoE` modules, as a `Layer`."""

    skips_padding, ids_are_local = False, True

    def __init__(
        self,
        module: Any,
        device: torch.device,
        shape: LayerShape,
        backend: Backend,
        slot: LayerSlot,
    ) -> None:
        self.module, self.device, self.shape = module, device, shape
        self.backend, self.front = backend, slot.front
        self.slot: Slot = slot
        self.padded_hidden_size: int = module.moe_runner_config.hidden_size
        first = module.moe_ep_rank * shape.local_experts
        self.local_expert_ids: Sequence[int] = range(first, first + shape.local_experts)
        config = module.moe_runner_config
        self.signature: Hashable = config.apply_router_weight_on_input, config.no_combine
        self.router: Any = None
        """The config of the model's top-k, for a backend that routes by itself."""
        self._weights_dtype = torch.float32

    def imitate(self, custom_routing: Callable[..., Any] | None) -> None:
        """Pass top-k weights in the type that the model's own router gives.

        Llama 4's router gives 16-bit weights, and the kernel specializes on their type.
        """
        if custom_routing is not None:
            shape, dtype = self.shape, getattr(torch, self.shape.dtype)
            hidden, logits = (
                torch.zeros((1, width), dtype=dtype, device=self.device)
                for width in (shape.hidden_size, shape.num_experts)
            )
            weights, _ = custom_routing(
                hidden_states=hidden, gating_output=logits, topk=shape.topk, renormalize=False
            )
            self._weights_dtype = weights.dtype
            self.signature = self.signature, weights.dtype

    def select(self, hidden: torch.Tensor, logits: torch.Tensor) -> TopK:
        if self.router is not None:
            return logits, logits
        shape = self.shape
        # We avoid the model's router, because it records expert load and may be under
        # torch.compile.
        weights, ids = symbols.fused_topk(hidden, logits, shape.topk, True)
        # Fused shared experts take the last slots, and receive every token.
        if shared := shape.fused_shared:
            last = torch.arange(shared, dtype=ids.dtype, device=ids.device) + shape.num_experts
            ids = torch.cat([ids, last.expand(len(ids), -1)], dim=1)
            weights = torch.nn.functional.pad(weights, (0, shared), value=1)
        # Under EP, this turns the ids into the rank's own, with -1 for other ranks' experts.
        routed = self.module.dispatcher.dispatch(hidden, symbols.TopKOutput(weights, ids, logits))
        return routed.topk_output.topk_weights.to(self._weights_dtype), routed.topk_output.topk_ids

    def run(
        self,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        as_served: bool = False,
    ) -> torch.Tensor:
        # DeepGEMM empties the tensor object that it is given, so it gets a view.
        hidden = hidden.view_as(hidden)
        if self.router is not None:
            routing = symbols.BypassedTopKOutput(hidden, weights, self.router)
        else:
            # Marlin reads only the length of the logits, so the weights can stand in for them.
            routing = symbols.TopKOutput(weights, ids, weights)
        with locally(self.module.moe_runner_config, as_served=as_served):
            output = self.module.run_moe_core(symbols.DispatchOutput(hidden, None, routing))
        result: torch.Tensor = output.hidden_states
        return result.flatten(1)


@contextlib.contextmanager
def locally(config: Any, *, as_served: bool = False) -> Iterator[None]:
    """Turn off, for this block, what would make a lone run of the layer unsafe or slow."""
    changes = [
        # A run in place would overwrite the input.
        (config, "inplace", as_served and config.inplace),
        # Allocating symmetric memory is a collective, which the other ranks would not join.
        (symbols.allocator, "is_symmetric_memory_enabled", lambda: False),
    ]
    if deep_gemm := sys.modules.get(symbols.DEEP_GEMM_COMPILER):
        # Compiling all of DeepGEMM's kernels takes 10 to 20 minutes.
        changes.append((deep_gemm, "_DO_COMPILE_ALL", False))
    with contextlib.ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield

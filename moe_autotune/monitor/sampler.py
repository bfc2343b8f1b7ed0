"""Samples a live layer's routing, with no synchronisation in the serving path.

Whatever a graph captures runs in every step, so the layer only copies its top-k ids to a fixed
buffer. Around some steps the buffer is cleared and then copied to the host, in stream order.
"""

import collections
from typing import Any

import numpy as np
import torch

from moe_autotune.engine.layer import Layer
from moe_autotune.policy.observed import Ints, band_of, step_sums

_UNWRITTEN = -2
_COPIES = 8
"""A copy is free again only when it has been summed, so this many steps are sampled per tick."""


class RoutingSampler:
    """Copies one layer's top-k ids to the host at some steps, and sums the experts' loads."""

    def __init__(self, layer: Layer, max_tokens: int, *, in_front: bool = False) -> None:
        """Hook the layer. This must happen before the engine captures its graphs.

        With `in_front`, the hook is that of our own kernels, which sees every call.
        """
        self.shape, self._layer = layer.shape, layer
        size, on_gpu = (max_tokens, self.shape.topk), layer.device.type != "cpu"
        self._new_event = torch.get_device_module(layer.device).Event if on_gpu else None
        # Buffers that are made outside inference mode may be written in either mode.
        with torch.inference_mode(False):
            self._ids = torch.empty(size, dtype=torch.int32, device=layer.device)
            copies = torch.empty((_COPIES, *size), dtype=torch.int32, pin_memory=on_gpu)
        self._free = collections.deque(copies)
        self._copying = collections.deque[tuple[Any, torch.Tensor, int]]()
        self._copied = collections.deque[tuple[torch.Tensor, int]]()
        self._watching = False
        self.sums: dict[int, Ints] = {}
        """The `Routing.sums` of each band of token counts."""
        (layer.front if in_front else layer.slot).observe = self._record

    def between_steps(self, real_tokens: int) -> None:
        """Collect the last step's ids, and prepare to sample the next step.

        `real_tokens` are those of the step that ran since the last call. If it is 0, that step is
        left out.
        """
        if self._watching and real_tokens:
            copy, event = self._free.popleft(), self._new_event and self._new_event()
            copy.copy_(self._ids, non_blocking=True)
            if event:
                event.record()
            self._copying.append((event, copy, real_tokens))
        while self._copying and (not self._copying[0][0] or self._copying[0][0].query()):
            self._copied.append(self._copying.popleft()[1:])
        self._watching = bool(self._free)
        if self._watching:
            self._ids.fill_(_UNWRITTEN)

    def add_up(self) -> None:
        """Add the copied steps to `sums`, in the background. No expert's identity is kept."""
        while self._copied:
            copy, real_tokens = self._copied.popleft()
            ids = copy.numpy()[:real_tokens]
            # Padding comes last, or goes to expert -1. Among local ids, -1 is another rank's
            # expert.
            ids = ids[ids[:, 0] >= (-1 if self._layer.ids_are_local else 0)]
            if len(ids):
                loads = np.bincount(ids[ids >= 0], minlength=self.shape.num_experts)
                ours = self._layer.local_expert_ids
                loads = loads[: len(ours)] if self._layer.ids_are_local else loads[list(ours)]
                band = band_of(len(ids))
                self.sums[band] = self.sums.get(band, 0) + step_sums(len(ids), loads)
            self._free.append(copy)

    def _record(self, ids: torch.Tensor) -> None:
        if len(ids) <= len(self._ids) and ids.size(1) >= self.shape.topk:
            # Any columns past top-k are fused shared experts, which are left out.
            self._ids[: len(ids)].copy_(ids[:, : self.shape.topk])

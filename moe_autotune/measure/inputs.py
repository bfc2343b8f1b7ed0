"""Made-up inputs for a layer. They never draw on the engine's random state."""

from dataclasses import dataclass

import numpy as np
import torch

from moe_autotune.measure.adapter import Adapter
from moe_autotune.measure.routing import draw_routing, ids_of
from moe_autotune.policy.observed import OBSERVED, Ints, Observed

_CHOSEN_LOGIT = 12.0
"""Far enough above the others, which are noise around 0, that top-k picks the drawn experts."""


@dataclass(frozen=True)
class RoutingDraw:
    weights: torch.Tensor
    ids: torch.Tensor


class Inputs:
    def __init__(self, adapter: Adapter, seed: int = 0, observed: Observed | None = None) -> None:
        self._adapter, self._seed, self._observed = adapter, seed, observed
        self._dtype: torch.dtype = getattr(torch, adapter.shape.dtype)
        self._rng = np.random.default_rng(seed)
        self._generator: torch.Generator | None = None
        local = list(adapter.local_expert_ids)
        remote = sorted(set(range(adapter.shape.num_experts)) - set(local))
        self._busiest_first = np.array(local + remote)

    def hidden(self, tokens: int) -> torch.Tensor:
        """New values at every call, of the unit scale that an RMS norm gives."""
        device = self._adapter.device
        self._generator = self._generator or torch.Generator(device).manual_seed(self._seed)
        size = (tokens, self._adapter.shape.hidden_size)
        return torch.randn(size, generator=self._generator, dtype=self._dtype, device=device)

    def draw(self, tokens: int, distribution: str) -> Ints:
        """Expert ids, of which this rank's are the first."""
        if self._observed and distribution == OBSERVED:
            return ids_of(self._observed.counts(tokens, self._rng), tokens)
        return draw_routing(self._adapter.shape, tokens, distribution, self._rng)

    def logits(
        self, tokens: int, distribution: str, real_tokens: int | None = None
    ) -> torch.Tensor:
        """Router logits for one draw, in which this rank is the busiest."""
        shape, real_tokens = self._adapter.shape, real_tokens or tokens
        ids = self._busiest_first[self.draw(real_tokens, distribution)]
        logits = np.zeros((tokens, shape.num_experts), dtype=np.float32)
        chosen = _CHOSEN_LOGIT + self._rng.random(ids.shape)
        np.put_along_axis(logits[:real_tokens], ids, chosen, axis=1)
        return torch.from_numpy(logits).to(self._adapter.device)

    def routing(self, hidden: torch.Tensor, distribution: str, real_tokens: int) -> RoutingDraw:
        """Rows past `real_tokens` are padding, and go to expert -1 as they do in serving."""
        if not self._adapter.skips_padding:  # the traffic may have been counted by another engine
            real_tokens = len(hidden)
        logits = self.logits(len(hidden), distribution, real_tokens)
        weights, ids = self._adapter.select(hidden, logits)
        ids[real_tokens:] = -1
        return RoutingDraw(weights, ids)

    def blank(self, tokens: int) -> tuple[torch.Tensor, RoutingDraw]:
        """Inputs of the right sizes and types, for a run whose GEMMs are not launched."""
        shape, device = self._adapter.shape, self._adapter.device
        hidden = torch.empty((tokens, shape.hidden_size), dtype=self._dtype, device=device)
        logits = torch.zeros((tokens, shape.num_experts), device=device)
        return hidden, RoutingDraw(*self._adapter.select(hidden, logits))

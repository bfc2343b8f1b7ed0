"""Made-up inputs for a layer group. They never draw on the engine's random state."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from moe_autotune.engine.group import LayerGroup
from moe_autotune.measure.routing import draw_routing, ids_of
from moe_autotune.policy.observed import OBSERVED, Ints, Observed
from moe_autotune.records import Bucket
from moe_autotune.search.bench import HEATS

_CHOSEN_LOGIT = 12.0
"""A logit so far above the other experts' 0 that top-k picks the drawn experts."""


class RoutingDraw(NamedTuple):
    """The top-k weights and expert ids for one call of a layer."""

    weights: torch.Tensor
    ids: torch.Tensor


class Inputs:
    """A seeded source of hidden states and routing for one layer group."""

    def __init__(
        self,
        group: LayerGroup,
        seed: int = 0,
        observed: Observed | None = None,
        *,
        permuted: bool = True,
    ) -> None:
        """Unless they are `permuted`, all draws at a few tokens pick the same experts."""
        self._group, self._seed, self._observed = group, seed, observed
        self._dtype: torch.dtype = getattr(torch, group.shape.dtype)
        self._rng = np.random.default_rng(seed)
        self._generator: torch.Generator | None = None
        local = list(group.local_expert_ids)
        remote = sorted(set(range(group.shape.num_experts)) - set(local))
        self._local_then_remote = np.array(local, np.int64), np.array(remote, np.int64)
        # A generator of its own leaves the loads of a seed the same, permuted or not.
        self._order = np.random.default_rng([seed, 1]).permutation if permuted else np.asarray

    def hidden(self, tokens: int) -> torch.Tensor:
        """Returns new hidden states at every call, of the unit scale that an RMS norm gives."""
        device = self._group.device
        self._generator = self._generator or torch.Generator(device).manual_seed(self._seed)
        size = (tokens, self._group.shape.hidden_size)
        return torch.randn(size, generator=self._generator, dtype=self._dtype, device=device)

    def draw(self, tokens: int, distribution: str) -> Ints:
        """Returns expert ids for each token, numbered so that this rank's experts come first."""
        if self._observed and distribution == OBSERVED:
            return ids_of(self._observed.counts(tokens, self._rng), tokens)
        return draw_routing(self._group.shape, tokens, distribution, self._rng)

    def logits(
        self, tokens: int, distribution: str, real_tokens: int | None = None
    ) -> torch.Tensor:
        """Returns router logits for one draw, in which this rank is the busiest."""
        shape, real_tokens = self._group.shape, real_tokens or tokens
        busiest_first = np.concatenate([self._order(part) for part in self._local_then_remote])
        ids = busiest_first[self.draw(real_tokens, distribution)]
        logits = np.zeros((tokens, shape.num_experts), dtype=np.float32)
        chosen = _CHOSEN_LOGIT + self._rng.random(ids.shape)
        np.put_along_axis(logits[:real_tokens], ids, chosen, axis=1)
        return torch.from_numpy(logits).to(self._group.device)

    def routing(self, hidden: torch.Tensor, distribution: str, real_tokens: int) -> RoutingDraw:
        """Draw a routing.

        Rows past `real_tokens` are padding and go to expert -1, as in serving.
        """
        # The traffic may have been counted by another engine, which does skip padding.
        if not self._group.skips_padding:
            real_tokens = len(hidden)
        logits = self.logits(len(hidden), distribution, real_tokens)
        weights, ids = self._group.select(hidden, logits)
        ids[real_tokens:] = -1
        return RoutingDraw(weights, ids)

    def blank(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns hidden states, weights and ids, for a run whose output is not used."""
        shape, device = self._group.shape, self._group.device
        hidden = torch.empty((tokens, shape.hidden_size), dtype=self._dtype, device=device)
        logits = torch.zeros((tokens, shape.num_experts), device=device)
        return hidden, *self._group.select(hidden, logits)


class RaceInputs:
    """The hidden states and the draws of routing that one bucket's graphs read.

    Another routing is written into the same tensors, so no graph has to be captured again.
    """

    def __init__(
        self, group: LayerGroup, observed: Observed, bucket: Bucket, distribution: str, calls: int
    ) -> None:
        self._group, self._observed = group, observed
        self._bucket, self._distribution, self._calls = bucket, distribution, calls
        self.hidden = Inputs(group, bucket.tokens).hidden(bucket.tokens)
        self._routing = HEATS
        # A router may return a buffer of its own, which its next call would write over.
        self.draws = [RoutingDraw(d.weights.clone(), d.ids.clone()) for d in self._draw(HEATS)]

    def select(self, routing: int) -> None:
        """Fill `draws` with the routing of this number, which is the same at every return to it."""
        if routing != self._routing:
            self._routing = -1  # Running out of memory below would leave parts of two routings.
            for held, drawn in zip(self.draws, self._draw(routing), strict=True):
                held.weights.copy_(drawn.weights)
                held.ids.copy_(drawn.ids)
            self._routing = routing

    def _draw(self, routing: int) -> Iterator[RoutingDraw]:
        bucket = self._bucket
        inputs = Inputs(self._group, routing << 32 | bucket.tokens, self._observed)
        for _ in range(self._calls):
            yield inputs.routing(self.hidden, self._distribution, bucket.real_tokens)

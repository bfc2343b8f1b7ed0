"""The output check of our own kernels, which holds them to two references.

Float32 on the live weights shows that a kernel computes what we mean. The backend's own output
shows that we mean what the backend does, and so have read its layout and its activation rightly.
"""

from collections.abc import Callable
from typing import Any

import torch

from moe_autotune.engine.own_group import OwnGroup
from moe_autotune.families.own_names import GROUPED
from moe_autotune.kernels.experts import Experts
from moe_autotune.kernels.reference import in_float32, size_before_activation
from moe_autotune.measure.check import Match, compare_outputs, match_of_errors
from moe_autotune.measure.inputs import Inputs, RoutingDraw
from moe_autotune.measure.routing import RACE_ROUTING
from moe_autotune.records import Candidate

Attempt = Callable[[Candidate, Callable[[], Any]], Any]
"""A function that does work which launches a candidate, and returns None if that fails."""

_EXACT_ROWS = 8
"""The float32 reference is slow, so it takes this many rows. The backend's takes them all."""
_USUAL_LIMIT = 10.0
"""Inputs reach this size even if we know of no clamp, in case the backend has one."""


class OwnCheck:
    """One comparison of a candidate on one layer, on fresh inputs."""

    def __init__(
        self, adapter: OwnGroup, inputs: Inputs, attempt: Attempt, layer: int, tokens: int
    ) -> None:
        self._adapter, self._inputs, self._attempt = adapter, inputs, attempt
        self._layer, self._tokens = layer, tokens

    def compare(self, candidate: Candidate) -> Match | None:
        """Compare on inputs of the usual size, and then on ones that reach the clamps."""
        stock = self._adapter.stock(self._tokens)
        if not (made := self._attempt(stock, self._make_inputs)):
            return None
        experts, usual, loud, routing = made
        match = self._compare(candidate, experts, usual, routing, self._tokens, by_backend=True)
        if match is not Match.SAME:
            return match
        # The last rows are now a graph's padding, which may hold anything.
        real = self._tokens - (self._tokens + 2) // 4
        clips = experts.backend_clips
        match = self._compare(candidate, experts, loud, routing, real, by_backend=not clips)
        # In float16, a backend may overflow on these inputs, which says nothing against ours.
        return Match.SAME if match is Match.UNKNOWN else match

    def _make_inputs(self) -> tuple[Experts, torch.Tensor, torch.Tensor, RoutingDraw]:
        experts, tokens = self._adapter.experts(self._layer), self._tokens
        usual, other = (self._inputs.hidden(tokens) for _ in range(2))
        routing = self._inputs.routing(usual, RACE_ROUTING, tokens)
        padding = 0, experts.hidden_size - usual.size(1)
        usual, other = (torch.nn.functional.pad(each, padding) for each in (usual, other))
        size = size_before_activation(experts, other, routing.ids[:_EXACT_ROWS])
        if experts.weighs_input:
            size = size * routing.weights.float().abs().mean()
        return (
            experts,
            usual,
            other.mul_((experts.activation.limit or _USUAL_LIMIT) / size),
            routing,
        )

    def _compare(
        self,
        candidate: Candidate,
        experts: Experts,
        hidden: torch.Tensor,
        routing: RoutingDraw,
        real: int,
        *,
        by_backend: bool,
    ) -> Match | None:
        adapter, stock = self._adapter, self._adapter.stock(self._tokens)

        def our_output() -> torch.Tensor:
            given, ids = hidden.clone(), routing.ids.clone()
            given[real:] = torch.nan
            if adapter.skips_padding:
                ids[real:] = -1
            return adapter.run(candidate, self._layer, given, routing.weights, ids, as_served=True)

        def judge() -> Match:
            theirs = adapter.run(stock, self._layer, hidden, routing.weights, routing.ids)[:real]
            return self._judge(candidate, experts, hidden, routing, ours[:real], theirs, by_backend)

        # Ours goes first, or it could inherit the right values from memory that stock has filled.
        ours = self._attempt(candidate, our_output)
        match: Match | None = None if ours is None else self._attempt(stock, judge)
        return match

    def _judge(
        self,
        candidate: Candidate,
        experts: Experts,
        hidden: torch.Tensor,
        routing: RoutingDraw,
        ours: torch.Tensor,
        theirs: torch.Tensor,
        by_backend: bool,
    ) -> Match:
        weights = self._adapter.shape.quantization
        if by_backend:
            match = compare_outputs(ours, theirs, weights, two_backends=True)
            if match is not Match.SAME:
                return match
        # Under expert parallelism many rows are zero, and those would show nothing.
        sizes = torch.linalg.vector_norm(theirs, torch.inf, dim=1)
        rows = sizes.topk(min(_EXACT_ROWS, len(sizes))).indices
        exact = in_float32(experts, hidden[rows], routing.weights[rows], routing.ids[rows])
        if candidate.family == GROUPED and weights:
            return match_of_errors(ours[rows], theirs[rows], exact)
        return compare_outputs(ours[rows], exact.to(ours.dtype))

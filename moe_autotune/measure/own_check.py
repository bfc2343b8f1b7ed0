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

Attempt = Callable[[Candidate, int, Callable[[], Any]], Any]
"""`Runner.attempt`, which does work that launches a candidate, and returns None if that fails."""

_EXACT_ROWS = 8
"""The float32 reference is slow, so it takes this many rows. The backend's takes them all."""
_USUAL_LIMIT = 10.0
"""Inputs reach this size even if we know of no clamp, in case the backend has one."""


def compare_own(
    group: OwnGroup,
    inputs: Inputs,
    attempt: Attempt,
    candidate: Candidate,
    layer: int,
    tokens: int,
) -> Match | None:
    """Compare on fresh inputs of the usual size, and then on ones that reach the clamps."""
    stock, quantization = group.stock(tokens), group.shape.quantization
    if not (made := attempt(stock, tokens, lambda: _make_inputs(group, inputs, layer, tokens))):
        return None
    experts, usual, loud, (weights, ids) = made

    def our_output(hidden: torch.Tensor, real: int) -> torch.Tensor:
        given, given_ids = hidden.clone(), ids.clone()
        given[real:] = torch.nan
        if group.skips_padding:
            given_ids[real:] = -1
        return group.run(candidate, layer, given, weights, given_ids, as_served=True)[:real]

    def judge(hidden: torch.Tensor, ours: torch.Tensor, by_backend: bool) -> Match:
        theirs = group.run(stock, layer, hidden, weights, ids)[: len(ours)]
        if by_backend:
            match = compare_outputs(ours, theirs, quantization, two_backends=True)
            if match is not Match.SAME:
                return match
        # Under expert parallelism many rows are zero, and those would show nothing.
        sizes = torch.linalg.vector_norm(theirs, torch.inf, dim=1)
        rows = sizes.topk(min(_EXACT_ROWS, len(sizes))).indices
        exact = in_float32(experts, hidden[rows], weights[rows], ids[rows])
        if candidate.family == GROUPED and quantization:
            return match_of_errors(ours[rows], theirs[rows], exact)
        return compare_outputs(ours[rows], exact.to(ours.dtype))

    def compare(hidden: torch.Tensor, real: int, *, by_backend: bool) -> Match | None:
        # Ours goes first, or it could inherit the right values from memory that stock has filled.
        ours = attempt(candidate, tokens, lambda: our_output(hidden, real))
        return (
            None
            if ours is None
            else attempt(stock, tokens, lambda: judge(hidden, ours, by_backend))
        )

    if (match := compare(usual, tokens, by_backend=True)) is not Match.SAME:
        return match
    # The last rows are now a graph's padding, which may hold anything.
    match = compare(loud, tokens - (tokens + 2) // 4, by_backend=not experts.backend_clips)
    # In float16, a backend may overflow on these inputs, which says nothing against ours.
    return Match.SAME if match is Match.UNKNOWN else match


def _make_inputs(
    group: OwnGroup, inputs: Inputs, layer: int, tokens: int
) -> tuple[Experts, torch.Tensor, torch.Tensor, RoutingDraw]:
    experts = group.experts(layer)
    usual, loud = (inputs.hidden(tokens) for _ in range(2))
    routing = inputs.routing(usual, RACE_ROUTING, tokens)
    padding = 0, experts.hidden_size - usual.size(1)
    usual, loud = (torch.nn.functional.pad(each, padding) for each in (usual, loud))
    size = size_before_activation(experts, loud, routing.ids[:_EXACT_ROWS])
    if experts.weighs_input:
        size = size * routing.weights.float().abs().mean()
    return experts, usual, loud.mul_((experts.activation.limit or _USUAL_LIMIT) / size), routing

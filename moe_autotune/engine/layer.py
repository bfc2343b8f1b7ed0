"""What a plugin says about one MoE layer of its engine."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from moe_autotune.engine.description import EngineDescription
from moe_autotune.engine.front import Front, Slot
from moe_autotune.families import Features, untuned
from moe_autotune.records import Candidate, LayerShape

TopK = tuple[torch.Tensor, torch.Tensor]
"""For each token, the weights and the ids of its experts."""


@dataclass(frozen=True)
class Backend:
    """The engine's implementation of one layer, and what we can do with it."""

    kernel_source: str
    """The backend's name in the `kernel_source` column of latency rows."""
    stock: Callable[[int], Candidate] = lambda tokens: untuned.AS_IT_IS
    """A function that returns stock for a token count. Stock also names the kernel family."""
    held_shape: LayerShape | None = None
    """The shape with the padding that the weights have, if the backend is tuned."""
    features: Features = field(default_factory=Features)
    kernel: Any = None
    """The engine's Triton kernel, if the backend is compiled for each config."""
    why_untuned: str = ""
    advice: str = ""
    """What an operator can do about `why_untuned`, if anything."""
    runs_alone: bool = True
    """Whether the local experts can run without communication."""
    config_file: Callable[[], str] = str
    switches: frozenset[str] = frozenset()
    """The engine's options that change this kernel, where they are not at their defaults."""
    is_used_at: Callable[[int], bool] = bool
    """Whether a token count reaches this kernel. Some backends use it for small batches only."""


def switched_on(switches: Mapping[str, object]) -> frozenset[str]:
    """Returns the names whose value is true."""
    return frozenset(name for name, is_on in switches.items() if is_on)


def on_other_backend(engine: EngineDescription, backend: str, shape: LayerShape) -> tuple[str, str]:
    """Returns the reason to log for a backend that is not tuned, and what the operator can do."""
    return f"the MoE layers run on {backend}, which is not tuned", engine.advice(shape, backend)


class Layer(Protocol):
    """One MoE layer of the engine's model, as a plugin presents it."""

    shape: LayerShape
    """The model's own sizes, without any padding."""
    padded_hidden_size: int
    device: torch.device
    backend: Backend
    slot: Slot
    front: Front
    local_expert_ids: Sequence[int]
    skips_padding: bool
    """Whether the kernel accepts expert -1 for a padded row. If not, that id would fault it."""
    ids_are_local: bool
    """Whether the kernel gets ids that count this rank's experts only, with -1 for the others."""
    signature: Hashable
    """Whatever else decides a kernel's variant. The layers of one group have equal signatures."""

    def select(self, hidden: torch.Tensor, logits: torch.Tensor) -> TopK:
        """Returns top-k weights and ids from the engine's kernel, in the types that serving uses.

        A backend that routes by itself gets the logits back, in place of the weights.
        """

    def run(
        self,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        as_served: bool = False,
    ) -> torch.Tensor:
        """Run the local experts with the winners in `front` and `slot`.

        `hidden` stays unchanged, unless the run is `as_served` and the engine serves in place.
        """


def run_on_zeros(layer: Layer) -> None:
    """Send one token through the layer, so that a probe reaches its hook."""
    dtype, device = getattr(torch, layer.shape.dtype), layer.device
    hidden = torch.zeros((1, layer.padded_hidden_size), dtype=dtype, device=device)
    logits = torch.zeros((1, layer.shape.num_experts), device=device)
    layer.run(hidden, *layer.select(hidden, logits))

"""What a plugin says about one MoE layer of its engine."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from moe_autotune.kernels import Features, untuned
from moe_autotune.records import Candidate, LayerShape


@dataclass
class Slot:
    """Where a layer's launch hooks look for its winners, by token count."""

    winners: Mapping[int, Candidate] = field(default_factory=dict)
    observe: Callable[[torch.Tensor], None] | None = None
    """If set, it is given the top-k ids of every call."""


@dataclass(frozen=True)
class Backend:
    """The kernel that runs a layer's GEMMs."""

    kernel_source: str
    """For the common schema's column of that name."""
    stock: Callable[[int], Candidate]
    """Its candidates also name the kernel family."""
    held_shape: LayerShape | None = None
    """The shape with the padding that the weights have, if the backend is tuned."""
    features: Features = field(default_factory=Features)
    kernel: Any = None
    """The engine's Triton kernel, if the backend is compiled for each config."""
    why_untuned: str = ""
    runs_alone: bool = True
    """Whether the local experts can run without communication."""
    config_file: Callable[[], str] = str

    @classmethod
    def untuned(cls, kernel_source: str, why: str, *, runs_alone: bool) -> "Backend":
        return cls(
            kernel_source,
            lambda tokens: untuned.AS_IT_IS,
            why_untuned=why,
            runs_alone=runs_alone,
        )


def not_triton(backend: str, flag: str) -> str:
    return (
        f"the MoE layers run on {backend}, not on Triton. `{flag}` selects the kernel that can be "
        "tuned, but it may be slower than the engine's choice, even when tuned: compare the two "
        "before you switch"
    )


class Layer(Protocol):
    shape: LayerShape
    """The model's own sizes."""
    padded_hidden_size: int
    device: torch.device
    backend: Backend
    slot: Slot
    local_expert_ids: Sequence[int]
    skips_padding: bool
    ids_are_local: bool
    """Whether the kernel gets ids that count this rank's experts only, with -1 for the others."""
    signature: Hashable
    """What picks a kernel's variant, besides the shape."""

    def select(
        self, hidden: torch.Tensor, logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `Adapter.select`."""

    def run(self, hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """The local experts, with what `slot` holds. Leaves `hidden` as it is."""

"""What an engine's plugin tells the core about a group of equal MoE layers."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from moe_autotune.kernels.base import DeviceLimits, KernelFamily
from moe_autotune.records import Candidate, Environment, LayerShape


class Adapter(Protocol):
    environment: Environment
    shape: LayerShape
    family: KernelFamily
    limits: DeviceLimits
    device: torch.device
    num_layers: int
    max_tokens: int
    """The engine's largest batch. Running above it would grow the engine's workspace for good."""
    local_expert_ids: Sequence[int]
    skips_padding: bool
    """Whether the kernel takes expert -1 for a padded row. If not, that id would fault it."""
    kernel: Any
    """The engine's Triton kernel that a candidate configures. None if nothing is compiled."""
    why_untuned: str
    """If not empty, the layers are only counted and measured."""
    runs_alone: bool
    """If False, they are only counted: they cannot run without the other ranks."""
    kernel_source: str
    """For the common schema's column of that name."""

    def stock(self, tokens: int) -> Candidate:
        """What the engine would launch without us, the operator's own config files included."""

    def config_file(self) -> str:
        """The name of the file in which the engine looks up stock. Empty if it has none."""

    def select(
        self, hidden: torch.Tensor, logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Top-k weights and ids by the engine's kernel, in the types that serving passes on.

        A backend that routes by itself gets the logits back, in place of the weights.
        """

    def run(
        self,
        candidate: Candidate,
        layer: int,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
    ) -> torch.Tensor:
        """One layer's local experts, through the lookup that serving uses. No communication."""

    def install(self, winners: Mapping[int, Candidate]) -> None:
        """Serve these, by token count, from now on. Every other count gets stock."""

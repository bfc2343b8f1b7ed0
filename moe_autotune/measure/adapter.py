"""What an engine's plugin tells the core about a group of equal MoE layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

import torch

from moe_autotune.families.base import DeviceLimits, KernelFamily
from moe_autotune.kernels.experts import Experts
from moe_autotune.records import Candidate, Environment, LayerShape


class Adapter(Protocol):
    """A layer group, as the core sees it. `engine/group.py` implements it."""

    environment: Environment
    shape: LayerShape
    limits: DeviceLimits
    device: torch.device
    num_layers: int
    max_tokens: int
    """The engine's largest batch. Running above it would grow the engine's workspace for good."""
    local_expert_ids: Sequence[int]
    skips_padding: bool
    """Whether the kernel accepts expert -1 for a padded row. If not, that id would fault it."""
    kernels: list[Any]
    """The Triton kernels that are compiled for each candidate, if there are any."""
    why_untuned: str
    """Why the group is only counted and measured. It is empty if the group can be tuned."""
    declined: str
    """A line for the log on any of our own kernels that cannot serve these layers."""
    runs_alone: bool
    """Whether the layers can run without the other ranks. If not, they are only counted."""
    kernel_source: str
    """The backend's name in the `kernel_source` column of latency rows."""

    @property
    def family(self) -> KernelFamily: ...

    def stock(self, tokens: int) -> Candidate:
        """Returns what the engine would launch without us, the operator's config files included."""

    def substitute(self, substitutes: Mapping[Candidate, Candidate]) -> None:
        """From now on, wherever the engine would launch one of the keys, its value is stock."""

    def fits(self, candidate: Candidate, tokens: int) -> bool:
        """Whether a valid candidate may run at this count, with the memory that the server has."""

    def config_file(self) -> str:
        """Returns the name of the file in which the engine looks up stock, or "" if it has none."""

    def select(
        self, hidden: torch.Tensor, logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns top-k weights and ids from the engine's kernel, in the types that serving uses.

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
        """Run one layer's local experts through serving's own lookup, on this rank alone."""

    def install(self, winners: Mapping[int, Candidate]) -> None:
        """Serve these winners from now on, by token count. Every other count gets stock."""


class OwnAdapter(Adapter, Protocol):
    """The group of our own kernels, whose environment `is_ours`. See `engine/own_group.py`."""

    backend_bytes: int
    """The scratch memory that stock was measured to take at the largest batch."""
    before_race: Callable[[], None]
    """A function that does the backend's own tuning, if the engine would do that only later."""

    def source_of(self, family: str) -> str:
        """Returns the `kernel_source` of one of our kernels."""

    def experts(self, layer: int) -> Experts:
        """Returns a layer's live weights, as our kernels read them."""

    def run(
        self,
        candidate: Candidate,
        layer: int,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        as_served: bool = False,
    ) -> torch.Tensor:
        """With `as_served`, an engine that serves in place writes the output into `hidden`."""


def as_own(adapter: Adapter) -> OwnAdapter | None:
    return cast(OwnAdapter, adapter) if adapter.environment.is_ours else None

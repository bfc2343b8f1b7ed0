"""Our own kernels, in front of one layer's backend. A plugin's hook offers them every call."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from moe_autotune import log
from moe_autotune.errors import UnsupportedError
from moe_autotune.families.own_names import DECODE
from moe_autotune.kernels import decode, grouped
from moe_autotune.kernels.experts import Experts
from moe_autotune.records import Candidate


@dataclass
class Probed(Exception):
    """An exception that ends a probe at the hook, with what the call would have computed."""

    experts: Experts
    form: Hashable
    routing_dtypes: tuple[torch.dtype, torch.dtype]


@dataclass(eq=False)
class Slot:
    """Where a layer's hook looks for its winners, by token count."""

    winners: Mapping[int, Candidate] = field(default_factory=dict)
    observe: Callable[[torch.Tensor], None] | None = None
    """If set, it is given the top-k ids of every call."""
    routing_dtypes: tuple[torch.dtype, torch.dtype] | None = None
    """The types of the router's top-k weights and ids, on which kernels specialize."""

    @contextlib.contextmanager
    def serving(self, winners: Mapping[int, Candidate]) -> Iterator[None]:
        """Serve these winners in this block, in place of the installed ones."""
        installed, self.winners = self.winners, winners
        try:
            yield
        finally:
            self.winners = installed


@dataclass(eq=False)
class Front(Slot):
    """The slot of our own kernels, with all else that their hook needs to know of the layer."""

    why_declined: str = ""
    """Why our kernels cannot serve the layer, if the plugin knows that without a probe."""
    attach: Callable[[], None] = lambda: None
    """A function that hooks this layer, if the plugin has no hook for all layers."""
    align: grouped.Align | None = None
    """The engine's alignment, or None if it cannot take the ids that this layer gets."""
    allocate: grouped.Allocate = grouped.allocate
    workspace_bytes: Callable[[], int] = int
    """A function that returns how much `allocate` can give from the engine's own workspace."""
    form: Hashable = None
    """The form of the calls for which the winners are compiled and checked."""
    overlaps: bool = False
    is_probing: bool = False

    def serve(
        self,
        read: Callable[[], Experts],
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        output_for: Callable[[torch.Tensor], torch.Tensor] = torch.empty_like,
    ) -> torch.Tensor | None:
        """Returns the layer's output, or None if the backend is to serve this call.

        `read` raises UnsupportedError for a call that we cannot compute. It is asked every time,
        so that a layer whose weights were reloaded runs on the new ones.
        """
        if self.observe:
            self.observe(ids)
        if self.is_probing:
            (experts := read()).verify(hidden)
            raise Probed(experts, _form_of(experts, hidden, ids), (weights.dtype, ids.dtype))
        candidate = self.winners.get(hidden.size(0))
        if candidate is None or self.routing_dtypes is None:
            return None
        try:
            if _form_of(experts := read(), hidden, ids) != self.form:
                raise UnsupportedError("its weights or input have another form than at the start")
        except UnsupportedError as error:
            log.warn_once(f"the backend serves a call in place of our kernels, because {error}")
            return None
        # These change nothing for the router that was probed, and spare any other a compilation.
        weights = weights.to(self.routing_dtypes[0]).contiguous()
        ids = ids.to(self.routing_dtypes[1]).contiguous()
        output = output_for(hidden)
        call = experts, candidate.up.to_dict(), candidate.down.to_dict(), hidden, weights, ids
        if candidate.family == DECODE:
            decode.run(*call, output, overlap=self.overlaps)
        else:
            assert self.align
            grouped.run(*call, output, self.align, self.allocate, overlap=self.overlaps)
        return output

    def probe(self, run: Callable[[], object]) -> Probed:
        """Returns what `run` offers the hook. Raises UnsupportedError if we cannot compute that."""
        self.attach()
        self.is_probing = True
        try:
            run()
        except Probed as probed:
            return probed.with_traceback(None)
        finally:
            self.is_probing = False
        raise UnsupportedError("the layer does not call the engine's function that we hook")


def _form_of(experts: Experts, hidden: torch.Tensor, ids: torch.Tensor) -> Hashable:
    return experts.form(hidden), ids.shape[1:], ids.size(0) == hidden.size(0)

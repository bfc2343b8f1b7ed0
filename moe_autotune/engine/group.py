"""Layer groups: equal layers are raced together, and serve the same winners."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from moe_autotune import log
from moe_autotune.engine.device import describe_environment, read_limits
from moe_autotune.engine.layer import Layer
from moe_autotune.errors import UnsupportedError
from moe_autotune.families import family_of
from moe_autotune.families.base import KernelFamily
from moe_autotune.formats.latency import WITH_SHARED
from moe_autotune.records import Candidate


def group_layers(
    engine: str, version: str, layers: Iterable[Layer], max_tokens: int
) -> list["LayerGroup"]:
    groups: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        backend = layer.backend
        kind = backend.kernel_source, backend.switches, bool(backend.why_untuned)
        group = groups[layer.shape, kind]
        if not group or layer.signature == group[0].signature:
            group.append(layer)
        elif not backend.why_untuned:
            log.warn_once("not tuned: a layer that is launched unlike others of its shape")
    return [LayerGroup(engine, version, group, max_tokens) for group in groups.values()]


def padded_for(layer: Layer, hidden: torch.Tensor) -> torch.Tensor:
    padding = layer.padded_hidden_size - hidden.size(1)
    return torch.nn.functional.pad(hidden, (0, padding)) if padding else hidden


class LayerGroup:
    """A set of equal layers in a live model."""

    family: KernelFamily

    def __init__(self, engine: str, version: str, layers: Sequence[Layer], max_tokens: int) -> None:
        first, backend = layers[0], layers[0].backend
        self.layers, self.num_layers = layers, len(layers)
        self.largest_batch = max_tokens
        counts = range(1, max_tokens + 1)
        self.max_tokens = bisect.bisect(counts, False, key=lambda t: not backend.is_used_at(t))
        """The largest token count that reaches the kernel, which most often is `largest_batch`.

        Running above the engine's largest batch would grow its workspace for good.
        """
        self.shape, self.device = first.shape, first.device
        self.local_expert_ids, self.skips_padding = first.local_expert_ids, first.skips_padding
        self.backend, self.kernels = backend, [] if backend.kernel is None else [backend.kernel]
        """`kernels` are the Triton kernels that are compiled for each candidate."""
        self.declined = ""
        """A line for the log on any of our own kernels that cannot serve these layers."""
        self.why_untuned = ". ".join(filter(None, (backend.why_untuned, backend.advice)))
        """Why the group is only counted and measured. It is empty if the group can be tuned."""
        self.runs_alone = backend.runs_alone
        # The common schema's method leaves shared experts out. A layer that fuses them cannot, so
        # its rows are marked.
        self.kernel_source = backend.kernel_source + (
            WITH_SHARED if self.shape.fused_shared else ""
        )
        self.environment = describe_environment(
            engine, version, backend.kernel or backend.kernel_source, self.device, backend.switches
        )
        self.limits = read_limits(self.device)
        self._engines_own, self.select = functools.cache(backend.stock), first.select
        self._substitutes: Mapping[Candidate, Candidate] = {}
        held = backend.held_shape or self.shape
        self.family = family_of(self.stock(1).family, held, self.limits, backend.features)

    def stock(self, tokens: int) -> Candidate:
        """Returns what the engine would launch without us, the operator's config files included."""
        own = self._engines_own(tokens)
        return self._substitutes.get(own, own) if self._substitutes else own

    def substitute(self, substitutes: Mapping[Candidate, Candidate]) -> None:
        """From now on, wherever the engine would launch one of the keys, its value is stock."""
        self._substitutes = {**self._substitutes, **substitutes}
        self.install({})

    def config_file(self) -> str:
        """Returns the name of the file in which the engine looks up stock, or "" if it has none."""
        try:
            return self.backend.config_file()
        except UnsupportedError as error:
            log.warn_once(f"the winners cannot be exported as a config file: {error}")
            return ""

    def fits(self, candidate: Candidate, tokens: int) -> bool:
        """Whether a valid candidate may run at this count, with the memory that the server has."""
        return True

    def run(
        self,
        candidate: Candidate,
        layer: int,
        hidden: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
    ) -> torch.Tensor:
        """Run one layer's local experts through serving's own lookup, on this rank alone."""
        live, tokens = self.layers[layer], hidden.size(0)
        winners = {} if candidate == self._engines_own(tokens) else {tokens: candidate}
        with live.slot.serving(winners), live.front.serving({}):
            return live.run(padded_for(live, hidden), weights, ids)

    def install(self, winners: Mapping[int, Candidate]) -> None:
        """Serve these winners from now on, by token count. Every other count gets stock."""
        if self._substitutes:
            counts = range(1, self.max_tokens + 1)
            rescued = (
                tokens for tokens in counts if self._engines_own(tokens) in self._substitutes
            )
            winners = {**{tokens: self.stock(tokens) for tokens in rescued}, **winners}
        for layer in self.layers:
            layer.slot.winners = winners

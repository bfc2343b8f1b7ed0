"""The layer group of our own kernels. It has the layers of a backend's group, and races that."""

import dataclasses
import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch

from moe_autotune import kernels, log
from moe_autotune.engine.front import Probed
from moe_autotune.engine.group import LayerGroup, padded_for
from moe_autotune.engine.layer import Layer, run_on_zeros
from moe_autotune.errors import UnsupportedError, describe
from moe_autotune.families import as_held, own_families, own_names
from moe_autotune.families.base import DeviceLimits
from moe_autotune.families.own_names import DECODE, GROUPED
from moe_autotune.families.split import OwnFamilies
from moe_autotune.kernels import decode, grouped
from moe_autotune.kernels.experts import Experts, Matrices
from moe_autotune.records import OWN_KERNELS, Candidate

_AMPERE, _ADA, _HOPPER = 80, 89, 90


def with_own_groups(groups: Iterable[LayerGroup]) -> list[LayerGroup]:
    """Returns the groups of our kernels, which have most to give, and then the given ones.

    Each given group is told why our kernels leave out any of its layers.
    """
    groups, own = list(groups), list[OwnGroup]()
    for group in groups:
        by_kind: dict[str, list[tuple[Layer, Probed]]] = defaultdict(list)
        try:
            for layer in group.layers:
                probed = _probe(group, layer)
                kind = f"{probed.experts.layout}; {probed.experts.activation}"
                by_kind[kind].append((layer, probed))
            own += [OwnGroup(group, kind, members) for kind, members in by_kind.items()]
        except Exception as error:  # noqa: BLE001 - a release may rename what the hook reads
            group.declined = f"our kernels do not serve [{group.shape}]: {describe(error)}"
            log.debug("the refusal in full:", exc_info=True)
    return [*own, *groups]


def as_own(group: LayerGroup) -> "OwnGroup | None":
    return cast(OwnGroup, group) if group.environment.is_ours else None


class OwnGroup(LayerGroup):
    """A layer group whose stock is the backend, and whose candidates are our kernels."""

    family: OwnFamilies

    def __init__(
        self, beneath: LayerGroup, kind: str, members: Sequence[tuple[Layer, Probed]]
    ) -> None:
        """`kind` names the layout and the activation, which all `members` have."""
        first, probed = members[0]
        if any(
            (p.form, p.routing_dtypes) != (probed.form, probed.routing_dtypes) for _, p in members
        ):
            raise UnsupportedError("its layers differ in how they hold or scale their weights")
        self.beneath = beneath
        where, layers = beneath.environment, [layer for layer, _ in members]
        super().__init__(where.engine, where.engine_version, layers, beneath.largest_batch)
        self.why_untuned = ""
        switch = f"{OWN_KERNELS} {_source_hash()} before {beneath.kernel_source} ({kind})"
        kernel_hash = f"{beneath.environment.kernel_hash}+{switch.replace('+', '')}"
        self.environment = dataclasses.replace(beneath.environment, kernel_hash=kernel_hash)

        self._sizes = _without_values(probed.experts)
        why = self._why_not_grouped(first, probed.experts)
        self.declined = why and f"our grouped kernel does not serve [{self.shape}]: {why}"
        held = as_held(self.shape, probed.experts.hidden_size, probed.experts.intermediate_size)
        self.family = own_families(held, self.limits, (DECODE,) if why else (DECODE, GROUPED))
        self.max_tokens = min(self.largest_batch, self.family.most_tokens)
        self.kernel_source = self.source_of(DECODE)
        self.kernels = [*decode.KERNELS, *(() if why else grouped.KERNELS), *beneath.kernels]
        self.backend_bytes = 0
        """The scratch memory that stock was measured to take at the largest batch."""
        self.before_race: Callable[[], None] = lambda: None
        """A function that does the backend's own tuning, if the engine would do that only later."""
        for layer in self.layers:
            layer.front.form, layer.front.routing_dtypes = probed.form, probed.routing_dtypes
            layer.front.overlaps = self.limits.capability >= _HOPPER and self.device.type == "cuda"

    def source_of(self, family: str) -> str:
        """Returns the `kernel_source` of one of our kernels."""
        suffix = self.beneath.kernel_source.removeprefix(self.beneath.backend.kernel_source)
        return own_names.kernel_source(family) + suffix

    def stock(self, tokens: int) -> Candidate:
        return self.beneath.stock(tokens)

    def substitute(self, substitutes: Mapping[Candidate, Candidate]) -> None:
        self.beneath.substitute(substitutes)

    def config_file(self) -> str:
        return ""

    def fits(self, candidate: Candidate, tokens: int) -> bool:
        if candidate.family != GROUPED or self.device.type == "cpu":
            return candidate.family != DECODE or tokens <= own_names.MOST_DECODE_TOKENS
        topk, dtype = self.shape.topk + self.shape.fused_shared, getattr(torch, self.shape.dtype)
        buffers = grouped.scratch_of(self._sizes, tokens, topk, int(candidate.up["BM"]), dtype)
        allowed = max(self.backend_bytes, self.layers[0].front.workspace_bytes())
        # The input's offsets are int32.
        is_addressable = tokens * self._sizes.hidden_size < 1 << 31
        return is_addressable and grouped.bytes_of(buffers) <= allowed

    def experts(self, layer: int) -> Experts:
        """Returns a layer's live weights, as our kernels read them."""
        return _probe(self.beneath, self.layers[layer]).experts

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
        live = self.layers[layer]
        if candidate.family not in own_names.NAMES:
            return self.beneath.run(
                candidate, self.beneath.layers.index(live), hidden, weights, ids
            )
        with live.front.serving({hidden.size(0): candidate}):
            return live.run(padded_for(live, hidden), weights, ids, as_served=as_served)

    def install(self, winners: Mapping[int, Candidate]) -> None:
        for layer in self.layers:
            layer.front.winners = winners

    def _why_not_grouped(self, layer: Layer, experts: Experts) -> str:
        if self.limits.capability // 10 != _HOPPER // 10:
            return "it needs a Hopper GPU"
        if self.shape.quantization not in ("", "fp8_block"):
            return "it takes 16-bit weights, and fp8 in blocks with fp8 activations"
        if layer.front.align is None:
            return "the engine's alignment does not take the ids that this backend gets"
        return grouped.why_unfit(experts)


def _probe(group: LayerGroup, layer: Layer) -> Probed:
    """Raises UnsupportedError, with the reason, if our kernels cannot serve the layer."""
    if why := layer.front.why_declined or ("" if group.runs_alone else group.backend.why_untuned):
        raise UnsupportedError(why)
    probed = layer.front.probe(lambda: run_on_zeros(layer))
    _verify_device(group.limits, probed.experts)
    if probed.experts.is_gated != layer.shape.gated:
        raise UnsupportedError("the weights' sizes do not agree with the layer's activation")
    return probed


def _without_values(experts: Experts) -> Experts:
    """A group outlives the start, and must not keep weights in memory that have been reloaded."""
    up, down = (
        Matrices(each.values.to("meta"), None if each.scales is None else each.scales.to("meta"))
        for each in (experts.up, experts.down)
    )
    return Experts(up, down)


def _verify_device(limits: DeviceLimits, experts: Experts) -> None:
    if limits.platform != "cuda" or limits.capability < _AMPERE:
        raise UnsupportedError("they need an NVIDIA GPU from the A100 on")
    is_fp8 = torch.float8_e4m3fn in (experts.up.values.dtype, experts.down.values.dtype)
    if is_fp8 and limits.capability < _ADA:
        raise UnsupportedError("for fp8 weights they need an L40S or a later GPU")


@functools.cache
def _source_hash() -> str:
    sources = sorted(Path(kernels.__file__).parent.glob("*_device.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]

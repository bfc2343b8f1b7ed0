"""What the cache offers a layer group's race to begin from, besides its own decisions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moe_autotune.devices import device_distance
from moe_autotune.policy.observed import Observed
from moe_autotune.records import Candidate, Decision, Environment, ImportedConfig, LayerShape
from moe_autotune.store.cache import Cache


@dataclass(frozen=True)
class Leads:
    """The leading rank reads these from its cache. `search/seeds.py` makes candidates of them."""

    observed: Observed
    imports: Sequence[ImportedConfig]
    inherited: Sequence[Decision]
    released: Mapping[Candidate, float]
    """The candidates that were barred and no longer are, with the time at which that ended."""

    @property
    def untried(self) -> dict[Candidate, float]:
        """The candidates that a race should try, each with the time since which it may run."""
        imported = sorted(self.imports, key=lambda entry: entry.at)
        return {**self.released, **{entry.candidate: entry.at for entry in imported}}


def imports_for(cache: Cache, environment: Environment, shape: LayerShape) -> list[ImportedConfig]:
    """Returns the entries of imported config files for this shape and generation of device."""
    experts = shape.local_experts, shape.local_experts + shape.fused_shared
    # SGLang names an int4 file by the packed width, and vLLM by the whole.
    packed = shape.sharded_intermediate // (2 if shape.quantization == "int4_wo" else 1)
    return [
        entry
        for entry in cache.read(ImportedConfig)
        if not environment.is_ours
        and entry.local_experts in experts
        and entry.sharded_intermediate in (shape.sharded_intermediate, packed)
        and entry.quantization == shape.quantization
        and (not entry.device or device_distance(entry.device, environment.device) < 1)
    ]


def inherited_by(cache: Cache, environment: Environment, shape: LayerShape) -> list[Decision]:
    """Returns the decisions for this shape, engine and GPU that were made in another environment.

    They are never served as they are, because a new kernel or compiler may be slower or wrong.
    """
    return [
        d
        for d in cache.read(Decision, shape=shape)
        if d.environment != environment
        and d.environment.is_ours == environment.is_ours
        and (d.environment.engine, d.environment.device) == (environment.engine, environment.device)
    ]

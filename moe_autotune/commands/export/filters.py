"""The part of a cache that a command's filters leave."""

from dataclasses import dataclass
from functools import cached_property

from moe_autotune.commands.names import devices_named, named
from moe_autotune.policy import bans
from moe_autotune.records import (
    Decision,
    Environment,
    LayerShape,
    Measurement,
    ModelName,
    StockRange,
    TunedTactic,
)
from moe_autotune.store.cache import Cache


@dataclass(frozen=True)
class Filters:
    """The options by which `export` narrows what it writes. An empty one lets everything pass."""

    engine: str = ""
    version: str = ""
    device: str = ""
    model: str = ""
    """`model` and `device` are parts of a name, in any letter case."""
    stock: bool = False
    workload: str = ""


class Selection:
    """A cache, seen through a set of filters."""

    def __init__(self, cache: Cache, filters: Filters) -> None:
        self.cache, self.filters = cache, filters
        models = cache.read(ModelName)
        names = named(filters.model, {model.name for model in models})
        self._models = [model for model in models if model.name in names]
        self._shapes = {model.shape for model in self._models}

    @cached_property
    def _measured(self) -> list[Measurement]:
        return bans.measurements(self.cache)

    @cached_property
    def _devices(self) -> set[str]:
        timed: list[Decision | Measurement | StockRange | TunedTactic]
        timed = [*self.cache.read(Decision), *self._measured, *self.cache.read(StockRange)]
        timed += self.cache.read(TunedTactic)
        return devices_named(self.filters.device, {each.environment.device for each in timed})

    def has_shape(self, shape: LayerShape) -> bool:
        return not self.filters.model or shape in self._shapes

    def has(self, environment: Environment, shape: LayerShape) -> bool:
        filters = self.filters
        return (
            filters.engine.casefold() in ("", environment.engine)
            and filters.version in ("", environment.engine_version)
            and (not filters.device or environment.device in self._devices)
            and self.has_shape(shape)
        )

    def measurements(self) -> list[Measurement]:
        return [
            m
            for m in self._measured
            if self.has(m.environment, m.shape)
            and m.latency_ms is not None
            and not (self.filters.stock and m.tuned)
        ]

    def model_of(self, shape: LayerShape) -> str:
        """Returns the latest model that has this shape, or "" if none is known."""
        models = sorted((m for m in self._models if m.shape == shape), key=lambda m: m.at)
        return models[-1].name if models else ""

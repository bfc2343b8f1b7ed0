"""The part of a cache that a command's filters leave."""

from dataclasses import dataclass

from moe_autotune.records import Environment, LayerShape, Measurement, ModelName
from moe_autotune.store.cache import Cache


@dataclass(frozen=True)
class Filters:
    engine: str = ""
    version: str = ""
    device: str = ""
    model: str = ""
    """This and `device` are parts of a name, in any letter case."""
    stock: bool = False
    workload: str = ""


class Selection:
    def __init__(self, cache: Cache, filters: Filters) -> None:
        self.cache, self.filters = cache, filters
        part = filters.model.casefold()
        self._models = [m for m in cache.read(ModelName) if part in m.name.casefold()]
        self._shapes = {model.shape for model in self._models}

    def has_shape(self, shape: LayerShape) -> bool:
        return not self.filters.model or shape in self._shapes

    def has(self, environment: Environment, shape: LayerShape) -> bool:
        filters = self.filters
        return (
            filters.engine.casefold() in ("", environment.engine)
            and filters.version in ("", environment.engine_version)
            and filters.device.casefold() in environment.device.casefold()
            and self.has_shape(shape)
        )

    def measurements(self) -> list[Measurement]:
        return [
            m
            for m in self.cache.read(Measurement)
            if self.has(m.environment, m.shape)
            and m.latency_ms is not None
            and not (self.filters.stock and m.tuned)
        ]

    def model_of(self, shape: LayerShape) -> str:
        """The latest to have this layer. Empty if none is known."""
        models = sorted((m for m in self._models if m.shape == shape), key=lambda m: m.at)
        return models[-1].name if models else ""

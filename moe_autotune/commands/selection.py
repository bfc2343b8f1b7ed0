"""The part of a cache that a command's filters leave."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moe_autotune.commands.names import devices_named, named
from moe_autotune.errors import AutotuneError
from moe_autotune.formats.latency import latency_rows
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
class Selection:
    """A cache, and the options that narrow what is taken of it. An empty one lets all pass."""

    path: Path
    cache: Cache
    engine: str = ""
    version: str = ""
    device: str = ""
    model: str = ""
    """`model` and `device` are parts of a name, in any letter case."""
    stock: bool = False
    workload: str = ""

    @cached_property
    def models(self) -> dict[LayerShape, str]:
        """By shape, the latest of the chosen models that has it."""
        models = sorted(self.cache.read(ModelName), key=lambda model: model.at)
        names = named(self.model, {model.name for model in models})
        return {model.shape: model.name for model in models if model.name in names}

    @cached_property
    def _measured(self) -> list[Measurement]:
        return bans.measurements(self.cache)

    @cached_property
    def _devices(self) -> set[str]:
        timed: list[Decision | Measurement | StockRange | TunedTactic]
        timed = [*self.cache.read(Decision), *self._measured, *self.cache.read(StockRange)]
        timed += self.cache.read(TunedTactic)
        return devices_named(self.device, {each.environment.device for each in timed})

    def has_shape(self, shape: LayerShape) -> bool:
        return not self.model or shape in self.models

    def has(self, environment: Environment, shape: LayerShape) -> bool:
        return (
            self.engine.casefold() in ("", environment.engine)
            and self.version in ("", environment.engine_version)
            and (not self.device or environment.device in self._devices)
            and self.has_shape(shape)
        )

    def measurements(self) -> list[Measurement]:
        """Returns the chosen latency rows, and raises if there are none."""
        rows = (m for m in self._measured if self.has(m.environment, m.shape))
        chosen = [m for m in rows if m.latency_ms is not None and not (self.stock and m.tuned)]
        if not chosen:
            problem = "that match these filters" if latency_rows(self._measured) else "yet"
            raise AutotuneError(
                f"{self.path} has no latency rows {problem}; `show` lists what it holds"
            )
        return chosen

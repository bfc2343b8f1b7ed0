"""Forecasts from the cache alone, with no engine and no GPU."""

import dataclasses
import functools
import time

from moe_autotune.policy.forecast import Forecast, forecast
from moe_autotune.policy.recorded import RecordedGroup
from moe_autotune.policy.served import Served
from moe_autotune.policy.suspects import SetAside, Suspects, suspects_of
from moe_autotune.policy.traffic import traffic_of
from moe_autotune.records import Decision, Environment, LayerShape
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import ID_LENGTH, id_of
from moe_autotune.store.deaths import Deaths, of_tactics


class NextStart:
    """The next start of a server with these settings, on the cache that `settings` names."""

    def __init__(self, cache: Cache, settings: Settings, flags: str = "") -> None:
        """`flags` are the digest of the server's command line, which a command does not know."""
        self._flags = flags
        self.cache, self.settings, self.now = cache, settings, time.time()
        self.deaths = Deaths(settings.cache)
        self.group = functools.cache(functools.partial(RecordedGroup, cache))
        self.traffic = functools.cache(functools.partial(traffic_of, cache, now=self.now))

    def suspects(self, environment: Environment, shape: LayerShape) -> Suspects:
        return suspects_of(self.deaths.of(environment, shape), self.now, self._flags)

    def set_aside(self) -> list[tuple[Environment | None, LayerShape | None, SetAside]]:
        """Returns all that is set aside. The cache may not know a group whose first start died."""
        known = self.cache.shared(Environment)
        environments = {id_of(key): e for e in known for key in (of_tactics(e), e)}
        shapes = {id_of(shape): shape for shape in self.cache.shared(LayerShape)}
        return [
            (environments.get(scope[:ID_LENGTH]), shapes.get(scope[-ID_LENGTH:]), each)
            for scope, deaths in sorted(self.deaths.by_scope.items())
            for each in suspects_of(deaths, self.now, self._flags).set_aside
        ]

    def forecast(
        self, group: RecordedGroup, workload: str = "", server: Server | None = None
    ) -> Forecast:
        settings = dataclasses.replace(self.settings, workload=workload or self.settings.workload)
        suspects = self.suspects(group.environment, group.shape)
        if group.environment.is_ours and not settings.has_own_kernels:
            return Forecast()
        front = self.in_front_of(group, workload) if server else None

        def is_covered(tokens: int) -> bool:
            return bool(front and front.winners([tokens]))

        return forecast(self.cache, suspects, settings, group, server, self.now, is_covered)

    def in_front_of(self, group: RecordedGroup, workload: str = "") -> Served | None:
        """Returns what the latest of our kernels would serve in front of a backend's group."""
        decisions = self.cache.read(Decision, shape=group.shape)
        ours = (d for d in decisions if d.environment.is_ours)
        in_front = (d for d in ours if d.environment.beneath == group.environment)
        latest = max(in_front, key=lambda decision: decision.at, default=None)
        return self.served(latest.environment, group.shape, workload) if latest else None

    def served(self, environment: Environment, shape: LayerShape, workload: str = "") -> Served:
        group = self.group(environment, shape)
        return self.forecast(group, workload).served(group)

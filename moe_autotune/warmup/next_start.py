"""Forecasts from the cache alone, with no engine and no GPU."""

import bisect
import dataclasses
import functools
import time

from moe_autotune.devices import platform_of
from moe_autotune.engine.description import known_engines
from moe_autotune.families import Features, as_held, family_of, marlin, own_families, untuned
from moe_autotune.families.base import H100, DeviceLimits
from moe_autotune.families.own_names import DECODE, MOST_DECODE_TOKENS
from moe_autotune.policy.buckets import MOST_TOKENS, distance
from moe_autotune.policy.forecast import Forecast, forecast
from moe_autotune.policy.served import Served
from moe_autotune.policy.suspects import SetAside, Suspects, suspects_of
from moe_autotune.policy.traffic import traffic_of
from moe_autotune.records import Candidate, Decision, Environment, LayerShape, StockRange
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import ID_LENGTH, id_of
from moe_autotune.store.deaths import Deaths, of_tactics

_MARLIN_PADDING, _OWN_PADDING = 256, 2048


class RecordedGroup:
    """A layer group as the cache knows it, with stock as its last start recorded it.

    The cache does not record a device's limits, so those of an H100 stand in for them.
    """

    def __init__(self, cache: Cache, environment: Environment, shape: LayerShape) -> None:
        self.environment, self.shape = environment, shape
        self.max_tokens, self.skips_padding = MOST_TOKENS, True
        self.decisions = cache.read(Decision, environment, shape)
        ranges = cache.read(StockRange, environment.beneath, shape)
        latest = max((each.at for each in ranges), default=0)
        self.ranges = sorted((r for r in ranges if r.at == latest), key=lambda each: each.low)
        self._highs = [each.high for each in self.ranges]
        name, engine = self.stock(1).family, known_engines().get(environment.engine)
        held = engine.as_launched(shape) if engine else shape
        held = _padded(held, _MARLIN_PADDING) if name == marlin.NAME else held
        features = engine.features if engine else Features()
        self.family = family_of(name, held, _limits(environment.device), features)
        if environment.is_ours:
            self.family = own_families(_padded(shape, _OWN_PADDING), _limits(environment.device))
            if not any(decision.tokens > MOST_DECODE_TOKENS for decision in self.decisions):
                self.max_tokens = MOST_DECODE_TOKENS

    def fits(self, candidate: Candidate, tokens: int) -> bool:
        """The cache does not record a server's memory."""
        return candidate.family != DECODE or tokens <= MOST_DECODE_TOKENS

    def stock(self, tokens: int) -> Candidate:
        if self.ranges:
            place = bisect.bisect_left(self._highs, tokens, hi=len(self._highs) - 1)
            return self.ranges[place].stock
        if self.decisions:
            # Marlin has no config file, so its stock is on record only where it was raced.
            return min(self.decisions, key=lambda d: (distance(tokens, d.tokens), -d.at)).stock
        return untuned.AS_IT_IS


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


@functools.cache
def _limits(device: str) -> DeviceLimits:
    return dataclasses.replace(H100, platform=platform_of(device))


def _padded(shape: LayerShape, tile: int) -> LayerShape:
    """Returns the shape padded to whole tiles, as the cache does not record the padding."""
    sizes = shape.hidden_size, shape.sharded_intermediate
    return as_held(shape, *(size + -size % tile for size in sizes))

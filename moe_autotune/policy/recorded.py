"""A layer group without its engine and its GPU."""

import bisect
import dataclasses
import functools

from moe_autotune.devices import platform_of
from moe_autotune.engine.description import known_engines
from moe_autotune.families import Features, as_held, family_of, marlin, own_families, untuned
from moe_autotune.families.base import H100, DeviceLimits
from moe_autotune.families.own_names import DECODE, MOST_DECODE_TOKENS
from moe_autotune.policy.buckets import MOST_TOKENS, distance
from moe_autotune.records import Candidate, Decision, Environment, LayerShape, StockRange
from moe_autotune.store.cache import Cache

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


@functools.cache
def _limits(device: str) -> DeviceLimits:
    return dataclasses.replace(H100, platform=platform_of(device))


def _padded(shape: LayerShape, tile: int) -> LayerShape:
    """Returns the shape padded to whole tiles, as the cache does not record the padding."""
    sizes = shape.hidden_size, shape.sharded_intermediate
    return as_held(shape, *(size + -size % tile for size in sizes))

"""What the next start would serve, told from the cache alone, with no engine and no GPU."""

import bisect
import dataclasses
import functools
import re
import time
import weakref
from pathlib import Path

from moe_autotune.engine.description import known_engines
from moe_autotune.kernels import Features, as_held, family_of, marlin
from moe_autotune.kernels.base import H100, DeviceLimits
from moe_autotune.policy.buckets import distance
from moe_autotune.policy.served import Rules, Served, rejected_in, what_is_served
from moe_autotune.records import UNTUNED, Candidate, Decision, Environment, LayerShape, StockRange
from moe_autotune.store.cache import Cache
from moe_autotune.store.journal import Journal, scope_name, scopes_with_entries

_PLATFORMS = {"hip": r"AMD|Radeon|Instinct|\bMI\d", "xpu": r"Intel"}
"""Patterns of device names. Any other device is taken to run CUDA."""
_MARLIN_PADDING = 256
_journal_listings = weakref.WeakKeyDictionary[Cache, dict[Path, set[str]]]()
"""The journal is listed once for each reading of the cache, and not for each layer group."""


def served_next(
    cache: Cache, path: Path, environment: Environment, shape: LayerShape, workload: str
) -> Served:
    """Apply the server's rules, with stock as the last start recorded it.

    The cache does not record a device's limits, so those of an H100 stand in for them.
    """
    known = cache.read(Decision, environment, shape)
    return what_is_served(known, rules_next(cache, path, environment, shape, known), workload)


def rules_next(
    cache: Cache, path: Path, environment: Environment, shape: LayerShape, known: list[Decision]
) -> Rules:
    """Returns the rules of `served_next`, for a caller that has read the group's decisions."""
    ranges = last_stock(cache, environment, shape)
    highs = [each.high for each in ranges]

    def stock(tokens: int) -> Candidate:
        if ranges:
            return ranges[min(bisect.bisect_left(highs, tokens), len(ranges) - 1)].stock
        # Marlin has no config file, so its stock is on record only where it was raced.
        return min(known, key=lambda d: (distance(tokens, d.tokens), -d.at)).stock

    barred = rejected_in(cache, environment, shape) | _suspects(cache, path, environment, shape)
    name = stock(1).family if known else UNTUNED
    engine = known_engines().get(environment.engine)
    held = engine.as_launched(shape) if engine else shape
    held = _padded(held) if name == marlin.NAME else held
    features = engine.features if engine else Features()
    return Rules(stock, family_of(name, held, _limits(environment.device), features), barred)


def last_stock(cache: Cache, environment: Environment, shape: LayerShape) -> list[StockRange]:
    """Returns the ranges of stock that the last start recorded, in rising order."""
    ranges = cache.read(StockRange, environment, shape)
    latest = max((each.at for each in ranges), default=0)
    return sorted((each for each in ranges if each.at == latest), key=lambda each: each.low)


def _suspects(
    cache: Cache, path: Path, environment: Environment, shape: LayerShape
) -> frozenset[Candidate]:
    listings = _journal_listings.setdefault(cache, {})
    if path not in listings:
        listings[path] = scopes_with_entries(path)
    if listings[path].isdisjoint(scope_name(key, shape) for key in environment.with_former):
        return frozenset()
    return Journal(path, environment, shape).suspects(time.time()).barred


@functools.cache
def _limits(device: str) -> DeviceLimits:
    found = (platform for platform, names in _PLATFORMS.items() if re.search(names, device, re.I))
    return dataclasses.replace(H100, platform=next(found, "cuda"))


def _padded(shape: LayerShape) -> LayerShape:
    """Returns the shape padded to whole Marlin tiles, as the cache does not record the padding."""
    sizes = shape.hidden_size, shape.sharded_intermediate
    return as_held(shape, *(size + -size % _MARLIN_PADDING for size in sizes))

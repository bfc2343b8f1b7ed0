"""What a ban or a rejection rules out."""

import dataclasses
from collections import Counter

from moe_autotune.records import (
    Ban,
    Candidate,
    Decision,
    Environment,
    LayerShape,
    Measurement,
    Rejection,
    StockRange,
)
from moe_autotune.store.cache import Cache, Scope


def banned(cache: Cache, shape: LayerShape) -> set[Candidate]:
    return {ban.candidate for ban in cache.read(Ban, shape=shape)}


def ruled_out(cache: Cache, environment: Environment, shape: LayerShape) -> set[Candidate]:
    """Returns the candidates that were rejected in this environment, or banned in any."""
    rejections = cache.read(Rejection, environment, shape)
    return {rejection.candidate for rejection in rejections} | banned(cache, shape)


def measurements(
    cache: Cache, environment: Environment | None = None, shape: LayerShape | None = None
) -> list[Measurement]:
    """Returns the latency rows, with those of banned winners as withdrawn."""
    rows = cache.read(Measurement, environment, shape)
    if withdrawn := _of_banned_winners(cache, shape):
        return [dataclasses.replace(m, latency_ms=None) if m in withdrawn else m for m in rows]
    return rows


def count_latencies(cache: Cache) -> Counter[Scope]:
    """Returns the number of rows that have a latency, by layer group, without decoding them all."""
    withdrawn = Counter((m.environment, m.shape) for m in _of_banned_winners(cache, None))
    return Counter(cache.count_latencies()) - withdrawn


def _of_banned_winners(cache: Cache, only: LayerShape | None) -> set[Measurement]:
    """Returns the latency rows of banned candidates, except where such a one is stock."""
    rows: set[Measurement] = set()
    for shape in {ban.shape for ban in cache.read(Ban, shape=only)}:
        candidates = banned(cache, shape)
        ranges: list[Decision | StockRange]
        ranges = [*cache.read(Decision, shape=shape), *cache.read(StockRange, shape=shape)]
        ranges = [r for r in ranges if r.stock in candidates]
        rows.update(
            m
            for m in cache.read(Measurement, shape=shape)
            if m.tuned and m.latency_ms is not None and m.candidate in candidates
            if not any(
                (r.environment, r.stock) == (m.environment, m.candidate)
                and r.low <= m.tokens <= r.high
                for r in ranges
            )
        )
    return rows

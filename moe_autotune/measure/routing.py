"""Synthetic routing, as the common schema defines it (docs/commands.md)."""

import math

import numpy as np
from numpy.typing import NDArray

from moe_autotune.records import LayerShape

POWER_LAWS = {"power_law_1.01": 1.01, "power_law_1.2": 1.2}
BALANCED = "balanced"
SHARED = "shared"
"""Our own routing for tokens that share their experts: all pick from the same 1.5 times top-k."""
RACE_ROUTING = "power_law_1.01"
"""Races use a skewed routing, as trained routers give. The engines' tuners use a uniform one."""
_MIN_DRAWS, _MAX_DRAWS = 4, 32
_L2_TURNOVERS = 4
_EXPERTS_PER_TIMING = 128
"""With this many experts' loads in a timing, luck shifts the work of an M tile by about 1.5%."""
_LEAST_TILE_ROWS, _MANY_TILES_ROWS = 16, 512


def draws_per_timing(shape: LayerShape, l2_bytes: int, tokens: int) -> int:
    """Returns the number of layer calls in one timing, each of which has its own draw.

    They are enough to leave L2 as cold as serving does, and to even out how well each expert's rows
    happen to fill its tiles. That luck is absent while one tile holds every token, and slight once
    an expert has many tiles.
    """
    draws = _L2_TURNOVERS * l2_bytes / (shape.active_experts(tokens) * shape.expert_bytes)
    if tokens > _LEAST_TILE_ROWS and tokens * shape.topk / shape.num_experts < _MANY_TILES_ROWS:
        draws = max(draws, _EXPERTS_PER_TIMING / shape.local_experts)
    return min(max(math.ceil(draws), _MIN_DRAWS), _MAX_DRAWS)


def draw_routing(
    shape: LayerShape, tokens: int, distribution: str, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Returns top-k expert ids for each token. The lowest ids are the busiest rank's experts."""
    if distribution == BALANCED:
        stride, token = -(-shape.num_experts // shape.topk), np.arange(tokens)
        first = token if tokens >= stride else token * stride // tokens
        slots = first[:, None] + stride * np.arange(shape.topk)
        return np.asarray(slots % shape.num_experts, np.int64)
    if distribution == SHARED:
        return _from_one_pool(shape, tokens, rng)
    return ids_of(_power_law_counts(shape, tokens, POWER_LAWS[distribution], rng), tokens)


def ids_of(counts: NDArray[np.int64], tokens: int) -> NDArray[np.int64]:
    """Returns a routing that gives each expert its count of tokens."""
    by_load = np.argsort(-counts, kind="stable")
    # No count exceeds `tokens`, so a token never gets one expert twice.
    return np.repeat(by_load, counts[by_load]).reshape(-1, tokens).T.copy()


def _from_one_pool(shape: LayerShape, tokens: int, rng: np.random.Generator) -> NDArray[np.int64]:
    size = min(shape.topk * 3 // 2, shape.num_experts)
    local = max(math.ceil(size / shape.ep_size), size - shape.num_experts + shape.local_experts)
    pool = np.concatenate([np.arange(local), shape.local_experts + np.arange(size - local)])
    return np.asarray(rng.permuted(np.tile(pool, (tokens, 1)), axis=1)[:, : shape.topk], np.int64)


def _power_law_counts(
    shape: LayerShape, tokens: int, alpha: float, rng: np.random.Generator
) -> NDArray[np.int64]:
    total = tokens * shape.topk
    low, high = (1.0, 0.8 * tokens) if total > shape.num_experts else (0.01, 2.0)
    power = 1 - alpha
    weights = (low**power + rng.random(shape.num_experts) * (high**power - low**power)) ** (
        1 / power
    )
    wanted = np.rint(total * weights / weights.sum()).astype(np.int64)
    counts: NDArray[np.int64] = np.minimum(wanted, tokens)
    # The parts are views, so adjusting them changes `counts`.
    ranks = np.array_split(counts, shape.ep_size)
    _adjust(ranks, int(min(wanted.sum(), tokens * shape.num_experts) - counts.sum()), tokens)
    _adjust(ranks, total - int(counts.sum()), tokens)
    busiest = int(np.argmax([rank.sum() for rank in ranks]))
    ranks[0], ranks[busiest] = ranks[busiest], ranks[0]
    return np.concatenate(ranks)


def _adjust(ranks: list[NDArray[np.int64]], change: int, cap: int) -> None:
    """Cycle through the ranks, adding to the least loaded expert or taking from the most."""
    turn = 0
    while change:
        rank = ranks[turn % len(ranks)]
        turn += 1
        step, expert = (1, rank.argmin()) if change > 0 else (-1, rank.argmax())
        if 0 <= rank[expert] + step <= cap:
            rank[expert] += step
            change -= step

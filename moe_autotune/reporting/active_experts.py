"""How many experts get a token under the common schema's routings, which sets the bytes read."""

import functools

import numpy as np
from numpy.typing import NDArray

from moe_autotune.measure.routing import BALANCED, POWER_LAWS, draw_routing
from moe_autotune.records import LayerShape

_DRAWS = 64
_MOST_EXPERTS = 4096


@functools.cache
def active_experts(experts: int, topk: int, ep: int, tokens: int, routing: str) -> float | None:
    """Returns the mean number of active experts on the busiest rank.

    It returns None for a routing that has no formula, and for sizes that no layer has.
    """
    if not max(topk, ep) <= experts <= _MOST_EXPERTS:
        return None
    if routing in POWER_LAWS:
        return _power_law(experts, topk, ep, tokens, POWER_LAWS[routing])
    return _balanced(experts, topk, ep, tokens) if routing == BALANCED else None


def _balanced(experts: int, topk: int, ep: int, tokens: int) -> float:
    shape = LayerShape(experts, topk, 1, 1, "", ep_size=ep)
    # The pattern repeats once there are as many tokens as experts.
    ids = np.unique(draw_routing(shape, min(tokens, experts), BALANCED, np.random.default_rng(0)))
    return int((ids < shape.local_experts).sum())


def _power_law(experts: int, topk: int, ep: int, tokens: int, alpha: float) -> float:
    """Counts, in many draws, what `draw_routing` would activate on the busiest rank.

    `draw_routing` moves tokens one at a time, which takes minutes for a table of 50,000 rows. Only
    the active experts are counted here, and for those the moves can be made all at once.
    """
    total = tokens * topk
    low, high = (1.0, 0.8 * tokens) if total > experts else (0.01, 2.0)
    power = 1 - alpha
    weights = (low**power + _uniform(experts) * (high**power - low**power)) ** (1 / power)
    wanted = np.rint(total * weights / weights.sum(axis=1, keepdims=True)).astype(np.int64)
    counts = np.minimum(wanted, tokens)

    sizes = experts // ep + (np.arange(ep) < experts % ep)
    starts = np.cumsum(sizes) - sizes
    loads = np.add.reduceat(counts, starts, axis=1)
    active = np.add.reduceat(counts > 0, starts, axis=1, dtype=np.int64)
    drawn = wanted.sum(axis=1)
    for change in (drawn - counts.sum(axis=1), total - drawn):
        # The ranks take turns. A token that is added goes to an idle expert while there is one,
        # and a token that is removed idles an expert only when none has two.
        turns = (np.abs(change)[:, None] + np.arange(ep - 1, -1, -1)) // ep
        moved = np.sign(change)[:, None] * turns
        loads = np.clip(loads + moved, 0, sizes * tokens)
        active = np.minimum(np.minimum(active + np.maximum(moved, 0), sizes), loads)
    busiest = np.arange(_DRAWS), loads.argmax(axis=1)
    return float(np.maximum(active[busiest], 1).mean())


@functools.lru_cache(maxsize=32)
def _uniform(experts: int) -> NDArray[np.float64]:
    """Every token count gets the same random numbers, so that a roofline does not zigzag."""
    return np.random.default_rng(0).random((_DRAWS, experts))

"""Routing as a server saw it: counts of one rank's expert loads, and draws that reproduce them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moe_autotune.policy.buckets import distance
from moe_autotune.policy.traffic import fade
from moe_autotune.records import LayerShape, Routing

OBSERVED = "observed"
PLACES = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
"""The positions at which a step's loads are read, from the busiest active expert to the idlest."""
MIN_STEPS = 8
"""A band of token counts is used once this many of its steps have been sampled."""
_REACH = 1.5
_SPREAD = 0.7
"""Tokens are spread if they reach this share of the experts that uniform routing would."""

Ints = NDArray[np.int64]


def band_of(tokens: int) -> int:
    """Returns the band in which a step is summed. There are two bands per doubling of tokens."""
    return 1 + round(2 * math.log2(tokens))


def step_sums(tokens: int, loads: Ints) -> Ints:
    """Returns what one step adds to `Routing.sums`."""
    busy = np.sort(loads[loads > 0])[::-1]
    places = np.rint(np.multiply(PLACES, len(busy) - 1)).astype(int)
    curve = busy[places] if len(busy) else np.zeros(len(PLACES), np.int64)
    return np.array([1, tokens, len(busy), loads.sum(), *curve], dtype=np.int64)


@dataclass(frozen=True)
class Skew:
    """How an average step's tokens are spread over the experts of the rank that sampled it."""

    active: float
    """The number of this rank's experts that get a token."""
    pairs: float
    """The number of pairs of a token and one of this rank's experts."""
    loads: tuple[float, ...]
    """The tokens per expert, at each of `PLACES`."""


class Observed:
    """The routing that servers sampled for one shape, averaged by band of token counts."""

    def __init__(self, shape: LayerShape, records: Iterable[Routing] = (), now: float = 0) -> None:
        self._shape = shape
        bands: dict[int, NDArray[np.float64]] = defaultdict(lambda: np.zeros(4 + len(PLACES)))
        for record in records:
            if len(record.sums) == 4 + len(PLACES):
                bands[record.band] += np.multiply(record.sums, fade(record.at, now))
        # The step count is rounded, so that steps which have only just begun to fade count in full.
        self._means = [s[1:] / s[0] for s in bands.values() if round(s[0]) >= MIN_STEPS and s[1]]

    def at(self, tokens: int) -> Skew | None:
        """Returns the nearest band's skew, scaled to this count, or None if no band is near."""
        mean = min(self._means, key=lambda mean: distance(tokens, mean[0]), default=None)
        if mean is None or distance(tokens, mean[0]) > _REACH:
            return None
        seen, active, pairs, *loads = mean.tolist()
        spread = self._shape.active_experts(tokens) / self._shape.active_experts(seen)
        scale = tokens / seen
        return Skew(active * spread, pairs * scale, tuple(load * scale for load in loads))

    def is_spread(self, tokens: int, least_active: float = 0) -> bool:
        """Whether there are samples near this count, and they show its tokens on many experts."""
        skew, uniform = self.at(tokens), self._shape.active_experts(tokens)
        return skew is not None and skew.active >= max(_SPREAD * uniform, least_active)

    def counts(self, tokens: int, rng: np.random.Generator) -> Ints:
        """Returns one random draw of the tokens per expert, with this rank's experts first."""
        skew, shape = self.at(tokens), self._shape
        assert skew is not None
        local, total = shape.local_experts, tokens * shape.topk
        remote = shape.num_experts - local

        def whole(value: float, low: int, high: int) -> int:
            return min(max(int(value + rng.random()), low), high)

        pairs = whole(skew.pairs, max(0, total - remote * tokens), min(total, local * tokens))
        counts = np.zeros(shape.num_experts, np.int64)
        if pairs:
            active = whole(skew.active, -(-pairs // tokens), min(local, pairs))
            busiest = whole(skew.loads[0], -(-pairs // active), min(tokens, pairs - active + 1))
            curve = np.interp(np.linspace(0, 1, active), PLACES, skew.loads)
            counts[0] = busiest
            counts[1:active] = _share_out(pairs - busiest, curve[1:], 1, busiest)
        counts[local:] = _share_out(total - pairs, np.ones(remote), 0, tokens)
        return counts


def _share_out(total: int, weights: NDArray[np.float64], least: int, most: int) -> Ints:
    """Returns bounded whole numbers that add up to `total`, in proportion to `weights`."""
    wanted = total * (weights + 1e-9) / (weights + 1e-9).sum()
    counts: Ints = np.clip(wanted.astype(np.int64), least, most)
    while missing := total - int(counts.sum()):
        step = 1 if missing > 0 else -1
        movable = np.flatnonzero(counts < most if step > 0 else counts > least)
        furthest = np.argsort(step * (counts - wanted)[movable], kind="stable")
        counts[movable[furthest[: abs(missing)]]] += step
    return counts

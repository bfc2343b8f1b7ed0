"""The candidates that a search of the engine's kernel chooses from, out of its thousands.

They are the prior's best at each token count, and what lies near each bucket's fastest so far.
"""

import functools
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from moe_autotune.families.base import DOWN, Floats, KernelFamily
from moe_autotune.families.triton_knobs import USE_TMA
from moe_autotune.records import Candidate, Config
from moe_autotune.search.prior import Prior

_BASE_CONFIGS, _CONFIGS_PER_BUCKET = 12, 4
"""Compiling costs far more than timing, and buckets share most of their configs."""
_PER_BUCKET = 150
"""This many of the prior's best configs are on offer for each token count."""
_LOG_TIME_PER_SCORE = 0.025
"""A config that the prior scores one point higher is expected to be this much faster."""
_MOST_NEAR = 32
"""The leader is paired with the configs of this many of a bucket's fastest candidates."""
_TMA_STEP, _TMA_HOPE = 3.0, 0.1
"""The prior does not know the down GEMM's TMA path, so it counts as faster until it is timed."""


class Shortlist:
    """The `Space` of a Triton or Marlin layer."""

    counts = range(1, sys.maxsize)

    def __init__(self, family: KernelFamily, prior: Prior, buckets: int) -> None:
        self._family, self._prior, self.name = family, prior, family.name
        self.is_valid = family.is_valid
        self.most_configs = _BASE_CONFIGS + _CONFIGS_PER_BUCKET * buckets
        self.likeliest = functools.cache(self._likeliest)

    def candidates(
        self, standings: Mapping[int, Sequence[Candidate]], *, may_pair: bool
    ) -> Sequence[Candidate]:
        offered, pairs = dict[Candidate, None](), dict[tuple[Config, Config], None]()
        for tokens, timed in standings.items():
            offered |= dict.fromkeys([*timed, *self.likeliest(tokens)])
            pairs |= dict.fromkeys(self._near(timed[:_MOST_NEAR], may_pair))
        offered |= dict.fromkeys(Candidate(self.name, *pair) for pair in pairs)
        return list(filter(self.is_valid, offered))

    def _likeliest(self, tokens: int) -> list[Candidate]:
        """Returns the winners of nearly identical shapes, and then the prior's best configs."""
        ranked = (Candidate(self.name, config, config) for config in self._prior.ranking(tokens))
        best = itertools.chain(self._prior.closest_winners(tokens, 2), ranked)
        return list(itertools.islice(filter(self.is_valid, best), _PER_BUCKET))

    def coordinates(self, configs: Sequence[Config]) -> Floats:
        return np.column_stack([self._family.coordinates(configs), _TMA_STEP * _has_tma(configs)])

    def estimate(self, gemm: str, configs: Sequence[Config], tokens: int) -> Floats:
        hope = _TMA_HOPE * (gemm == DOWN) * _has_tma(configs)
        return np.asarray(-_LOG_TIME_PER_SCORE * self._prior.scores(configs, tokens) - hope)

    def _near(self, best: Sequence[Candidate], may_pair: bool) -> Iterator[tuple[Config, Config]]:
        """Yields small changes to the leader, and its pairings with the others' configs."""
        ups = [c for each in best if (c := self._family.adapt(each.up))]
        downs = [c for each in best if (c := self._family.adapt(each.down))]
        for up, down in zip(ups[:1], downs, strict=False):
            yield from ((moved, moved) for moved in self._family.neighbours(up))
            if may_pair:
                yield from ((other, down) for other in (*ups, *self._family.neighbours(up)))
                yield from ((up, other) for other in (*downs, *self._family.neighbours(down)))


def _has_tma(configs: Sequence[Config]) -> Floats:
    return np.array([config.get(USE_TMA, False) for config in configs], np.float64)

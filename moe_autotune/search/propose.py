"""What to enter in a bucket's next heat, best first."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from moe_autotune.families.base import Floats, KernelFamily
from moe_autotune.records import Candidate, Config
from moe_autotune.search.prior import Prior
from moe_autotune.search.race import Race
from moe_autotune.search.surrogate import hopes

SHORTLIST = 300
_COMPILED_BONUS = 1.2
"""On the prior's log scale. A config that another bucket has compiled is nearly free."""
_CROWDING = 2.0
"""The score lost by being next to an entrant, whose timing would tell us much the same."""
_BORROW_FROM = 4.0
"""Buckets lend each other their best if they share a stock or lie within this ratio of tokens."""


def crowding(points: Floats, entered: int) -> Floats:
    """Returns the score that each config at `points` loses once one of them has entered."""
    return np.asarray(_CROWDING * np.exp(-np.abs(points - points[entered]).sum(axis=1) / 0.6))


class Proposer:
    """Suggests candidates for a race. Each public method is the strategy of one kind of round."""

    def __init__(self, family: KernelFamily, prior: Prior, compiled: Collection[Config]) -> None:
        """`compiled` is shared with the caller, and grows while proposals are being consumed."""
        self._family, self._prior, self._compiled = family, prior, compiled

    def from_prior(self, race: Race, races: Sequence[Race]) -> Iterator[Candidate]:
        """Yields the winners of nearly identical shapes, and then the prior's best configs."""
        tokens = race.bucket.tokens
        yield from self._prior.closest_winners(tokens, 2)
        yield from self._spread(self._shortlist(self._prior.ranking(tokens)), race)

    def from_timings(self, race: Race, races: Sequence[Race]) -> Iterator[Candidate]:
        """Yields the configs that are likeliest to beat the leader, by the others' timings."""
        ranking = self._prior.ranking(race.bucket.tokens)
        timed = {c.up: e.mean for c, e in race.estimates.items() if c.up == c.down}
        scores = hopes(self._family, ranking, timed)
        yield from self._spread(self._shortlist(scores), race)

    def local_moves(self, race: Race, races: Sequence[Race]) -> Iterator[Candidate]:
        """Yields the leaders of nearby buckets, and then small changes to this bucket's leader."""

        def gap(other: Race) -> float:
            return abs(math.log(other.bucket.tokens / race.bucket.tokens))

        nearby = [
            other
            for other in sorted(races, key=gap)
            if gap(other) <= math.log(_BORROW_FROM) or other.stock == race.stock
        ]
        borrowed = [other.leader for other in nearby if other.leader not in race.tried]
        yield from islice(filter(self._family.is_valid, dict.fromkeys(borrowed)), 2)
        if start := self._family.adapt(race.leader.up):
            moves = self._prior.score(self._family.neighbours(start), race.bucket.tokens)
            yield from self._spread(moves, race)

    def split_gemms(self, race: Race, races: Sequence[Race]) -> Iterator[Candidate]:
        """Yields the leader with one GEMM changed, to a runner-up's config or the model's pick."""
        up, down = (self._family.adapt(c) for c in (race.leader.up, race.leader.down))
        if up is None or down is None:
            return
        for changed in self._family.for_down_gemm(down):
            yield from self._pair(up, changed)
        timed = [self._family.adapt(other.up) for other in race.standings()]
        runners_up = [c for c in dict.fromkeys(timed) if c and c != up and self._pair(c, down)][:2]
        for other in runners_up:
            yield from self._pair(up, other) + self._pair(other, down)
        # The down GEMM is often short and wide, and may want a tile that lost on the two GEMMs'
        # sum.
        tokens = race.bucket.tokens
        moves = list(self._prior.score(self._family.neighbours(down), tokens))
        for i in np.argsort(self._family.estimate(moves, tokens)[1], kind="stable"):
            yield from self._pair(up, moves[i])

    def join_gemms(self, race: Race, races: Sequence[Race]) -> Iterator[Candidate]:
        """Yields new pairings of the best candidates' halves, since the two GEMMs' times add up."""
        standings = [other for other in race.standings()[:3] if other.up != other.down]
        for one in standings:
            for other in standings:
                yield from self._pair(one.up, other.down)

    def _shortlist(self, ranking: Mapping[Config, float]) -> dict[Config, float]:
        compiled = {config: ranking[config] for config in self._compiled if config in ranking}
        return dict(islice(ranking.items(), SHORTLIST)) | compiled

    def _pair(self, up: Config, down: Config) -> list[Candidate]:
        candidate = Candidate(self._family.name, up, down)
        return [candidate] if self._family.is_valid(candidate) else []

    def _spread(self, scores: Mapping[Config, float], race: Race) -> Iterator[Candidate]:
        """Yields configs by falling score, and marks down those much like one just entered."""
        configs = list(scores)
        points = self._family.coordinates(configs)
        left = np.array([scores[c] + _COMPILED_BONUS * (c in self._compiled) for c in configs])
        for _ in configs:
            best = int(left.argmax())
            left[best] = -np.inf
            candidate = Candidate(self._family.name, configs[best], configs[best])
            if candidate not in race.tried:
                yield candidate
                if candidate in race.tried:
                    left -= crowding(points, best)

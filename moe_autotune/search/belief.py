"""What is believed of the times of a kernel family's candidates in one bucket.

A candidate's log time is a sum of one term for each GEMM. Each term is a Gaussian process over the
family's coordinates, whose mean is the estimate. So timing one candidate says something of every
other that has one of its configs, or a config like them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from moe_autotune.families.base import DOWN, GEMMS, UP, Floats, Space
from moe_autotune.records import Candidate, Config
from moe_autotune.search.prior import similarity

_SHARES = {UP: 0.63, DOWN: 0.37}
"""Each GEMM's usual share of the layer's time."""
_MODEL_ERROR = 0.12
"""How far the estimate is usually off for one GEMM, in log units."""
_REACH, _ROUGHNESS = 2.5, 0.1
"""A timing says something of configs this far away, but for this share of their variance."""
_NOISE = 0.012
_UNKNOWN_LEVEL = 10.0
"""The variance of what is common to all candidates, of which the estimate says nothing."""
_CLOSE = 0.3
"""Times further than this behind the best are compressed, as it matters little how bad they are."""
_WITHOUT_A_BEST = 0.2
"""While a bucket has no candidate at all, one that is this far behind the best gains 1/e of it."""
_FAR = 100.0
_MOST_KNOWN = 32
"""This many of the fastest timings count, and of the latest. The work grows with their cube."""

Mask = NDArray[np.bool_]
Fits = Callable[[Candidate, int], bool]
"""Whether the server has the memory for a candidate at a token count. Its up config decides."""


class Grid:
    """A list of candidates as arrays. A candidate's place is its index in that list."""

    def __init__(self, space: Space, candidates: Iterable[Candidate]) -> None:
        self._space, self.candidates = space, list(candidates)
        self.places = {candidate: place for place, candidate in enumerate(self.candidates)}
        self._configs, self.indices, self.covariances = {}, {}, {}
        for gemm in GEMMS:
            index: dict[Config, int] = {}
            parts = [index.setdefault(getattr(c, gemm), len(index)) for c in self.candidates]
            self._configs[gemm], self.indices[gemm] = list(index), np.array(parts, np.intp)
            points = space.coordinates(list(index))
            alike = similarity(points, points, _REACH) + _ROUGHNESS * np.eye(len(points))
            self.covariances[gemm] = (_SHARES[gemm] * _MODEL_ERROR) ** 2 * alike
        self.is_split: Mask = np.array([c.up != c.down for c in self.candidates], np.bool_)

    def estimate(self, tokens: int, fits: Fits = lambda candidate, tokens: True) -> Floats:
        """Returns each candidate's log time, up to a constant. It is infinite if it cannot win."""
        up, down = (
            _SHARES[g] * self._space.estimate(g, self._configs[g], tokens)[self.indices[g]]
            for g in GEMMS
        )
        _, firsts = np.unique(self.indices[UP], return_index=True)
        fitting = np.array([fits(self.candidates[place], tokens) for place in firsts], np.bool_)
        return np.where(fitting[self.indices[UP]], up + down, np.inf)

    def among(self, configs: Collection[Config]) -> tuple[Mask, Mask]:
        """Returns, for each GEMM, which candidates have one of these configs for it."""
        up, down = (np.array([c in configs for c in self._configs[g]], np.bool_) for g in GEMMS)
        return up[self.indices[UP]], down[self.indices[DOWN]]

    def marked(self, candidates: Iterable[Candidate]) -> Mask:
        mask = np.zeros(len(self.candidates), np.bool_)
        mask[[self.places[each] for each in candidates if each in self.places]] = True
        return mask


class Belief:
    """The posterior in one bucket. Times are in log units throughout."""

    def __init__(
        self, grid: Grid, estimates: Floats, is_open: Mask, times: Mapping[Candidate, float]
    ) -> None:
        """`times` are the bucket's timings so far, of this family and of any other."""
        self._grid, self._estimates = grid, estimates
        self.is_open: Mask = is_open & np.isfinite(estimates)
        """The candidates that may still be tried here."""
        best = min(times.values(), default=np.inf)
        timed = {grid.places[c]: time for c, time in times.items() if c in grid.places}
        timed = {place: time for place, time in timed.items() if np.isfinite(estimates[place])}
        kept = [*sorted(timed, key=timed.__getitem__)[:_MOST_KNOWN], *list(timed)[-_MOST_KNOWN:]]
        timed = {place: timed[place] for place in kept}
        own = min(timed.values(), default=0)
        self._known = {p: own + _CLOSE * np.log1p((t - own) / _CLOSE) for p, t in timed.items()}
        self._leading = best if timed else np.inf
        self._update()

    def suppose(self, place: int) -> None:
        """Take a candidate as timed, and as fast as expected, so that the next is unlike it."""
        self._known.setdefault(place, self.means[place])
        self._update()

    def best_of(self, allowed: Mask) -> int | None:
        means = np.where(allowed, self.means, np.inf)
        return int(means.argmin()) if np.isfinite(means).any() else None

    def gains(self, compiled: Mask | None = None) -> Floats:
        """Returns how much each open candidate is expected to gain on the bucket's best so far.

        That includes the `compiled` candidates if any are given, and else only the timed ones.
        """
        timed = min(self._known, key=lambda place: self.means[place], default=None)
        best = timed if compiled is None else self.best_of(compiled)
        if best is None:
            behind = self.means - self.means.min(initial=_FAR)
            return np.asarray(np.exp(-behind / _WITHOUT_A_BEST) * self.is_open)
        up, down = (self._variances_from(gemm, best) for gemm in GEMMS)
        deviations = np.sqrt(up + down + _NOISE**2 / 4)
        # This curve is close to the expected improvement of a normal variable.
        leads = np.maximum(min(self.means[best], self._leading) - self.means, -_FAR) / deviations
        return np.asarray(deviations * np.logaddexp(0, 1.75 * leads) / 1.75 * self.is_open)

    def _variances_from(self, gemm: str, place: int) -> Floats:
        """Returns the variance of each candidate's difference from this one, in one GEMM."""
        covariances, indices = self._grid.covariances[gemm], self._grid.indices[gemm]
        apart = self._cross[gemm] - self._cross[gemm][indices[place]]
        before = 2 * (covariances[0, 0] - covariances[indices[place]])
        return np.asarray(np.maximum(before - (apart @ self._inverse * apart).sum(1), 0)[indices])

    def _update(self) -> None:
        places, indices = np.array(list(self._known), np.intp), self._grid.indices
        self._cross = {g: self._grid.covariances[g][:, indices[g][places]] for g in GEMMS}
        among = sum(self._cross[g][indices[g][places]] for g in GEMMS) + _UNKNOWN_LEVEL
        self._inverse = np.linalg.inv(among + _NOISE**2 * np.eye(len(places)))
        errors = np.array(list(self._known.values())) - self._estimates[places]
        level = errors.mean() if self._known else 0
        weights = self._inverse @ (errors - level)
        up, down = ((self._cross[g] @ weights)[indices[g]] for g in GEMMS)
        self.means: Floats = self._estimates + up + down + level + _UNKNOWN_LEVEL * weights.sum()

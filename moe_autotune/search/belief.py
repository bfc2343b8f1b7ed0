"""What is believed of the times of one of our kernels in one bucket, for every pair of configs.

A pair's log time is a sum of one term for each GEMM. Each term is a Gaussian process over the
family's coordinates, whose mean is the family's cost model. So timing one pair says something of
every pair that has one of its configs, or a config like them.
"""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from moe_autotune.families.base import Floats
from moe_autotune.families.split import DOWN, GEMMS, UP, SplitFamily
from moe_autotune.records import Candidate, Config
from moe_autotune.search.prior import similarity

_SHARES = {UP: 0.63, DOWN: 0.37}
"""Each GEMM's usual share of the layer's time."""
_MODEL_ERROR = 0.12
"""How far the cost model is usually off for one GEMM, in log units."""
_REACH, _ROUGHNESS = 2.5, 0.1
"""A timing says something of configs this far away, but for this share of their variance."""
_NOISE = 0.012
_UNKNOWN_LEVEL = 10.0
"""The variance of what is common to all pairs, of which the cost model says nothing."""
_WITHOUT_A_PAIR = 0.2
"""While a bucket has no pair at all, one that is this far behind the best gains 1/e of it."""
_FAR = 100.0

Mask = NDArray[np.bool_]
Place = tuple[int, int]
"""A pair, as the indices of its configs in the family's two spaces."""


class Grid:
    """All pairs of a family's configs, with the up GEMM's along the first axis."""

    def __init__(self, family: SplitFamily) -> None:
        self.family, spaces = family, family.spaces
        self._indices = {gemm: {c: i for i, c in enumerate(spaces[gemm])} for gemm in GEMMS}
        ups, downs = (np.array([hash(family.shared_knobs(c)) for c in spaces[g]]) for g in GEMMS)
        self.is_valid: Mask = ups[:, None] == downs
        self.covariances = {}
        for gemm in GEMMS:
            points = np.array([family.coordinates(config) for config in spaces[gemm]])
            alike = similarity(points, points, _REACH) + _ROUGHNESS * np.eye(len(points))
            self.covariances[gemm] = (_SHARES[gemm] * _MODEL_ERROR) ** 2 * alike

    def place_of(self, candidate: Candidate) -> Place | None:
        up, down = self._indices[UP].get(candidate.up), self._indices[DOWN].get(candidate.down)
        return None if up is None or down is None else (up, down)

    def candidate_at(self, place: Place) -> Candidate:
        spaces = self.family.spaces
        return Candidate(self.family.name, spaces[UP][place[0]], spaces[DOWN][place[1]])

    def among(self, configs: Collection[Config]) -> tuple[Mask, Mask]:
        """Returns, for each GEMM, which of its configs are among these."""
        up, down = (np.array([c in configs for c in self.family.spaces[g]]) for g in GEMMS)
        return up, down


class Belief:
    """The posterior of one family in one bucket. Times are in log units throughout."""

    def __init__(self, grid: Grid, tokens: int) -> None:
        self.grid = grid
        estimates = {gemm: _SHARES[gemm] * grid.family.estimate(gemm, tokens) for gemm in GEMMS}
        self._prior = estimates[UP][:, None] + estimates[DOWN]
        self.is_open = grid.is_valid & np.isfinite(self._prior)
        """The pairs that may still be tried here."""
        self._prior[~self.is_open] = np.inf
        self.learn({})

    def rule_out(self, up: int) -> None:
        """No pair with this config of the up GEMM can run here. It shows at the next `learn`."""
        self.is_open[up], self._prior[up] = False, np.inf

    def learn(self, times: Mapping[Candidate, float]) -> None:
        """Forget what was supposed, and go by these timings."""
        places = ((self.grid.place_of(candidate), time) for candidate, time in times.items())
        self._known = {p: time for p, time in places if p and np.isfinite(self._prior[p])}
        self.has_timings = bool(self._known)
        self._update()

    def suppose(self, place: Place) -> None:
        """Take the pair as timed, and as fast as expected, so that the next choice is unlike it."""
        self._known.setdefault(place, self.means[place])
        self._update()

    def best_of(self, allowed: Mask) -> Place | None:
        means = np.where(allowed, self.means, np.inf)
        return place_of_least(means) if np.isfinite(means).any() else None

    def gains(self, rival: float, compiled: Mask | None = None) -> Floats:
        """Returns how much each open pair is expected to gain on `rival` and on the best so far.

        That is the best of the `compiled` pairs if any are given, and else of the timed ones.
        """
        timed = min(self._known, key=lambda place: self.means[place], default=None)
        best = timed if compiled is None else self.best_of(compiled)
        if best is None:
            behind = self.means - min(self.means.min(), _FAR)
            return np.asarray(np.exp(-behind / _WITHOUT_A_PAIR) * self.is_open)
        bar = min(self.means[best], rival) if self.has_timings else self.means[best]
        up, down = (self._variances_from(gemm, at) for gemm, at in zip(GEMMS, best, strict=True))
        deviations = np.sqrt(up[:, None] + down + _NOISE**2 / 4)
        # This curve is close to the expected improvement of a normal variable.
        leads = np.maximum(bar - self.means, -_FAR) / deviations
        return np.asarray(deviations * np.logaddexp(0, 1.75 * leads) / 1.75 * self.is_open)

    def _variances_from(self, gemm: str, at: int) -> Floats:
        """Returns the variance of each config's difference from the one at `at`."""
        posterior = self._posteriors[gemm]
        return np.asarray(
            np.maximum(posterior.diagonal() + posterior[at, at] - 2 * posterior[at], 0)
        )

    def _update(self) -> None:
        covariances = self.grid.covariances
        if not self._known:
            self.means, self._posteriors = self._prior.copy(), covariances
            return
        indices = dict(zip(GEMMS, np.array(list(self._known)).T, strict=True))
        cross = {gemm: covariances[gemm][:, indices[gemm]] for gemm in GEMMS}
        among = sum(cross[gemm][indices[gemm]] for gemm in GEMMS) + _UNKNOWN_LEVEL
        inverse = np.linalg.inv(among + _NOISE**2 * np.eye(len(self._known)))
        errors = np.array([time - self._prior[place] for place, time in self._known.items()])
        weights = inverse @ (errors - errors.mean())
        level = errors.mean() + _UNKNOWN_LEVEL * weights.sum()
        self.means = self._prior + (cross[UP] @ weights)[:, None] + cross[DOWN] @ weights + level
        self._posteriors = {g: covariances[g] - cross[g] @ inverse @ cross[g].T for g in GEMMS}


def place_of_least(values: Floats) -> Place:
    up, down = np.unravel_index(values.argmin(), values.shape)
    return int(up), int(down)

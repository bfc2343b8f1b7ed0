"""Guesses the times of a bucket's untried configs from those of its timed ones.

It is a Gaussian process over the kernel family's coordinates, whose mean follows the prior's score.
"""

from collections.abc import Mapping

import numpy as np

from moe_autotune.families.base import KernelFamily
from moe_autotune.records import Config
from moe_autotune.search.prior import similarity

_REACH = 3.0
"""A timing says something about configs this far away, in the family's coordinates."""
_ROUGHNESS = 0.1
"""The share of the variance that belongs to one config alone, timing noise included."""
_CLOSE = 0.05
"""Times further than this behind the best are compressed, as it matters little how bad they are."""
_OPTIMISM = 1.5
"""A config is hoped to be this many standard deviations faster than its guess."""
_SCORE_PER_DEVIATION = 3.0


def hopes(
    family: KernelFamily, ranking: Mapping[Config, float], log_times: Mapping[Config, float]
) -> dict[Config, float]:
    """Returns the prior's `ranking` anew: by how fast each config may be, on the same scale."""
    configs = list(ranking)
    known = [i for i, config in enumerate(configs) if config in log_times]
    times = np.array([log_times[configs[i]] for i in known])
    if len(set(times.tolist())) < 3:
        return dict(ranking)
    lags = np.log1p((times - times.min()) / _CLOSE)
    lags = (lags - lags.mean()) / lags.std()

    # The prior counts for as much as it has been right here, and always for a little.
    scores = np.array(list(ranking.values()))
    scores -= scores[known].mean()
    slope = min(float(scores[known] @ lags / (scores[known] @ scores[known] + 1)), -0.1)

    points = family.coordinates(configs)
    alike = similarity(points, points[known], _REACH)
    weights = alike @ np.linalg.inv(alike[known] + _ROUGHNESS * np.eye(len(known)))
    guesses = slope * scores + weights @ (lags - slope * scores[known])
    deviations = np.sqrt(np.maximum(1 - (weights * alike).sum(axis=1), 0))
    hoped = _SCORE_PER_DEVIATION * (_OPTIMISM * deviations - guesses)
    return {configs[i]: float(hoped[i]) for i in np.argsort(-hoped, kind="stable").tolist()}

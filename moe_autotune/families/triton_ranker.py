"""A ranker of Triton configs that was learned from public timings: a few small neural networks.

`benchmarks/learn_prior.py` learns it, and `cache/README.md` gives the data's source.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moe_autotune.families.base import H100, DeviceLimits, Floats, KernelFamily
from moe_autotune.families.triton_features import GRID, features
from moe_autotune.families.triton_knobs import NAME
from moe_autotune.families.triton_model import Tiles
from moe_autotune.records import Config, LayerShape

_LEAST_WIDTH = 512
"""The data has no narrower layer."""
_WEIGHT_ON_KNOWN_GPU, _WEIGHT_ELSEWHERE = 0.4, 0.3
_LEAST_CHANCE = 1e-5
"""The ranker has seen only the up GEMM, so it may not rule a config out altogether."""

Gpu = tuple[int, ...]
Network = list[tuple[Floats, Floats]]
"""Each layer's weights and biases. There is a ReLU between layers."""


def covers(family: KernelFamily, shape: LayerShape, limits: DeviceLimits) -> bool:
    """Whether the layer is of the kind that the ranker's data timed."""
    return (
        family.name == NAME
        and limits.platform == "cuda"
        and not shape.quantization
        and shape.dtype in ("bfloat16", "float16")
        and min(shape.sharded_intermediate, shape.hidden_size) >= _LEAST_WIDTH
    )


def gpu_of(limits: DeviceLimits) -> Gpu:
    """Returns what tells GPUs apart here. An H100 and an H800 are the same chip."""
    return limits.capability, limits.processors, limits.l2_bytes


def grid_configs() -> list[Config]:
    return [Config(dict(zip(GRID, v, strict=True))) for v in itertools.product(*GRID.values())]


@dataclass(frozen=True)
class Ranker:
    """What was learned. The networks' inputs are the features, and then a flag for each GPU."""

    gpus: list[Gpu]
    low: Floats
    high: Floats
    """Features are held within the data's range, beyond which a network's answers are wild."""
    networks: list[Network]

    @classmethod
    def from_plain(cls, plain: Any) -> "Ranker":
        """Raises ValueError, TypeError or KeyError unless `plain` is a ranker of our features."""
        ranker = cls(
            [tuple(map(int, gpu)) for gpu in plain["gpus"]],
            np.array(plain["low"], dtype=np.float64),
            np.array(plain["high"], dtype=np.float64),
            [
                [(np.array(w, dtype=np.float64), np.array(b, dtype=np.float64)) for w, b in layers]
                for layers in plain["networks"]
            ],
        )
        shape = LayerShape(1, 1, _LEAST_WIDTH, _LEAST_WIDTH, "bfloat16")
        rows = features(Tiles(*np.ones((len(GRID), 1))), shape, H100, 1)
        if not ranker.networks or not np.isfinite(ranker.scores(rows, H100)).all():
            raise ValueError("its networks give no scores")
        return ranker

    def scores(self, rows: Floats, limits: DeviceLimits) -> Floats:
        """Returns the log odds that each row's config is among the fastest, up to a constant."""
        flags = np.tile([gpu == gpu_of(limits) for gpu in self.gpus], (len(rows), 1))
        inputs, total = np.hstack([np.clip(rows, self.low, self.high), flags]), np.zeros(len(rows))
        for *hidden, (last_weights, last_biases) in self.networks:
            values = inputs
            for weights, biases in hidden:
                values = np.maximum(values @ weights + biases, 0)
            total += (values @ last_weights + last_biases).reshape(len(rows))
        return total / len(self.networks)


class RankerAdvice:
    """What the ranker says of one layer and device, which it must cover."""

    def __init__(
        self, ranker: Ranker, family: KernelFamily, shape: LayerShape, limits: DeviceLimits
    ) -> None:
        self._ranker, self._family, self._shape, self._limits = ranker, family, shape, limits
        self.configs = grid_configs()
        self.knows_device = gpu_of(limits) in ranker.gpus
        self.weight = _WEIGHT_ON_KNOWN_GPU if self.knows_device else _WEIGHT_ELSEWHERE
        """Its share of the prior's score, from 0 to 1."""
        self._tiles = Tiles.of(self.configs)
        self._log_chances: dict[int, Floats] = {}

    def scores(self, configs: Sequence[Config], tokens: int) -> Floats:
        """Returns the log of each config's chance of being among the fastest.

        A config outside the grid gets the score of the nearest one in it.
        """
        if tokens not in self._log_chances:
            self._log_chances[tokens] = self._score_grid(tokens)
        nearest = [
            np.abs(np.log(knob[:, None] / values)).argmin(axis=1)
            for knob, values in zip(Tiles.of(configs), GRID.values(), strict=True)
        ]
        return np.asarray(self._log_chances[tokens][tuple(nearest)])

    def _score_grid(self, tokens: int) -> Floats:
        worth = self._family.worth_compiling(self.configs, tokens)
        chances = np.zeros(len(worth))
        if worth.any():
            rows = features(self._tiles, self._shape, self._limits, tokens)[worth]
            scores = self._ranker.scores(rows, self._limits)
            chances[worth] = np.exp(scores - np.logaddexp.reduce(scores))
        return np.log(chances + _LEAST_CHANCE).reshape([len(values) for values in GRID.values()])

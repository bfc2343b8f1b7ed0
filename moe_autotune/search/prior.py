"""Ranks configs before any is timed: by similar layers' winners, a cost model and any advice."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from moe_autotune.devices import device_distance
from moe_autotune.families.base import Floats, KernelFamily
from moe_autotune.families.triton_ranker import RankerAdvice
from moe_autotune.records import Candidate, Config, Decision, ImportedConfig, LayerShape

_BLUR = 0.6
"""A winner also raises the score of configs about this far away, in the family's coordinates."""
_MODEL_WEIGHT = 4.0
"""The score lost per unit of predicted log time. A config that is 25% slower loses about 1."""
_UNKNOWN_DISTANCE = 7.0
"""Examples further away than this say less than the cost model does."""


@dataclass(frozen=True)
class Example:
    """A config that won somewhere. Engines' files do not record top-k or the hidden size."""

    device: str
    quantization: str
    local_experts: int
    sharded_intermediate: int
    tokens: int
    candidate: Candidate
    rows_per_token: float | None = None
    """Top-k over the number of EP ranks."""
    hidden_size: int | None = None

    @property
    def is_from_file(self) -> bool:
        return self.hidden_size is None

    @classmethod
    def from_decision(cls, decision: Decision) -> "Example":
        shape = decision.shape
        return cls(
            decision.environment.device,
            shape.quantization,
            shape.local_experts,
            shape.sharded_intermediate,
            decision.tokens,
            decision.winner,
            shape.topk / shape.ep_size,
            shape.hidden_size,
        )

    @classmethod
    def from_import(cls, entry: ImportedConfig) -> "Example":
        sizes = entry.local_experts, entry.sharded_intermediate, entry.tokens
        return cls(entry.device, entry.quantization, *sizes, entry.candidate)


class Prior:
    """Scores the configs of one kernel family for one shape and device, without timing any."""

    def __init__(
        self,
        family: KernelFamily,
        shape: LayerShape,
        device: str,
        examples: Iterable[Example],
        advice: RankerAdvice | None = None,
    ) -> None:
        self._family, self.shape = family, shape
        self._scored: dict[int, dict[Config, float]] = {}
        examples = list(examples)
        if advice and not advice.knows_device and _has_own_file(examples, shape, device):
            advice = None  # Brute force on this very device says more than a guess from others.
        self._advice = advice
        adapted = {c: family.adapt(c) for c in dict.fromkeys(e.candidate.up for e in examples)}
        usable = [(e, config) for e in examples if (config := adapted[e.candidate.up])]
        self._examples = [example for example, _ in usable]
        self._space = family.space(config for _, config in usable)
        if advice:
            self._space = list(dict.fromkeys([*self._space, *advice.configs]))
        self._points = family.coordinates(self._space)
        index = {config: i for i, config in enumerate(self._space)}
        winners, self._winner_of = np.unique(
            np.array([index[config] for _, config in usable], dtype=np.intp), return_inverse=True
        )
        self._winners = self._points[winners]
        self._support = similarity(self._points, self._winners)
        self._shape_distance = _shape_distances(self._examples, shape, device)
        self._log_rows = np.log2([_rows_per_expert(example) for example in self._examples])

    def ranking(self, tokens: int) -> list[Config]:
        """Returns the configs worth compiling, best first."""
        scores = self._scores(self._space, self._support, tokens)
        order = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
        return [self._space[i] for i in order.tolist()]

    def scores(self, configs: Sequence[Config], tokens: int) -> Floats:
        """Returns a score on a log scale for each config, in or outside the space."""
        scored = self._scored.setdefault(tokens, {})
        if new := [config for config in configs if config not in scored]:
            support = similarity(self._family.coordinates(new), self._winners)
            scored.update(zip(new, self._scores(new, support, tokens).tolist(), strict=True))
        return np.array([scored[config] for config in configs])

    def closest_winners(self, tokens: int, count: int) -> list[Candidate]:
        """Returns the winners of nearly identical shapes, as from before an engine upgrade."""
        distances = self._distances(tokens)
        near = (i for i in np.argsort(distances, kind="stable")[: 4 * count] if distances[i] < 0.5)
        candidates = dict.fromkeys(self._examples[i].candidate for i in near)
        return list(filter(self._family.is_valid, candidates))[:count]

    def _scores(self, configs: Sequence[Config], support: Floats, tokens: int) -> Floats:
        weights = np.exp(-self._distances(tokens))
        votes = np.bincount(self._winner_of, weights, minlength=len(self._winners))
        known = np.log(support @ votes + np.exp(-_UNKNOWN_DISTANCE))
        up, down = self._family.estimate(configs, tokens)
        scores = known - _MODEL_WEIGHT * np.log(up + down)
        if advice := self._advice:
            scores += advice.weight * (advice.scores(configs, tokens) - scores)
        return np.where(self._family.worth_compiling(configs, tokens), scores, -np.inf)

    def _distances(self, tokens: int) -> Floats:
        rows = tokens * self.shape.topk / self.shape.num_experts
        return np.asarray(self._shape_distance + np.abs(self._log_rows - np.log2(rows)))


def similarity(points: Floats, others: Floats, reach: float = _BLUR) -> Floats:
    """Returns, for each pair, a number that falls from 1 as their L1 distance grows."""
    alike = np.ones((len(points), len(others)))
    for axis in range(points.shape[-1]):
        # A knob has few values, so this is much less work than an exponential per pair.
        values, rows = np.unique(points[:, axis], return_inverse=True)
        alike *= np.exp(-np.abs(values[:, None] - others[:, axis]) / reach)[rows]
    return alike


def _has_own_file(examples: Iterable[Example], shape: LayerShape, device: str) -> bool:
    """Whether there is a config file for this device and these weights, for a layer of any size."""
    names = {e.device for e in examples if e.is_from_file and e.quantization == shape.quantization}
    return any(device_distance(name, device) == 0 for name in names)


def _rows_per_expert(example: Example) -> float:
    usual_topk = 2 if example.local_experts <= 16 else 8
    return example.tokens * (example.rows_per_token or usual_topk) / example.local_experts


def _shape_distances(examples: Sequence[Example], shape: LayerShape, device: str) -> Floats:
    """Returns how unlike ours each example is. One unit equals a doubling of rows per expert."""

    def doublings(sizes: list[int], ours: int) -> Floats:
        return np.asarray(np.abs(np.log2(np.array(sizes, dtype=np.float64) / ours)))

    devices = {name: device_distance(name, device) for name in {e.device for e in examples}}
    hidden = shape.hidden_size
    return np.asarray(
        np.array([devices[e.device] + 3 * (e.quantization != shape.quantization) for e in examples])
        + 0.5 * doublings([e.sharded_intermediate for e in examples], shape.sharded_intermediate)
        + 0.3 * doublings([e.local_experts for e in examples], shape.local_experts)
        + 0.3 * doublings([e.hidden_size or 2 * hidden for e in examples], hidden)
    )

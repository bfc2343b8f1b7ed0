"""The family of every backend that we only measure. Its one candidate is the backend itself."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from moe_autotune.kernels.base import Floats
from moe_autotune.records import UNTUNED, Candidate, Config

AS_IT_IS = Candidate(UNTUNED, Config({}), Config({}))
LABEL = "the engine's own kernel"


class UntunedFamily:
    """A kernel family with nothing to choose from."""

    name = UNTUNED

    def is_valid(self, candidate: Candidate) -> bool:
        return candidate == AS_IT_IS

    def adapt(self, config: Config) -> Config | None:
        return None

    def space(self, known: Iterable[Config]) -> list[Config]:
        return []

    def worth_compiling(self, configs: Sequence[Config], tokens: int) -> NDArray[np.bool_]:
        return np.zeros(len(configs), dtype=np.bool_)

    def coordinates(self, configs: Sequence[Config]) -> Floats:
        return np.zeros((len(configs), 0))

    def estimate(self, configs: Sequence[Config], tokens: int) -> tuple[Floats, Floats]:
        return np.ones(len(configs)), np.ones(len(configs))

    def neighbours(self, config: Config) -> list[Config]:
        return []

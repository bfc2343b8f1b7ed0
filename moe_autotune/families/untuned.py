"""The family of every backend that we only measure. Its one candidate is the backend itself."""

from moe_autotune.families.base import KernelFamily
from moe_autotune.records import UNTUNED, Candidate, Config

AS_IT_IS = Candidate(UNTUNED, Config({}), Config({}))
LABEL = "the engine's own kernel"


class UntunedFamily(KernelFamily):
    """A kernel family that is never searched, and so implements only `is_valid`."""

    name = UNTUNED

    def is_valid(self, candidate: Candidate) -> bool:
        return candidate == AS_IT_IS

"""The flags that an operator should pass for a faster backend. We never pass them ourselves."""

from typing import TYPE_CHECKING, NamedTuple

from moe_autotune import log
from moe_autotune.backends.forecast import (
    BackendRace,
    backend_races,
    choice_for,
    installed_libraries,
    shapes_of,
)
from moe_autotune.backends.rule import LEAST_GAIN, Choice, Standing
from moe_autotune.engine.description import known_engines
from moe_autotune.records import INTERPRETER_NOTE, Environment, LayerShape
from moe_autotune.server import Deployment

if TYPE_CHECKING:
    from moe_autotune.warmup.next_start import NextStart


class Advice(NamedTuple):
    """A race's choice, where it is clearly faster than the backend that a server has."""

    choice: Choice
    present: Standing
    flags: list[str]
    """There are none if the choice is the engine's default."""

    def __str__(self) -> str:
        chosen, present = self.choice.chosen, self.present
        where, rival = chosen.curve.environment, present.curve.kernel
        speed = f"{(chosen.gain or 1) / (present.gain or 1):.2f} times as fast as {rival}"
        if where.interpreted:
            speed = f"faster than {rival} when {INTERPRETER_NOTE},"
        growth_mib = chosen.growth_mib - present.growth_mib
        memory = f"; it takes {growth_mib:.0f} MiB more per GPU, out of the KV cache"
        action = f"leave out {known_engines()[where.engine].backend_flag}"
        return (
            f"{'pass ' + ' '.join(self.flags) if self.flags else action} for MoE layers that are "
            f"{speed} {self.choice.basis}{memory if growth_mib >= 1 else ''}"
        )


def flags_of(choice: Choice, deployment: Deployment | None = None) -> list[str]:
    """Returns the engine's own flags with which a server runs the choice as it was raced."""
    if choice.keeps_default:
        return []
    default, has_draft = choice.default.curve, bool(deployment and deployment.has_draft)
    engine = known_engines()[default.environment.engine]
    others = engine.flags_beside(default, has_draft)
    return [engine.backend_flag, choice.chosen.curve.backend, *others]


def standing_of(choice: Choice, backend: str, kernel: str = "") -> Standing | None:
    """Returns how a server's backend has done, if it was timed.

    If the running `kernel` is known it decides, since several names can select one kernel.
    """
    timed = (each for each in choice.standings if each.gain)
    if kernel:
        return next((each for each in timed if each.curve.kernel == kernel), None)
    return next((each for each in timed if each.curve.backend == backend), None)


def advice_for(
    start: "NextStart", race: BackendRace, deployment: Deployment, kernel: str = ""
) -> Advice | None:
    choice = choice_for(start, race, deployment=deployment)
    present = standing_of(choice, deployment.backend, kernel)
    if deployment.why_fixed or not present or present.curve.problem:
        return None
    if (choice.chosen.gain or 0) < LEAST_GAIN * (present.gain or 0):
        return None
    return Advice(choice, present, flags_of(choice, deployment))


def log_advice(
    start: "NextStart", where: Environment, shape: LayerShape, kernel: str, deployment: Deployment
) -> None:
    """In a server: log the advice of the latest race for this layer group, if it has any."""
    for race in backend_races(start.cache):
        fits = shape in shapes_of(race) and race[0].environment.differs_only_in_kernel(where)
        if fits and race[0].libraries == installed_libraries():
            if advice := advice_for(start, race, deployment, kernel):
                log.info(f"the cache knows a faster backend: {advice}")
            return

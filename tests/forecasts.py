"""Short ways to ask what a next start would do."""

import time
from pathlib import Path

from moe_autotune.backends import forecast
from moe_autotune.backends.probation import _held
from moe_autotune.policy.suspects import suspects_of
from moe_autotune.settings import Settings
from moe_autotune.store.deaths import Deaths
from moe_autotune.warmup.next_start import NextStart


def served_next(cache, path, environment, shape, workload):
    return NextStart(cache, Settings(path)).served(environment, shape, workload)


def choice_for(cache, race, workload):
    return forecast.choice_for(NextStart(cache, Settings(Path("/no/journal"))), race, workload)


def suspects(path, environment, shape, now=None):
    return suspects_of(Deaths(path).of(environment, shape), now or time.time())


def die_during(probation):
    """Leave its entry as a killed process does."""
    _held.pop(probation.entry)[0].close()

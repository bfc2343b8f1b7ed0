"""A backend race as the report shows it: each backend's curve and standing, and the choice."""

from typing import Any

from moe_autotune.backends.forecast import BackendRace, choice_for
from moe_autotune.backends.rule import Choice, Standing, has_times
from moe_autotune.records import Environment
from moe_autotune.reporting.labels import date_text, distinct_labels, kernel_text
from moe_autotune.reporting.traffic import DIGITS
from moe_autotune.warmup.next_start import NextStart


def races_data(
    start: NextStart,
    races: list[BackendRace],
    workload: str,
    where: Environment | None,
    backend: str,
) -> list[dict[str, Any]]:
    """Several checkpoints or sets of libraries can share a layer group, and each has its race.

    `where` and `backend` are what the layer group was timed on.
    """
    defaults = [race[0] for race in races]
    titles = distinct_labels(
        {
            d: (f"Raced on {date_text(d.at)}", d.libraries, f"checkpoint {d.checkpoint}")
            for d in defaults
        }
    )
    data = []
    for race in races:
        choice = choice_for(start, race, workload)
        data.append(
            {
                "title": titles[race[0]],
                "has_traffic": choice.has_traffic,
                "requests": choice.requests,
                "chose_this_kernel": _runs_same_kernel(choice, where, backend),
                "backends": [_backend(each, each is choice.chosen) for each in choice.standings],
            }
        )
    return data


def _runs_same_kernel(choice: Choice, where: Environment | None, backend: str) -> bool:
    """A race records the kernel's hash for its default, and only a name for each rival."""
    curve = choice.chosen.curve
    if choice.keeps_default:
        return where is not None and kernel_text(where) == kernel_text(curve.environment)
    return backend in (curve.backend, curve.kernel)


def _backend(standing: Standing, is_chosen: bool) -> dict[str, Any]:
    curve = standing.curve
    is_timed = has_times(curve)
    shows_gain = standing.gain is not None and not curve.environment.interpreted
    return {
        "name": curve.backend,
        "kernel": curve.kernel,
        "chosen": is_chosen,
        "gain": round(standing.gain or 0, DIGITS) if shows_gain else None,
        "growth_mib": standing.growth_mib if is_timed else None,
        "objection": standing.objection,
        "tokens": curve.tokens if is_timed else [],
        "ms": [nanoseconds / 1e6 for nanoseconds in curve.nanoseconds] if is_timed else [],
    }

"""Kernel families. Each owns a config space and says what is valid in it."""

from moe_autotune.families import marlin, triton, untuned
from moe_autotune.records import Candidate


def label(candidate: Candidate) -> str:
    """For a candidate of any family, without its layer."""
    if candidate.family == untuned.NAME:
        return untuned.LABEL
    return (marlin if candidate.family == marlin.NAME else triton).label(candidate)  # type: ignore[no-any-return]

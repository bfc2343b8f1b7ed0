"""Kernel families. Each owns a config space and says what is valid in it."""

from moe_autotune.families import triton_knobs
from moe_autotune.records import Candidate


def label(candidate: Candidate) -> str:
    """For a candidate of any family, without its layer."""
    if candidate.family == triton_knobs.NAME:
        return triton_knobs.label(candidate)
    from moe_autotune.families import marlin, untuned

    return marlin.label(candidate) if candidate.family == marlin.NAME else untuned.LABEL

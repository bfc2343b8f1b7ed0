"""Why a measured time can lie below the roofline.

No cause can be seen in a latency row. A point gets the first one that is large enough to account
for its time, and is called unexplained if none is.
"""

from enum import Enum

from moe_autotune.measure.routing import BALANCED
from moe_autotune.reporting.active_experts import Active
from moe_autotune.reporting.models import KnownModel
from moe_autotune.reporting.roofline import Roofline


class Cause(Enum):
    """Each value is a short name for tables, and an explanation for the reader of the report."""

    L2 = (
        "L2 cache",
        "Latency rows are timed on one layer again and again, with no flush of the GPU's L2 cache, "
        "so part of a small layer is never read from memory. A server runs other layers in "
        "between, and will be slower than this.",
    )
    DRAWS = (
        "lucky routing",
        "The roofline reads as many experts as this routing activates on average. A row is timed "
        "on a few random draws of the routing, which can activate fewer.",
    )
    EARLIER_ROUTING = (
        "earlier routing",
        "Earlier releases of NVIDIA's collector gave the tokens that rounding left over to the "
        "busiest experts instead of the idle ones, so fewer experts were read than today.",
    )
    ROUNDED_IDS = (
        "rounded expert ids",
        "For small batches, NVIDIA's collector works out the balanced routing in floating point. "
        "This time fits a run in bfloat16, in which expert ids above 256 merge, so that fewer "
        "experts were read than the routing calls for.",
    )
    GROUPS = (
        "grouped router",
        "This model's router lets a token reach only some of its groups of experts. The made-up "
        "routing ignores the groups, so the router can overrule it and activate fewer experts.",
    )
    UNGATED = (
        "no gate",
        "A latency row does not say whether the experts have a gate, and the roofline assumes "
        "that they do. This time fits experts without one, which are a third smaller.",
    )
    UNKNOWN = (
        "unexplained",
        "No known cause accounts for this time. Check the row's unit, sizes and device before you "
        "rely on it.",
    )


def why_own_row_is_below(ms: float, tokens: int, roofline: Roofline, active: Active) -> Cause:
    """Explains a row of a cache, whose shape and method are known."""
    return _first_that_fits(
        ms, tokens, roofline, {Cause.L2: active.mean, Cause.DRAWS: active.fewest}
    )


def why_table_row_is_below(
    ms: float,
    tokens: int,
    roofline: Roofline,
    active: Active,
    routing: str,
    model: KnownModel | None,
) -> Cause:
    """Explains a row of a latency table, which may come from NVIDIA's collector."""
    quirk = Cause.ROUNDED_IDS if routing == BALANCED else Cause.EARLIER_ROUTING
    experts_read = {Cause.L2: active.mean, Cause.DRAWS: active.fewest, quirk: active.as_collected}
    if model:
        experts_read[Cause.GROUPS] = active.fewest * model.share_of_groups
    cause = _first_that_fits(ms, tokens, roofline, experts_read)
    # An expert without a gate has two matrices in place of three.
    if cause is Cause.UNKNOWN and not model and ms >= roofline.ms(tokens, active.fewest) * 2 / 3:
        return Cause.UNGATED
    return cause


def _first_that_fits(
    ms: float, tokens: int, roofline: Roofline, experts_read: dict[Cause, float]
) -> Cause:
    fitting = (c for c, experts in experts_read.items() if ms >= roofline.warm_ms(tokens, experts))
    return next(fitting, Cause.UNKNOWN)

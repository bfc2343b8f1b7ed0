"""The learned ranker that ships with the package, and the layers on which it has a say."""

import functools
import json

from moe_autotune import log
from moe_autotune.errors import describe
from moe_autotune.families.base import DeviceLimits, KernelFamily
from moe_autotune.families.triton_ranker import Ranker, RankerAdvice, covers
from moe_autotune.records import LayerShape
from moe_autotune.search.examples import SHIPPED

RANKER = SHIPPED / "triton-ranker.json"


@functools.cache
def shipped_ranker() -> Ranker | None:
    """Returns None, with a warning, if the file is missing or damaged."""
    try:
        return Ranker.from_plain(json.loads(RANKER.read_bytes()))
    except (OSError, ValueError, TypeError, KeyError) as error:
        log.warn_once(f"choosing candidates without {RANKER}: {describe(error)}")
        return None


def advice_of(
    ranker: Ranker | None, family: KernelFamily, shape: LayerShape, limits: DeviceLimits
) -> RankerAdvice | None:
    """Returns None for a layer that is unlike those from which the ranker has learned."""
    if ranker is None or not covers(family, shape, limits):
        return None
    return RankerAdvice(ranker, family, shape, limits)

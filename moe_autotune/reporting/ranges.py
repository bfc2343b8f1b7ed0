"""Divides the token counts into ranges that are each served in one way."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from moe_autotune.policy.served import Served
from moe_autotune.records import Decision


@dataclass(frozen=True)
class TokenRange:
    """The token counts from `low` to `high`. Without a decision, stock serves them untimed."""

    low: int
    high: int
    decision: Decision | None = field(compare=False)

    @property
    def winner(self) -> Decision | None:
        """The decision, unless it left the range to stock."""
        return self.decision if self.decision and not self.decision.stock_won else None


def ranges_of(
    served: Served | None, stock_changes: Iterable[int], counted: Sequence[int]
) -> list[TokenRange]:
    """Returns each bucket's range, and between them the ranges that hold `counted` token counts.

    `counted` is in rising order.
    `stock_changes` are the token counts at which stock may differ from that of the count before.
    """
    decided = list(_decided(served, stock_changes)) if served and served.decisions else []
    lows = [each.low for each in decided]
    gaps, place = [], 0
    while place < len(counted):
        after = bisect.bisect_right(lows, tokens := counted[place])
        high = decided[after - 1].high if after else 0
        if tokens > high:
            # A gap is cut at every doubling, because prefill alone brings thousands of counts.
            power = 1 << (tokens - 1).bit_length()
            low, high = max(high, power // 2) + 1, min([power, *(t - 1 for t in lows[after:])])
            gaps.append(TokenRange(low, high, None))
        place = bisect.bisect_right(counted, high)
    return sorted([*decided, *gaps], key=lambda each: each.low)


def _decided(served: Served, stock_changes: Iterable[int]) -> Iterator[TokenRange]:
    """Asks `Served.at` where its answer changes, so that no rule of serving is repeated here."""
    marks = {1, *stock_changes}
    marks |= {t for d in served.decisions.values() for t in (d.low, d.tokens, d.high + 1)}
    # Two neighbouring buckets usually meet at their geometric mean.
    marks |= {math.isqrt(a * b) + 1 for a, b in itertools.pairwise(served.decisions)}
    # The count before each mark is asked too, which finds most changes without a search.
    answers = {t: served.at(t) for t in sorted({*marks, *(t - 1 for t in marks)}) if t > 0}
    starts = [1]
    for low, high in list(itertools.pairwise(answers)):
        while answers[low] is not answers[high]:
            low = _first_change(served, answers[low], low, high)
            answers[low] = served.at(low)
            starts.append(low)
    for low, beyond in itertools.pairwise(starts):
        if answers[low]:
            yield TokenRange(low, beyond - 1, answers[low])


def _first_change(served: Served, answer: Decision | None, low: int, high: int) -> int:
    counts = range(low + 1, high)
    return low + 1 + bisect.bisect_left(counts, True, key=lambda t: served.at(t) is not answer)

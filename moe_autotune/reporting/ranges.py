"""Divides the token counts into ranges that are each served one way, and adds up their traffic."""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from moe_autotune.policy.served import Served
from moe_autotune.records import Decision


@dataclass(frozen=True)
class TokenRange:
    """The token counts from `low` to `high`. Without a decision, stock serves them untimed."""

    low: int
    high: int
    decision: Decision | None

    def total(self, values: Mapping[int, float]) -> float:
        return sum(value for tokens, value in values.items() if self.low <= tokens <= self.high)


def ranges_of(
    served: Served | None, stock_changes: Iterable[int], counted: Collection[int]
) -> list[TokenRange]:
    """Returns each bucket's range, and between them the ranges that hold `counted` token counts.

    `stock_changes` are the token counts at which stock may differ from that of the count before.
    """
    decided = list(_decided(served, stock_changes)) if served and served.decisions else []
    lows = [each.low for each in decided]
    gaps = set()
    for tokens in counted:
        after = bisect.bisect_right(lows, tokens)
        low = decided[after - 1].high + 1 if after else 1
        if tokens >= low:
            # A gap is cut at every doubling, because prefill alone brings thousands of counts.
            power = 1 << (tokens - 1).bit_length()
            high = min(power, lows[after] - 1) if after < len(lows) else power
            gaps.add(TokenRange(max(low, power // 2 + 1), high, None))
    return sorted([*decided, *gaps], key=lambda each: each.low)


def _decided(served: Served, stock_changes: Iterable[int]) -> Iterator[TokenRange]:
    """Asks `Served.at` where its answer changes, so that no rule of serving is repeated here."""
    marks = {1, *stock_changes}
    marks |= {t for d in served.decisions.values() for t in (d.low, d.tokens, d.high + 1)}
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

"""Which of the planned buckets a start races.

After three starts a layer group has settled: it is then raced again only for a strong reason.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from moe_autotune.policy.buckets import SIGNIFICANT_SHARE, distance
from moe_autotune.policy.observed import Observed
from moe_autotune.records import Bucket, Candidate, Decision

SETTLED_AFTER_STARTS = 3
_DRIFT = 1.3
"""A change by this ratio in a bucket's real tokens, active experts or busiest load reopens it."""
_DRIFT_SHARE = 0.01
"""A bucket with less of the MoE time than this is not reopened by such a change."""


def outdated_counts(
    known: Iterable[Decision], usable: Mapping[int, Decision], untried: Mapping[Candidate, float]
) -> set[int]:
    """Returns the counts whose decision must be raced again, even if the group has settled.

    Either the decision can no longer be served, or it is older than an `untried` candidate. Untried
    candidates are imported configs and released crash suspects, each with the time at which it
    arrived.
    """
    latest = max(untried.values(), default=0)
    return {d.tokens for d in known} - {tokens for tokens, d in usable.items() if d.at >= latest}


def buckets_to_race(
    plan: Sequence[Bucket],
    usable: Mapping[int, Decision],
    outdated: Collection[int],
    starts: int,
    observed: Observed,
) -> list[Bucket]:
    """Returns the buckets without a decision that still holds, then those that were cut short.

    A settled group races only its outdated buckets, and others if they hold much of the MoE time.
    """
    undecided = [
        b
        for b in plan
        if b.tokens not in usable
        or b.tokens in outdated
        or (b.share >= _DRIFT_SHARE and _has_drifted(usable[b.tokens], b, observed))
    ]
    if starts < SETTLED_AFTER_STARTS:
        return undecided + [b for b in plan if b not in undecided and not usable[b.tokens].final]
    reopened, left = set(outdated), sum(bucket.share for bucket in undecided)
    if left > SIGNIFICANT_SHARE:
        # Reopen the heaviest until the rest is well under the limit, so that it stays under it.
        for bucket in sorted(undecided, key=lambda bucket: -bucket.share):
            if left > SIGNIFICANT_SHARE / 2:
                reopened.add(bucket.tokens)
                left -= bucket.share
    return [bucket for bucket in undecided if bucket.tokens in reopened]


def _has_drifted(decision: Decision, bucket: Bucket, observed: Observed) -> bool:
    if decision.spread is False and observed.is_spread(bucket.real_tokens):
        return True
    pairs = [(float(decision.real_tokens), float(bucket.real_tokens))]
    if skew := observed.at(bucket.real_tokens):
        pairs += [(decision.active_experts, skew.active), (decision.busiest_load, skew.loads[0])]
    # One is added to both sides, so that a change from 1 to 2 does not count as a doubling.
    return any(distance(then + 1, now + 1) > _DRIFT for then, now in pairs)

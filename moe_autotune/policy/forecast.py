"""The one answer to "what will the next start do with this layer group?".

A server's leading rank carries the forecast out, and every command only renders it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from moe_autotune.errors import CacheError
from moe_autotune.families import own_names
from moe_autotune.policy.bans import ruled_out
from moe_autotune.policy.buckets import plan_ahead, plan_buckets
from moe_autotune.policy.leads import Leads, imports_for, inherited_by
from moe_autotune.policy.observed import Observed
from moe_autotune.policy.pins import Pin, pin_of, tables_named
from moe_autotune.policy.served import Rules, Served, what_is_served
from moe_autotune.policy.settling import SETTLED_AFTER_STARTS, buckets_to_race, outdated_counts
from moe_autotune.policy.suspects import SetAside, Suspects
from moe_autotune.policy.traffic import traffic_of
from moe_autotune.records import (
    Bucket,
    Candidate,
    Decision,
    LayerShape,
    LiftedBan,
    Routing,
    Start,
)
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache

if TYPE_CHECKING:  # The live group imports torch, which no command needs.
    from moe_autotune.engine.group import LayerGroup
    from moe_autotune.policy.recorded import RecordedGroup

Group: TypeAlias = "LayerGroup | RecordedGroup"
_AS_SPREAD = 0.9
"""A winner that needs spread tokens is served down to this share of its race's active experts."""


@dataclass(frozen=True)
class Forecast:
    """What a start does with one layer group. With the defaults, it serves stock."""

    barred: frozenset[Candidate] = frozenset()
    """The candidates that were rejected or banned, or that the crash journal has set aside."""
    decisions: Mapping[int, Decision] = field(default_factory=dict)
    """The decisions that hold, by bucket."""
    paused: frozenset[int] = frozenset()
    """The buckets whose proven winner is set aside for a while. They wait for it, on stock."""
    has_invalid_winner: bool = False
    pin: Pin | None = None
    pin_problem: CacheError | None = None
    """Why a pinned server has no table for this group. It then serves stock, never the winners."""
    is_unpinned: bool = False
    """Whether this is a group of our kernels, and the server's pin leaves them out."""
    halted_by: SetAside | None = None
    """A crash of one of our kernels. The next config would likely crash too, so none is raced."""
    leads: Leads | None = None
    """This and the fields below are filled in only where the server is known."""
    planned: Sequence[Bucket] = ()
    to_race: Sequence[Bucket] = ()
    """Both lists have the most urgent bucket first."""
    settled: bool = False

    def served(self, group: Group) -> Served:
        rules = Rules(group.stock, group.family, set(self.barred), group.fits)
        return Served(dict(self.decisions), rules, self.pin.ranges if self.pin else ())


def forecast(
    cache: Cache,
    suspects: Suspects,
    settings: Settings,
    group: Group,
    server: Server | None,
    now: float,
    is_covered: Callable[[int], bool] = lambda tokens: False,
) -> Forecast:
    """A token count `is_covered` if our own kernels serve it in front of this group."""
    scope, crashes = (group.environment, group.shape), suspects.of_own_kernels
    barred = ruled_out(cache, *scope) | suspects.candidates
    if faulty := suspects.faulty_kernels:
        barred |= {each for each in cache.shared(Candidate) if each.family in faulty}
    leads = _leads(cache, suspects, settings.workload, group, now) if server else None
    on_stock = Forecast(frozenset(barred), leads=leads)
    if settings.mode is Mode.OBSERVE:
        return on_stock
    if settings.pin:
        if group.environment.is_ours and not tables_named(cache, scope, settings.pin):
            return replace(on_stock, is_unpinned=True)
        try:
            return replace(on_stock, pin=pin_of(cache, scope, settings.pin))
        except CacheError as error:
            return replace(on_stock, pin_problem=error)

    known = [d for d in cache.read(Decision, *scope) if d.low <= group.max_tokens]
    safe = _safe_for(known, cache, settings.workload, now)
    rules = Rules(group.stock, group.family, barred, group.fits)
    usable = what_is_served(safe, rules, settings.workload)
    unused = (d for d in known if usable.decisions.get(d.tokens) is not d and not d.stock_won)
    invalid = any(not group.family.is_valid(d.winner) for d in unused)
    waiting = suspects.paused - ruled_out(cache, *scope)
    paused = frozenset(d.tokens for d in known if d.winner in waiting)
    served = replace(
        on_stock,
        decisions=usable.decisions,
        paused=paused,
        has_invalid_winner=invalid,
        halted_by=next((each for _, each in crashes), None),
    )
    if server is None or leads is None:
        return served

    starts = 0 if server.ahead else len(cache.read(Start, *scope))
    settled, decided = starts >= SETTLED_AFTER_STARTS, {d.tokens for d in known}
    planned = _buckets(cache, settings.workload, group, server, decided, settled, now)
    planned, to_race = [bucket for bucket in planned if not is_covered(bucket.tokens)], []
    if settings.mode is Mode.TUNE and not crashes:
        outdated = outdated_counts(known, usable.decisions, leads.untried)
        unpaused = [bucket for bucket in planned if bucket.tokens not in paused]
        to_race = buckets_to_race(unpaused, usable.decisions, outdated, starts, leads.observed)
    return replace(served, planned=planned, to_race=to_race, settled=settled)


def _leads(cache: Cache, suspects: Suspects, workload: str, group: Group, now: float) -> Leads:
    shape, scope = group.shape, (group.environment, group.shape)
    lifted = {
        lift.candidate: lift.at
        for lift in cache.read(LiftedBan, shape=shape)
        if (lift.candidate.family in own_names.NAMES) == group.environment.is_ours
    }
    seeds = imports_for(cache, *scope), inherited_by(cache, *scope)
    return Leads(observed_of(cache, shape, workload, now), *seeds, suspects.released | lifted)


def observed_of(cache: Cache, shape: LayerShape, workload: str, now: float) -> Observed:
    return Observed(shape, (r for r in cache.read(Routing, shape=shape) if r.name == workload), now)


def _safe_for(known: list[Decision], cache: Cache, workload: str, now: float) -> list[Decision]:
    """Leaves out the winners that need spread tokens, unless this workload's samples show those."""
    if not any(decision.spread for decision in known):
        return known
    observed = observed_of(cache, known[0].shape, workload, now)
    return [
        d
        for d in known
        if not d.spread or observed.is_spread(d.real_tokens, _AS_SPREAD * d.active_experts)
    ]


def _buckets(
    cache: Cache,
    workload: str,
    group: Group,
    server: Server,
    decided: Collection[int],
    settled: bool,
    now: float,
) -> list[Bucket]:
    choose = plan_ahead if server.ahead else partial(plan_buckets, settled=settled)
    given = [Bucket(tokens, tokens, 1 / len(server.token_counts)) for tokens in server.token_counts]
    traffic = traffic_of(cache, group.shape, workload, now)
    limits = server.capture_sizes, group.max_tokens
    buckets = given or choose(group.shape, traffic, *limits, group.stock, decided)
    if group.skips_padding:
        return buckets
    return [Bucket(bucket.tokens, bucket.tokens, bucket.share) for bucket in buckets]

"""How the ranks of one server share a start's work, and come to serve the same winners."""

import dataclasses
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.policy.forecast import Forecast
from moe_autotune.records import Bucket, Decision, Rejection
from moe_autotune.settings import Mode
from moe_autotune.store.codec import id_of
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.group import GroupState
from moe_autotune.warmup.ranks import Ranks

BUILDS_WAIT_S = 300.0
"""How long a rank waits for the others to end the engine's first-use builds."""
_NOTHING: tuple[Forecast, dict[int, list[Bucket]]] = Forecast(), {}


class Team:
    """This rank's layer groups, and its part in the work that the ranks share.

    The lowest rank that has a group leads it. The leader makes the forecast from its own cache,
    since ranks on other hosts may not share that file. It hands out buckets, and gathers the
    decisions.
    """

    def __init__(self, ranks: Ranks, budget: Budget) -> None:
        self.groups: Sequence[GroupState] = []
        self.led: list[GroupState] = []
        """The groups that this rank leads."""
        self._ranks, self._budget = ranks, budget
        self._to_enter, self._has_met = Deadline.after(budget.patience_s), False
        self._racers: dict[GroupState, list[int]] = {}
        self._helpers: dict[GroupState, list[int]] = {}

    def meet(self, groups: Sequence[GroupState]) -> None:
        """Wait for the other ranks, so that all budgets start together, and elect the leaders."""
        ranks, self._has_met = self._ranks, True
        topics = {_topic(group): (group.can_race, _place(group)) for group in groups}
        with self._budget.engine_may_build():
            present = ranks.roll_call(topics, self._to_enter, Deadline.after(BUILDS_WAIT_S))
        if ranks.size > 1:
            self._budget.restart()
        for group in groups:
            can_race = {rank: said[0] for rank, said in present[_topic(group)].items()}
            sharing = [r for r, said in present[_topic(group)].items() if said[1] == _place(group)]
            group.leads = ranks.agree(f"leader/{_topic(group)}", min(can_race)) == ranks.rank
            self._racers[group] = sorted({ranks.rank, *filter(can_race.get, can_race)})
            # Saving takes a process. `tune` may race for an hour, so its ranks all save as they go.
            group.saves = group.leads or ranks.rank == min(sharing) or group.context.server.ahead
            if group.saves:
                group.save(group.unsaved)
                group.unsaved = []
        self.groups, self.led = groups, [group for group in groups if group.leads]

    def hand_out(self) -> None:
        """Divide the leaders' buckets, and leave this rank's share in each group's `to_race`."""
        ranks, deadline = self._ranks, self._budget.end_of_race.shifted(self._budget.patience_s)
        # We send before we wait, because the rank that we wait for may be waiting for us.
        for group in self.led:
            shares = divide(group.to_race, self._racers[group])
            self._helpers[group] = [rank for rank in shares if shares[rank] and rank != ranks.rank]
            ranks.publish(f"forecast/{_topic(group)}", (group.forecast, shares))
            group.to_race = shares[ranks.rank]
        for group in (group for group in self.groups if not group.leads):
            forecast, shares = ranks.receive(f"forecast/{_topic(group)}", deadline) or _NOTHING
            group.adopt(forecast)
            group.to_race = shares.get(ranks.rank, [])

    def hand_in(self) -> None:
        """Send this rank's new decisions to the leaders."""
        for group in (group for group in self.groups if not group.leads):
            raced = [group.decisions[tokens] for tokens in sorted(group.summary.raced)]
            self._ranks.publish(f"results/{self._ranks.rank}/{_topic(group)}", raced)

    def gather(self) -> None:
        """As a leader, take the other ranks' new decisions, and tell them all what to install."""
        ranks, deadline = self._ranks, self._budget.start_of_install
        for group in self.led:
            for rank in self._helpers[group]:
                results = ranks.receive(f"results/{rank}/{_topic(group)}", deadline)
                if results is None:
                    late = f"rank {rank} sent no results in time"
                    log.warn_once(f"{late}; its buckets stay as they were")
                group.decisions.update({decision.tokens: decision for decision in results or ()})
                group.summary.raced.update(decision.tokens for decision in results or ())
                _save_new(group, results or ())
            barred = frozenset(group.runner.rules.barred)
            outcome = Forecast(barred, group.decisions, pin=group.forecast.pin)
            planned = group.forecast.planned
            ranks.publish(f"outcome/{_topic(group)}", dataclasses.replace(outcome, planned=planned))

    def follow(self, group: GroupState) -> None:
        """Unless this rank leads the group, take over what its leader is going to install."""
        if not group.leads:
            outcome = self._ranks.receive(f"outcome/{_topic(group)}", self._budget.end)
            if outcome is None:
                log.warn_once(
                    f"the rank that leads [{group.name}] sent nothing in time; using stock"
                )
            group.adopt(outcome or Forecast())
            _save_new(group, group.decisions.values())

    def say_served(self) -> None:
        served = {_topic(group): (_digest(group), group.unsaved) for group in self.groups}
        self._ranks.publish(f"served/{self._ranks.rank}", served)

    def compare_tables(self) -> None:
        """Warn of ranks that serve other configs, since a leader's log speaks for all ranks."""
        ranks, deadline = self._ranks, self._budget.end_of_grace
        for group in self.led:
            ours, differing = _digest(group), []
            for rank in sorted(set(range(ranks.size)) - {ranks.rank}):
                served = ranks.receive(f"served/{rank}", deadline)
                theirs, unsaved = (
                    ("", []) if served is None else served.get(_topic(group), (ours, []))
                )
                group.save(record for record in unsaved if isinstance(record, Rejection))
                if theirs != ours:
                    differing.append(rank)
            group.summary.ranks_differing = len(differing)
            if differing:
                log.warn_once(
                    f"ranks {differing} do not serve this rank's table for [{group.name}],"
                    " and each step waits for the slowest rank; see their logs, and restart"
                )

    def leave(self) -> None:
        """Send an empty message in place of each unsent one, so that no other rank waits for it.

        After a start that went well, all have been sent and this changes nothing.
        """
        ranks = self._ranks
        for group in self.groups:
            if group.leads:
                ranks.publish(f"forecast/{_topic(group)}", _NOTHING)
                ranks.publish(f"outcome/{_topic(group)}", Forecast())
            else:
                ranks.publish(f"results/{ranks.rank}/{_topic(group)}", [])
        ranks.publish(f"served/{ranks.rank}", None)
        if not self._has_met:
            self.meet([])


def _save_new(group: GroupState, decisions: Iterable[Decision]) -> None:
    """Save another rank's decisions here too, because its cache may be on another disk."""
    if group.mode is Mode.TUNE and group.saves:
        group.save({*decisions} - {*group.cache.read(Decision, *group.scope)})


def divide(buckets: Sequence[Bucket], ranks: Sequence[int]) -> dict[int, list[Bucket]]:
    """Returns each rank's buckets, in their given order.

    Neighbouring token counts go to one rank, because they share most of their candidates.
    """
    by_size = sorted(buckets, key=lambda bucket: bucket.tokens)
    owners = {bucket: ranks[i * len(ranks) // len(buckets)] for i, bucket in enumerate(by_size)}
    return {rank: [bucket for bucket in buckets if owners[bucket] == rank] for rank in ranks}


def _place(group: GroupState) -> tuple[str, Path]:
    """Ranks with the same place surely share a cache."""
    return socket.gethostname(), group.context.settings.cache


def _topic(group: GroupState) -> str:
    return "/".join(map(id_of, group.scope))


def _digest(group: GroupState) -> str:
    """Returns the table's digest, or "" for stock, which is also what a failed rank serves."""
    return group.summary.digest if group.summary.winners else ""

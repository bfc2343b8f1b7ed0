"""How the ranks of one server share a start's work, and come to serve the same winners."""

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
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.tuning import Tuning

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
        self.tunings: Sequence[Tuning] = []
        self.led: list[Tuning] = []
        """The groups that this rank leads."""
        self._ranks, self._budget = ranks, budget
        self._to_enter, self._has_met = Deadline.after(budget.patience_s), False
        self._racers: dict[Tuning, list[int]] = {}
        self._helpers: dict[Tuning, list[int]] = {}

    def meet(self, tunings: Sequence[Tuning]) -> None:
        """Wait for the other ranks, so that all budgets start together, and elect the leaders."""
        ranks, self._has_met = self._ranks, True
        topics = {_topic(tuning): (tuning.can_race, _place(tuning)) for tuning in tunings}
        with self._budget.engine_may_build():
            present = ranks.roll_call(topics, self._to_enter, Deadline.after(BUILDS_WAIT_S))
        if ranks.size > 1:
            self._budget.restart()
        for tuning in tunings:
            said = present[_topic(tuning)]
            can_race = {rank: can for rank, (can, _) in said.items()}
            sharing = [rank for rank, (_, place) in said.items() if place == _place(tuning)]
            tuning.leads = ranks.agree(f"leader/{_topic(tuning)}", min(can_race)) == ranks.rank
            self._racers[tuning] = sorted({ranks.rank, *filter(can_race.get, can_race)})
            # Saving takes a process. `tune` may race for an hour, so its ranks all save as they go.
            tuning.saves = tuning.leads or ranks.rank == min(sharing) or tuning.context.server.ahead
            if tuning.saves:
                tuning.save(tuning.unsaved)
                tuning.unsaved = []
        self.tunings, self.led = tunings, [tuning for tuning in tunings if tuning.leads]

    def hand_out(self) -> None:
        """Divide the leaders' buckets, and leave this rank's share in each group's `to_race`."""
        ranks, deadline = self._ranks, self._budget.end_of_race.shifted(self._budget.patience_s)
        # We send before we wait, because the rank that we wait for may be waiting for us.
        for tuning in self.led:
            shares = divide(tuning.to_race, self._racers[tuning])
            self._helpers[tuning] = [rank for rank in shares if shares[rank] and rank != ranks.rank]
            ranks.publish(f"forecast/{_topic(tuning)}", (tuning.forecast, shares))
            tuning.to_race = shares[ranks.rank]
        for tuning in (tuning for tuning in self.tunings if not tuning.leads):
            forecast, shares = ranks.receive(f"forecast/{_topic(tuning)}", deadline) or _NOTHING
            tuning.adopt(forecast)
            tuning.to_race = shares.get(ranks.rank, [])

    def hand_in(self) -> None:
        """Send this rank's new decisions to the leaders."""
        for tuning in (tuning for tuning in self.tunings if not tuning.leads):
            raced = [tuning.decisions[tokens] for tokens in sorted(tuning.summary.raced)]
            self._ranks.publish(f"results/{self._ranks.rank}/{_topic(tuning)}", raced)

    def gather(self) -> None:
        """As a leader, take the other ranks' new decisions, and tell them all what to install."""
        ranks, deadline = self._ranks, self._budget.start_of_install
        for tuning in self.led:
            for rank in self._helpers[tuning]:
                results = ranks.receive(f"results/{rank}/{_topic(tuning)}", deadline)
                if results is None:
                    late = f"rank {rank} sent no results in time"
                    log.warn_once(f"{late}; its buckets stay as they were")
                tuning.decisions.update({decision.tokens: decision for decision in results or ()})
                tuning.summary.raced.update(decision.tokens for decision in results or ())
                _save_new(tuning, results or ())
            barred = frozenset(tuning.runner.rules.barred)
            pin, planned = tuning.forecast.pin, tuning.forecast.planned
            outcome = Forecast(barred, tuning.decisions, pin=pin, planned=planned)
            ranks.publish(f"outcome/{_topic(tuning)}", outcome)

    def follow(self, tuning: Tuning) -> None:
        """Unless this rank leads the group, take over what its leader is going to install."""
        if not tuning.leads:
            outcome = self._ranks.receive(f"outcome/{_topic(tuning)}", self._budget.end)
            if outcome is None:
                log.warn_once(
                    f"the rank that leads [{tuning.name}] sent nothing in time; using stock"
                )
            tuning.adopt(outcome or Forecast())
            _save_new(tuning, tuning.decisions.values())

    def say_served(self) -> None:
        served = {_topic(tuning): (_digest(tuning), tuning.unsaved) for tuning in self.tunings}
        self._ranks.publish(f"served/{self._ranks.rank}", served)

    def compare_tables(self) -> None:
        """Warn of ranks that serve other configs, since a leader's log speaks for all ranks."""
        ranks, deadline = self._ranks, self._budget.end_of_grace
        for tuning in self.led:
            ours, differing = _digest(tuning), []
            for rank in sorted(set(range(ranks.size)) - {ranks.rank}):
                served = ranks.receive(f"served/{rank}", deadline)
                theirs, unsaved = (
                    ("", []) if served is None else served.get(_topic(tuning), (ours, []))
                )
                tuning.save(record for record in unsaved if isinstance(record, Rejection))
                if theirs != ours:
                    differing.append(rank)
            tuning.summary.ranks_differing = len(differing)
            if differing:
                log.warn_once(
                    f"ranks {differing} do not serve this rank's table for [{tuning.name}],"
                    " and each step waits for the slowest rank; see their logs, and restart"
                )

    def leave(self) -> None:
        """Send an empty message in place of each unsent one, so that no other rank waits for it.

        After a start that went well, all have been sent and this changes nothing.
        """
        ranks = self._ranks
        for tuning in self.tunings:
            if tuning.leads:
                ranks.publish(f"forecast/{_topic(tuning)}", _NOTHING)
                ranks.publish(f"outcome/{_topic(tuning)}", Forecast())
            else:
                ranks.publish(f"results/{ranks.rank}/{_topic(tuning)}", [])
        ranks.publish(f"served/{ranks.rank}", None)
        if not self._has_met:
            self.meet([])


def _save_new(tuning: Tuning, decisions: Iterable[Decision]) -> None:
    """Save another rank's decisions here too, because its cache may be on another disk."""
    if tuning.mode is Mode.TUNE and tuning.saves:
        tuning.save({*decisions} - {*tuning.cache.read(Decision, *tuning.scope)})


def divide(buckets: Sequence[Bucket], ranks: Sequence[int]) -> dict[int, list[Bucket]]:
    """Returns each rank's buckets, in their given order.

    Neighbouring token counts go to one rank, because they share most of their candidates.
    """
    by_size = sorted(buckets, key=lambda bucket: bucket.tokens)
    owners = {bucket: ranks[i * len(ranks) // len(buckets)] for i, bucket in enumerate(by_size)}
    return {rank: [bucket for bucket in buckets if owners[bucket] == rank] for rank in ranks}


def _place(tuning: Tuning) -> tuple[str, Path]:
    """Ranks with the same place surely share a cache."""
    return socket.gethostname(), tuning.context.settings.cache


def _topic(tuning: Tuning) -> str:
    return "/".join(map(id_of, tuning.scope))


def _digest(tuning: Tuning) -> str:
    """Returns the table's digest, or "" for stock, which is also what a failed rank serves."""
    return tuning.summary.digest if tuning.summary.winners else ""

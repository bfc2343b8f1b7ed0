"""How the ranks of one server share a start's work, and come to serve the same winners.

They exchange messages through the engine's `torch.distributed` store. There are no collectives,
and every wait has a deadline, so a slow or dead rank cannot make another hang.
"""

import collections
import contextlib
import dataclasses
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.records import Bucket, Decision, Rejection, Routing
from moe_autotune.settings import Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import id_of
from moe_autotune.warmup.budget import Budget
from moe_autotune.warmup.group import GroupState

_POLL_S = 0.05
BUILDS_WAIT_S = 300.0
"""How long a rank waits for the others to end the engine's first-use builds."""
_meetings = collections.Counter[str]()


class Ranks:
    """This process's place among a server's ranks, and its messages to and from them."""

    def __init__(self, store: Any = None, rank: int = 0, size: int = 1, on_host: int = 1) -> None:
        """The defaults describe a process that is alone."""
        self._store, self.rank, self.size, self.on_host = store, rank, size, on_host

    def roll_call(
        self, topics: Mapping[str, bool], to_enter: Deadline, to_announce: Deadline
    ) -> dict[str, dict[int, bool]]:
        """Announce our topics. Returns, by topic, what each rank that has it said about it.

        A rank has until `to_enter` to enter `together`. One that has entered may be busy with the
        engine's builds, and has until `to_announce`.
        """
        self.publish(f"present/{self.rank}", json.dumps(topics).encode())
        present = {topic: {self.rank: said} for topic, said in topics.items()}
        for rank in set(range(self.size)) - {self.rank}:
            deadline = to_announce if self.receive(f"entered/{rank}", to_enter) else to_enter
            theirs = json.loads(self.receive(f"present/{rank}", deadline) or "{}")
            for topic, said in theirs.items():
                present.setdefault(topic, {})[rank] = said
        return present

    def elect(self, topic: str, proposal: int) -> bool:
        """Returns whether this rank leads.

        The first proposal that any rank makes for a topic holds.
        """
        return self.size == 1 or self._agree(f"leader/{topic}", str(proposal)) == str(self.rank)

    def agree(self, topic: str, proposal: str) -> str:
        """Returns the first proposal that any rank has made for the topic. It must not be empty."""
        return proposal if self.size == 1 else self._agree(f"agreed/{topic}", proposal)

    def await_agreement(self, topic: str, otherwise: str, deadline: Deadline) -> str:
        """Returns another rank's proposal, or at the deadline makes `otherwise` hold for all."""
        self._wait([f"agreed/{topic}"], deadline)
        return self.agree(topic, otherwise)

    def publish(self, topic: str, data: bytes) -> None:
        """Send a message. Only the first on a topic counts, and later ones are dropped."""
        if self.size > 1 and not self._store.check([f"data/{topic}"]):
            self._store.set(f"data/{topic}", data)

    def receive(self, topic: str, deadline: Deadline) -> bytes | None:
        key = f"data/{topic}"
        return bytes(self._store.get(key)) if self._wait([key], deadline) else None

    @contextlib.contextmanager
    def together(self, deadline: Callable[[], Deadline]) -> Iterator[Path | None]:
        """All ranks leave this block at once, however it ends, or at the deadline.

        A rank that ran ahead would wait in the engine's collectives, some of which time out in
        100 s. This gives a scratch folder that the ranks of this host share, if there are several.
        """
        self.publish(f"entered/{self.rank}", b"1")
        folder = Path(tempfile.mkdtemp(prefix="moe-autotune-")) if self.on_host > 1 else None
        try:
            yield folder and Path(self._agree(f"folder/{socket.gethostname()}", str(folder)))
        finally:
            if self.size > 1:
                self._store.set(f"done/{self.rank}", b"1")
                if not self._wait([f"done/{rank}" for rank in range(self.size)], deadline()):
                    log.warn_once("another rank has not finished tuning; going on without it")
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _agree(self, key: str, proposal: str) -> str:
        return bytes(self._store.compare_set(key, "", proposal)).decode()

    def _wait(self, keys: list[str], deadline: Deadline) -> bool:
        while not self._store.check(keys):
            if deadline.passed:
                return False
            time.sleep(_POLL_S)
        return True


def server_ranks(on_host: int, members: Sequence[int] | None = None, step: str = "") -> Ranks:
    """Returns the ranks of one start: `members`, or else all.

    Each must call this once per start, and once for each `step` that comes before the start.
    """
    if not dist.is_initialized():
        return Ranks()
    members = members or range(dist.get_world_size())
    name = f"{step}{members[0]}-{members[-1]}-{len(members)}"
    # A process may warm up several models on one store, so each start gets its own prefix.
    _meetings[name] += 1
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore(f"moe_autotune/{name}/{_meetings[name]}", c10d._get_default_store())
    return Ranks(store, members.index(dist.get_rank()), len(members), min(on_host, len(members)))


def torchrun_ranks() -> Ranks:
    """Returns the processes of a `tune` under torchrun. Each builds the layers of rank 0."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Ranks()
    c10d: Any = dist
    store, rank, size = next(c10d.rendezvous("env://"))
    attempt = f"moe_autotune/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    return Ranks(c10d.PrefixStore(attempt, store), rank, size, int(os.environ["LOCAL_WORLD_SIZE"]))


class Team:
    """This rank's layer groups, and its part in the work that the ranks share.

    The lowest rank that has a group leads it. The leader plans from its own cache, since ranks on
    other hosts may not share that file. It hands out buckets, and gathers the decisions.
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
        topics = {_topic(group): group.can_race for group in groups}
        with self._budget.engine_may_build():
            present = ranks.roll_call(topics, self._to_enter, Deadline.after(BUILDS_WAIT_S))
        if ranks.size > 1:
            self._budget.restart()
        for group in groups:
            can_race = present[_topic(group)]
            group.leads = ranks.elect(_topic(group), min(can_race))
            self._racers[group] = sorted({ranks.rank, *filter(can_race.get, can_race)})
        self.groups, self.led = groups, [group for group in groups if group.leads]

    def hand_out(self) -> None:
        """Divide the leaders' buckets, and leave this rank's share in each group's `to_race`."""
        ranks, deadline = self._ranks, self._budget.end_of_race.shifted(self._budget.patience_s)
        # We send before we wait, because the rank that we wait for may be waiting for us.
        for group in self.led:
            shares = divide(group.to_race, self._racers[group])
            self._helpers[group] = [rank for rank in shares if shares[rank] and rank != ranks.rank]
            if group.to_race and ranks.size > 1:
                ranks.publish(f"known/{_topic(group)}", _knowledge(group).to_bytes())
            plain = {rank: list(map(dataclasses.astuple, share)) for rank, share in shares.items()}
            ranks.publish(f"shares/{_topic(group)}", json.dumps(plain).encode())
            group.to_race = shares[ranks.rank]
        for group in (group for group in self.groups if not group.leads):
            given = json.loads(ranks.receive(f"shares/{_topic(group)}", deadline) or "{}")
            if any(given.values()):
                known = Cache.from_bytes(ranks.receive(f"known/{_topic(group)}", deadline) or b"")
                group.learn(known)
                group.decisions.update({d.tokens: d for d in known.read(Decision, *group.scope)})
                group.to_race = [Bucket(*fields) for fields in given.get(str(ranks.rank), [])]

    def hand_in(self) -> None:
        """Send this rank's new decisions to the leaders."""
        for group in (group for group in self.groups if not group.leads):
            raced = [group.decisions[tokens] for tokens in sorted(group.summary.raced)]
            self._send(group, f"results/{self._ranks.rank}", raced)

    def gather(self) -> None:
        """As a leader, take the other ranks' new decisions, and send the whole set to them all."""
        deadline = self._budget.start_of_install
        for group in self.led:
            for rank in self._helpers[group]:
                results = self._accept(group, f"results/{rank}", deadline)
                if results is None:
                    late = f"rank {rank} sent no results in time"
                    log.warn_once(f"{late}; its buckets stay as they were")
                group.summary.raced.update(decision.tokens for decision in results or ())
            # A rank with a cache of its own does not know what this rank's cache bars.
            may_run = group.runner.rules.may_run
            allowed = [d for d in group.decisions.values() if may_run(d.winner, d.tokens)]
            self._send(group, "decisions", allowed)

    def follow(self, group: GroupState) -> None:
        """Unless this rank leads the group, replace its decisions with the leader's."""
        if not group.leads:
            group.decisions.clear()
            if self._accept(group, "decisions", self._budget.end) is None:
                shape = group.adapter.shape
                log.warn_once(f"the rank that leads [{shape}] sent nothing in time; using stock")

    def say_served(self) -> None:
        digests = {_topic(group): _digest(group) for group in self.groups}
        self._ranks.publish(f"served/{self._ranks.rank}", json.dumps(digests).encode())

    def compare_tables(self) -> None:
        """Warn of ranks that serve other configs, since a leader's log speaks for all ranks."""
        ranks, deadline = self._ranks, self._budget.end_of_grace
        for group in self.led:
            ours, differing = _digest(group), []
            for rank in sorted(set(range(ranks.size)) - {ranks.rank}):
                digests = json.loads(ranks.receive(f"served/{rank}", deadline) or "null")
                if ("" if digests is None else digests.get(_topic(group), ours)) != ours:
                    differing.append(rank)
            group.summary.ranks_differing = len(differing)
            if differing:
                log.warn_once(
                    f"ranks {differing} do not serve this rank's table for [{group.adapter.shape}],"
                    " and each step waits for the slowest rank; see their logs, and restart"
                )

    def leave(self) -> None:
        """Send an empty message in place of each unsent one, so that no other rank waits for it.

        After a start that went well, all have been sent and this changes nothing.
        """
        ranks = self._ranks
        for group in self.groups:
            if group.leads:
                ranks.publish(f"shares/{_topic(group)}", b"{}")
            self._send(group, "decisions" if group.leads else f"results/{ranks.rank}", [])
        ranks.publish(f"served/{ranks.rank}", b"null")
        if not self._has_met:
            self.meet([])

    def _send(self, group: GroupState, what: str, decisions: Sequence[Decision]) -> None:
        self._ranks.publish(f"{what}/{_topic(group)}", Cache(decisions).to_bytes())

    def _accept(self, group: GroupState, what: str, deadline: Deadline) -> list[Decision] | None:
        """Returns another rank's decisions, or None if they do not arrive by the deadline.

        They are saved here too, because that rank's cache may be on another disk.
        """
        if (data := self._ranks.receive(f"{what}/{_topic(group)}", deadline)) is None:
            return None
        decisions = Cache.from_bytes(data).read(Decision)
        group.decisions.update({decision.tokens: decision for decision in decisions})
        if group.mode is Mode.TUNE:
            group.context.writer.add({*decisions} - {*group.cache.read(Decision, *group.scope)})
        return decisions


def divide(buckets: Sequence[Bucket], ranks: Sequence[int]) -> dict[int, list[Bucket]]:
    """Returns each rank's buckets, in their given order.

    Neighbouring token counts go to one rank, because they share most of their candidates.
    """
    by_size = sorted(buckets, key=lambda bucket: bucket.tokens)
    owners = {bucket: ranks[i * len(ranks) // len(buckets)] for i, bucket in enumerate(by_size)}
    return {rank: [bucket for bucket in buckets if owners[bucket] == rank] for rank in ranks}


def _topic(group: GroupState) -> str:
    return "/".join(map(id_of, group.scope))


def _digest(group: GroupState) -> str:
    """Returns the table's digest, or "" for stock, which is also what a failed rank serves."""
    return group.summary.digest if group.summary.winners else ""


def _knowledge(group: GroupState) -> Cache:
    """Returns the records that another rank needs in order to race as the leader would."""
    shape = group.adapter.shape
    routing, rejections = (group.cache.read(kind, shape=shape) for kind in (Routing, Rejection))
    decisions = [*group.decisions.values(), *group.inherited.decisions]
    return Cache([*decisions, *routing, *rejections, *group.imports.entries])

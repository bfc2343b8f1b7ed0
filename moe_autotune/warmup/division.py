"""Divides a group's buckets among equal ranks, and brings them to the same decisions.

The lowest rank leads. It plans from its own cache, since ranks on other hosts may not share it.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.records import Bucket, Decision
from moe_autotune.store.cache import Cache
from moe_autotune.store.codec import id_of
from moe_autotune.warmup.layer import LayerWarmup
from moe_autotune.warmup.ranks import Ranks


def divide(buckets: Sequence[Bucket], ranks: Sequence[int]) -> dict[int, list[Bucket]]:
    """Neighbouring counts go to one rank, as they share most candidates. The order is kept."""
    by_size = sorted(buckets, key=lambda bucket: bucket.tokens)
    owners = {bucket: ranks[i * len(ranks) // len(buckets)] for i, bucket in enumerate(by_size)}
    return {rank: [bucket for bucket in buckets if owners[bucket] == rank] for rank in ranks}


def topic_of(layer: LayerWarmup) -> str:
    return f"{id_of(layer.adapter.environment)}/{id_of(layer.adapter.shape)}"


def say_served(ranks: Ranks, layers: Sequence[LayerWarmup] | None) -> None:
    """None from a rank that failed, and so serves stock. Only the first call counts."""
    if ranks.size > 1:
        digests = None if layers is None else {topic_of(each): _digest(each) for each in layers}
        ranks.publish(f"served/{ranks.rank}", json.dumps(digests).encode())


def _digest(layer: LayerWarmup) -> str:
    """Empty for stock."""
    return layer.serving.table().digest if layer.serving.winners else ""


class Division:
    def __init__(self, layer: LayerWarmup, ranks: Ranks, present: Mapping[int, bool]) -> None:
        """`present`: the ranks that have this group, and whether each can race."""
        self.layer, self._ranks, self._topic = layer, ranks, topic_of(layer)
        self.leads = ranks.elect(self._topic, min(present))
        self._racers = sorted({ranks.rank, *(rank for rank, can in present.items() if can)})
        self._helpers: list[int] = []

    def hand_out(self, deadline: Deadline) -> None:
        """Leaves this rank's share in the layer's `to_race`."""
        layer, ranks = self.layer, self._ranks
        if self.leads:
            shares = divide(layer.to_race, self._racers)
            self._helpers = [rank for rank in shares if shares[rank] and rank != ranks.rank]
            if layer.to_race and ranks.size > 1:
                ranks.publish(f"known/{self._topic}", layer.knowledge().to_bytes())
            plain = {rank: list(map(dataclasses.astuple, share)) for rank, share in shares.items()}
            ranks.publish(f"shares/{self._topic}", json.dumps(plain).encode())
            layer.to_race = shares[ranks.rank]
            return
        given = json.loads(self._receive("shares", deadline) or "{}")
        if any(given.values()):
            layer.adopt(Cache.from_bytes(self._receive("known", deadline) or b""))
            layer.to_race = [Bucket(*fields) for fields in given.get(str(ranks.rank), [])]
            layer.compile_winners(deadline)

    def hand_in(self) -> None:
        if not self.leads:
            self._send(f"results/{self._ranks.rank}", self.layer.raced())

    def gather(self, deadline: Deadline) -> None:
        for rank in self._helpers:
            if (results := self._decisions(f"results/{rank}", deadline)) is None:
                log.warn_once(f"rank {rank} sent no results in time; its buckets stay as they were")
            self.layer.accept(results or [], raced=True)
        if self.leads:
            self._send("decisions", list(self.layer.decisions.values()))

    def follow(self, deadline: Deadline) -> None:
        if not self.leads:
            decisions = self._decisions("decisions", deadline)
            if decisions is None:
                shape = self.layer.adapter.shape
                log.warn_once(f"the rank that leads [{shape}] sent nothing in time; using stock")
            self.layer.decisions.clear()
            self.layer.accept(decisions or [], raced=False)

    def compare_tables(self, deadline: Deadline) -> None:
        """The leader's log and metrics speak for all ranks, so it must know who differs."""
        layer, ranks, differing = self.layer, self._ranks, []
        if not self.leads or ranks.size == 1:
            return
        ours = _digest(layer)
        for rank in range(ranks.size):
            digests = json.loads(ranks.receive(f"served/{rank}", deadline) or "null")
            if ("" if digests is None else digests.get(self._topic, ours)) != ours:
                differing.append(rank)
        if differing:
            log.warn_once(
                f"ranks {differing} do not serve this rank's table for [{layer.adapter.shape}], "
                "and each step waits for the slowest rank; see their logs, and restart"
            )
            layer.serving = dataclasses.replace(layer.serving, ranks_differing=len(differing))

    def give_up(self) -> None:
        """Says that nothing is coming, wherever this rank has not spoken, so that none waits."""
        if self.leads:
            self._ranks.publish(f"shares/{self._topic}", b"{}")
        self._send("decisions" if self.leads else f"results/{self._ranks.rank}", [])

    def _send(self, what: str, decisions: Sequence[Decision]) -> None:
        self._ranks.publish(f"{what}/{self._topic}", Cache(decisions).to_bytes())

    def _receive(self, what: str, deadline: Deadline) -> bytes | None:
        return self._ranks.receive(f"{what}/{self._topic}", deadline)

    def _decisions(self, what: str, deadline: Deadline) -> list[Decision] | None:
        data = self._receive(what, deadline)
        return None if data is None else Cache.from_bytes(data).read(Decision)

"""The first start after a change of version begins with the winners from before it."""

import dataclasses
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.measure.builder import Priority
from moe_autotune.policy.leads import inherited_by
from moe_autotune.records import Ban, Candidate, Decision, StepCount, Table, Traffic
from moe_autotune.search.seeds import inherited_seeds
from moe_autotune.settings import Mode
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.journal import Journal
from moe_autotune.warmup.ranks import Ranks
from tests.core import compiled
from tests.core.simulated import CLOCK, SHAPE, Simulated, use_clock
from tests.samples import ENVIRONMENT, NOW, STOCK, candidate, config, decision

FAMILY = TritonFamily(SHAPE, H100)
OLD = dataclasses.replace(ENVIRONMENT, engine_version="0.30.0")
OLDER = dataclasses.replace(ENVIRONMENT, triton_version="3.5.0")
WINNERS = {
    tokens: Candidate("triton", config(warps=2, stages=6 + i % 2), config(warps=1, stages=1 + i))
    for i, tokens in enumerate((1, 2, 4))
}
"""No search would come upon these by itself."""


class Upgraded(Simulated):
    """Only the old winners beat stock, each at its own token count."""

    environment, family = ENVIRONMENT, FAMILY

    def __init__(self, winner_ms=5, wrong=()):
        super().__init__(max_tokens=4)
        self.winner_ms, self.wrong, self.launched = winner_ms, wrong, []

    def stock(self, tokens):
        return STOCK

    def run(self, entrant, layer, hidden, weights, ids):
        tokens = len(hidden)
        self.launched.append((tokens, entrant))
        times = {STOCK: 10, WINNERS.get(tokens): self.winner_ms}
        CLOCK.last = self, tokens, times.get(entrant, 12)
        return -hidden if entrant in self.wrong else hidden

    @property
    def served(self):
        return {tokens: self.winners[tokens] for tokens in WINNERS if tokens in self.winners}


def old(tokens, winner, **changes):
    return decision(tokens, **{"environment": OLD, "shape": SHAPE, "winner": winner} | changes)


def traffic(steps):
    counts = tuple(StepCount(tokens, tokens, count) for tokens, count in steps.items())
    return Traffic(SHAPE, "default", "a server", 0, counts, time.time())


@pytest.fixture
def cache(tmp_path, monkeypatch, caplog):
    use_clock(monkeypatch)
    caplog.set_level(logging.INFO)
    # The opening alone must do, as on a host that has no time for more.
    for stage in ("finish", "go_on"):
        monkeypatch.setattr(f"moe_autotune.search.schedule.Search.{stage}", lambda _: iter(()))
    update_cache(tmp_path / "cache", Cache(old(*each) for each in WINNERS.items()))
    return tmp_path / "cache"


def test_the_old_winners_are_raced_first_and_the_busiest_bucket_before_the_others(cache, caplog):
    update_cache(cache, Cache([traffic({4: 1000, 1: 100})]))
    layer = Upgraded().start(cache)
    assert layer.served == WINNERS
    assert list(dict.fromkeys(layer.timed))[:3] == [4, 1, 2]
    for tokens, winner in WINNERS.items():
        assert next(c for t, c in layer.launched if t == tokens and c != STOCK) == winner
    assert "the winners from vllm 0.30.0 with Triton 3.8.0 first, at tokens 4, 1, 2" in caplog.text
    assert {d.winner_ms for d in read_cache(cache).read(Decision, OLD)} == {1.0}, "they are kept"


def test_an_old_winner_with_a_small_gain_has_timings_enough_to_prove_it(cache):
    assert Upgraded(winner_ms=9.6).start(cache).served == WINNERS


def test_an_old_winner_that_is_now_slow_is_not_served(cache):
    layer = Upgraded(winner_ms=10.5).start(cache)
    assert layer.winners == {} and set(WINNERS.items()) <= set(layer.launched)


def test_an_old_winner_that_is_now_wrong_is_not_served(cache):
    assert Upgraded(wrong=[WINNERS[2]]).start(cache).served.keys() == {1, 4}


@pytest.mark.parametrize("why", ["banned", "crashed"])
def test_an_old_winner_that_is_barred_is_never_launched(cache, caplog, why):
    if why == "banned":
        update_cache(cache, Cache([Ban(OLD, SHAPE, WINNERS[2], NOW)]))
    else:
        Journal(cache, ENVIRONMENT, SHAPE).begin(WINNERS[2]).close()  # as a killed start leaves it
    layer = Upgraded().start(cache)
    assert WINNERS[2] not in {entrant for _, entrant in layer.launched}
    assert layer.served.keys() == {1, 4} and "first, at tokens 1, 4" in caplog.text


@pytest.mark.parametrize("settings", [{"mode": Mode.USE}, {"pin": ("0123456789ab",)}])
def test_a_start_that_does_not_race_serves_no_old_winner(cache, caplog, settings):
    update_cache(cache, Cache([Table(OLD, SHAPE, "0123456789ab", "", NOW)]))
    layer = Upgraded().start(cache, **settings)
    assert layer.winners == {} and {entrant for _, entrant in layer.launched} <= {STOCK}
    assert "racing the winners" not in caplog.text


def test_a_rank_on_another_disk_gets_the_old_winners_as_candidates_and_not_as_decisions(cache):
    store, layers = HashStore(), [Upgraded(), Upgraded()]
    with ThreadPoolExecutor() as pool:
        starts = [
            pool.submit(layers[rank].start, path, Ranks(store, rank, 2), 600)
            for rank, path in enumerate((cache, cache.with_name("elsewhere")))
        ]
    assert [start.result().served for start in starts] == [WINNERS, WINNERS]
    assert set(layers[1].timed) == {4}
    assert len(read_cache(cache).read(Decision, ENVIRONMENT)) == len(WINNERS)


def seeds(*decisions, tokens=16):
    inherited = inherited_by(Cache(decisions), ENVIRONMENT, SHAPE)
    return list(inherited_seeds(inherited, FAMILY, tokens, "default"))


A, B = candidate(n=32), candidate(n=256)


def test_the_last_winner_is_taken_and_a_finished_searchs_too_if_its_own_was_cut_short():
    earlier = old(16, A, environment=OLDER, at=NOW - 9)
    assert seeds(earlier, old(16, B)) == [B]
    assert seeds(earlier, old(16, B, final=False)) == [B, A]
    assert seeds(earlier, old(64, B)) == [A]


def test_a_new_bucket_takes_the_winner_that_served_its_count():
    assert seeds(old(16, A), old(24, B), tokens=22) == [B]
    assert seeds(old(16, A), old(16, B, workload="prefill", at=NOW + 9)) == [A]


@pytest.mark.parametrize(
    "other",
    [
        old(16, A, environment=ENVIRONMENT),
        old(16, A, environment=dataclasses.replace(OLD, device="NVIDIA L4")),
        old(16, A, environment=dataclasses.replace(OLD, engine="sglang")),
        old(16, A, shape=dataclasses.replace(SHAPE, topk=4)),
        old(16, candidate(n=48)),
    ],
)
def test_no_other_decision_is_inherited(other):
    assert seeds(other) == []


class SlowCompilers(compiled.Compilers):
    """They take their jobs in a pool's order, and each job takes this many seconds."""

    def __init__(self, pass_time, seconds):
        super().__init__()
        self.priorities, self._pass_time, self._seconds = {}, pass_time, seconds

    def submit(self, key, job, triton_cache, priority):
        if key not in self.builds and priority < self.priorities.get(key, len(Priority)):
            self.priorities.pop(key, None)
            self.priorities[key] = priority

    def wait(self, timeout_s):
        self._pass_time(min(self._seconds, timeout_s))
        if self.priorities and timeout_s >= self._seconds:
            del self.priorities[key := min(self.priorities, key=self.priorities.get)]
            self.builds[key] = compiled.Build()

    def cancel(self, priority):
        self.priorities = {key: each for key, each in self.priorities.items() if each != priority}


def test_on_a_slow_host_the_busiest_bucket_is_served_before_the_others_are_raced(
    tmp_path, monkeypatch
):
    """Its range needs other kernels than its race, and the other races would leave no time."""
    compiled.use_device(monkeypatch)
    monotonic, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped))
    compilers = SlowCompilers(skipped.append, seconds=1100)
    monkeypatch.setattr("moe_autotune.warmup.start.CompilerPool", lambda *_: compilers)
    winners = dict.fromkeys((1, 2, 4, 8), compiled.SECOND) | {16: compiled.FASTEST}
    decisions = [old(*each, stock=compiled.STOCK) for each in winners.items()]
    update_cache(tmp_path / "cache", Cache([*decisions, traffic({16: 1000})]))
    layer = compiled.Compiled(16).start(tmp_path / "cache", budget_s=6000)
    assert layer.winners[16] == layer.winners[12] == compiled.FASTEST
    assert layer.led[0].decided == [16], "the host is too slow for more"

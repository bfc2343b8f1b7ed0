"""The draws of routing that the heats and the finals are timed on."""

import dataclasses

import numpy as np
import pytest

from moe_autotune.deadline import Deadline
from moe_autotune.families import marlin
from moe_autotune.families.base import H100
from moe_autotune.measure.live import LiveBench
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.routing import RACE_ROUTING, draw_routing, draws_per_timing
from moe_autotune.measure.runner import Runner
from moe_autotune.records import Bucket
from moe_autotune.search.bench import HEATS
from moe_autotune.store.journal import Journal
from tests.core.simulated import SHAPE, Simulated, use_clock
from tests.samples import ENVIRONMENT, MIXTRAL

BUCKET, RIVAL, STOCK = Bucket(8, 6), marlin.of_size(8), marlin.of_size(64)


class Watched(Simulated):
    """It notes each call's routing, where that lies in memory, and the crash journal's entries."""

    environment = ENVIRONMENT

    def __init__(self, journal):
        super().__init__()
        self.journal, self.calls = journal, []

    def run(self, candidate, layer, hidden, weights, ids):
        on_record = any(self.journal.folder.glob("*.json"))
        self.calls.append((tuple(ids.flatten().tolist()), ids.data_ptr(), on_record))
        return super().run(candidate, layer, hidden, weights, ids)


@pytest.fixture
def timing(tmp_path, monkeypatch):
    """A function that takes a timing, and returns its calls' routings, addresses and entries."""
    use_clock(monkeypatch)
    layer = Watched(Journal(tmp_path / "cache", ENVIRONMENT, SHAPE))
    runner = Runner(layer, CompilerPool(1), layer.journal, lambda records: None)
    bench = LiveBench(runner, Deadline.after(600))

    def take(candidate, routing):
        assert bench.prepare(BUCKET, candidate) and bench.sample(BUCKET, candidate, routing)
        return tuple(zip(*layer.calls[-bench.calls(BUCKET) :], strict=True))

    return take


def test_each_routing_is_new_and_is_the_same_for_both_candidates_and_at_a_return(timing):
    heat, _, _ = timing(STOCK, HEATS)
    first, second = timing(STOCK, 1)[0], timing(STOCK, 2)[0]
    assert len({*heat, *first, *second}) == 3 * len(heat)
    assert timing(RIVAL, 2)[0] == second
    assert timing(RIVAL, HEATS)[0] == heat
    assert all(ids[-4:] == (-1,) * 4 for ids in second), "the padding stays padding"


def test_a_new_routing_lies_where_a_captured_graph_reads_it(timing):
    assert timing(RIVAL, HEATS)[1] == timing(RIVAL, 1)[1]


def test_a_candidates_first_run_on_a_new_routing_is_in_the_crash_journal(timing):
    on_record = [all(timing(RIVAL, routing)[2]) for routing in (HEATS, HEATS, 1, 1, 2)]
    assert on_record == [True, False, True, False, True]


def test_few_experts_get_more_draws_where_luck_can_fill_a_tile():
    many = dataclasses.replace(MIXTRAL, num_experts=128, topk=8)
    assert [draws_per_timing(MIXTRAL, H100.l2_bytes, t) for t in (16, 64, 8192)] == [4, 16, 4]
    assert draws_per_timing(many, H100.l2_bytes, 64) == 4


@pytest.mark.parametrize(("tokens", "rows"), [(32, 16), (128, 32), (512, 64)])
def test_luck_shifts_the_work_of_neighbouring_tiles_by_less_than_the_bar(tokens, rows):
    rng, draws = np.random.default_rng(0), draws_per_timing(MIXTRAL, H100.l2_bytes, tokens)
    routings = (draw_routing(MIXTRAL, tokens, RACE_ROUTING, rng) for _ in range(200 * draws))
    loads = np.array([np.bincount(ids.flatten(), minlength=8) for ids in routings])
    short, tall = (np.ceil(loads / m).reshape(200, -1).sum(axis=1) for m in (rows, 2 * rows))
    assert np.log(short / tall).std() < 0.02

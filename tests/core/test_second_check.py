"""One difference in the output bars a candidate for a start. Only a second is saved."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import HashStore

from moe_autotune.records import Rejection
from moe_autotune.settings import Mode
from moe_autotune.store.codec import short_id
from moe_autotune.store.file import read_cache
from moe_autotune.store.journal import Journal
from moe_autotune.warmup.ranks import Ranks
from tests.core.compiled import FASTEST, SECOND, Compiled, cache_winners, use_device
from tests.core.simulated import SHAPE, Simulated
from tests.forecasts import suspects
from tests.samples import ENVIRONMENT

BOTH = {1: FASTEST, 2: FASTEST}


@pytest.fixture(autouse=True)
def device(monkeypatch):
    use_device(monkeypatch)


class Watched(Compiled):
    """`differs` is given the layer and inputs of the fastest candidate's untimed launches."""

    def __init__(self, differs=lambda checks: len(checks) == 1, **options):
        super().__init__(**options)
        self.differs, self.checks = differs, []

    def run(self, candidate, layer, hidden, weights, ids):
        launches = len(self.launches)
        output = super().run(candidate, layer, hidden, weights, ids)
        if candidate == FASTEST and any(new.timing is None for new in self.launches[launches:]):
            self.checks.append((layer, hidden.clone()))
            return -output if self.differs(self.checks) else output
        return output


def rejections(cache):
    return [rejection.candidate for rejection in read_cache(cache).read(Rejection)]


def test_one_difference_bars_a_cached_winner_in_every_bucket_but_only_for_this_start(cache, caplog):
    cache_winners(cache, BOTH)
    assert Watched().start(cache).winners == {}
    assert rejections(cache) == [] and "the next start will try it again" in caplog.text
    assert Compiled().start(cache).winners == BOTH


def test_one_difference_loses_the_race_and_is_not_saved(cache):
    """The first launch in a race is the one before a timing, and the second is the check."""
    assert Watched(lambda checks: len(checks) == 2, max_tokens=1).start(cache).winners == {
        1: SECOND
    }
    assert rejections(cache) == []


def test_a_second_difference_on_fresh_inputs_and_another_layer_is_saved(cache):
    cache_winners(cache, BOTH)
    layer = Watched(lambda checks: True)
    layer.num_layers = 4
    assert layer.start(cache, mode=Mode.USE).winners == {}
    (first_layer, first), (second_layer, second) = layer.checks
    assert first_layer != second_layer and not torch.equal(first, second)
    assert rejections(cache) == [FASTEST]


def test_inputs_on_which_a_winner_differed_do_not_come_back_at_every_start(cache):
    cache_winners(cache, BOTH)
    ((_, unlucky), _) = Watched().start(cache, mode=Mode.USE).checks
    layer = Watched(lambda checks: torch.equal(checks[-1][1], unlucky))
    assert layer.start(cache, mode=Mode.USE).winners == BOTH


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_second_comparison_that_fails_leaves_the_candidate_barred_and_unsaved(cache, error):
    def differs_and_then_fails(checks):
        if len(checks) == 2:
            raise error
        return len(checks) == 1

    cache_winners(cache, BOTH)
    assert Watched(differs_and_then_fails).start(cache, mode=Mode.USE).winners == {}
    assert rejections(cache) == []


def test_layers_that_prove_nothing_do_not_undo_a_difference_or_end_the_start(cache):
    class Overflowing(Watched):
        def run(self, candidate, layer, hidden, *routing):
            output = super().run(candidate, layer, hidden, *routing)
            return output * torch.inf if len(hidden) == 1 and layer != 1 else output

    cache_winners(cache, {1: FASTEST, 2: SECOND})
    layer = Overflowing(lambda checks: True)
    layer.num_layers = 8
    assert layer.start(cache, mode=Mode.USE).winners == {2: SECOND}
    assert rejections(cache) == []


def test_a_kill_during_the_second_comparison_is_in_the_crash_journal(cache, tmp_path):
    after_kill = Journal(tmp_path / "other", ENVIRONMENT, SHAPE)

    def copy_journal(checks):
        if len(checks) == 2:
            shutil.copytree(Journal(cache, ENVIRONMENT, SHAPE).folder, after_kill.folder)
        return True

    cache_winners(cache, BOTH)
    Watched(copy_journal).start(cache)
    assert suspects(after_kill.folder.with_suffix(""), ENVIRONMENT, SHAPE).candidates == {FASTEST}


def test_a_pinned_table_comes_back_after_one_difference_and_a_ban_still_holds(run, cache):
    cache_winners(cache, BOTH)
    pin = (Compiled().start(cache).led[0].digest,)
    assert Watched().start(cache, pin=pin).winners == {}
    assert Compiled().start(cache, pin=pin).winners == BOTH
    assert not run("cache", "ban", short_id(FASTEST)).error
    assert Watched().start(cache, pin=pin).checks == []


def test_one_difference_on_one_rank_is_reported_and_the_ranks_agree_after_a_restart(cache):
    def start_with(*signs):
        """The second rank's winner has these signs at its first launches, and is then right."""
        layers, store, left = [Simulated(2), Simulated(2)], HashStore(), list(signs)
        layers[1].run = lambda candidate, _, hidden, *routing: (
            hidden * left.pop() if candidate == FASTEST and left else hidden
        )

        def start(rank):
            layers[rank].environment = ENVIRONMENT
            return layers[rank].start(cache, Ranks(store, rank, 2), mode=Mode.USE).winners

        with ThreadPoolExecutor() as pool:
            return list(pool.map(start, (0, 1))), layers[0].led[0].ranks_differing

    cache_winners(cache, BOTH)
    assert start_with(-1) == ([BOTH, {}], 1)
    assert start_with() == ([BOTH, BOTH], 0)

"""What a start may launch, what it checks before it serves a winner, and how it takes a timing."""

import dataclasses
import itertools
import shutil
import time

import pytest
import torch

from moe_autotune.errors import CacheError, DeviceLostError
from moe_autotune.families.base import H100
from moe_autotune.measure.builds import Build
from moe_autotune.policy.suspects import QUARANTINE_S
from moe_autotune.records import Decision, Measurement, Rejection
from moe_autotune.server import Server
from moe_autotune.settings import Mode, Settings
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache, update_cache
from moe_autotune.store.journal import Journal
from moe_autotune.warmup.install import probe_counts
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from tests.core.compiled import (
    FASTEST,
    SECOND,
    STOCK,
    Compiled,
    cache_winners,
    use_device,
    variant,
)
from tests.core.simulated import SHAPE, Simulated
from tests.forecasts import suspects
from tests.samples import ENVIRONMENT

SPILLS = Build(stack_bytes=H100.stack_bytes + 1)


@pytest.fixture(autouse=True)
def compilers(monkeypatch):
    """Each wait for a build that never ends moves the clock of every deadline on by ten seconds."""
    compilers, monotonic, skipped = use_device(monkeypatch), time.monotonic, []

    def pass_time():
        skipped.append(10)
        assert len(skipped) < 100, "the start is still waiting, long after its budget"

    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped))
    compilers.on_idle_wait = pass_time
    return compilers


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def raising(error, when):
    """An `on_launch` that raises at the launches which `when` picks."""

    def on_launch(candidate, tokens):
        if when(candidate, tokens):
            raise error

    return on_launch


def rejected(cache):
    return {rejection.candidate for rejection in read_cache(cache).read(Rejection)}


def test_the_fastest_candidate_is_served_when_nothing_is_wrong_with_it(cache):
    assert Compiled().start(cache).winners == {1: FASTEST, 2: FASTEST}


def test_a_candidate_with_a_wrong_output_loses_the_race_and_is_never_run_again(cache):
    layer = Compiled(is_wrong=lambda candidate, tokens: candidate == FASTEST).start(cache)
    assert layer.winners == {1: SECOND, 2: SECOND}
    assert {decision.winner for decision in read_cache(cache).read(Decision)} == {SECOND}
    assert rejected(cache) == {FASTEST}
    assert FASTEST not in Compiled(4).start(cache).launched


def test_a_candidate_whose_check_could_not_be_finished_does_not_win_the_race(cache):
    """Under the interpreter the search has one round, and only a check runs outside a timing."""

    def is_its_check(candidate, tokens):
        return candidate == FASTEST and layer.launches[-1].timing is None

    layer = Compiled(1, on_launch=raising(torch.OutOfMemoryError, is_its_check))
    layer.environment = Simulated.environment
    assert layer.start(cache).winners == {1: SECOND}
    assert [decision.winner for decision in read_cache(cache).read(Decision)] == [SECOND]


def test_a_cached_winner_with_a_wrong_output_is_not_served(cache):
    cache_winners(cache, {1: FASTEST, 2: SECOND})
    layer = Compiled(is_wrong=lambda candidate, tokens: candidate == FASTEST)
    assert layer.start(cache, mode=Mode.USE).winners == {2: SECOND}


def test_a_cached_winner_is_not_served_where_its_check_could_not_be_finished(cache):
    cache_winners(cache, {1: FASTEST, 2: FASTEST})
    layer = Compiled(on_launch=raising(torch.OutOfMemoryError, lambda _, tokens: tokens == 2))
    assert layer.start(cache, mode=Mode.USE).winners == {1: FASTEST}


@pytest.mark.parametrize("wrong_at", [1, 2])
def test_a_winner_that_is_wrong_in_one_bucket_is_served_in_none(cache, wrong_at):
    cache_winners(cache, {1: FASTEST, 2: FASTEST})
    layer = Compiled(is_wrong=lambda *launch: launch == (FASTEST, wrong_at))
    assert layer.start(cache, mode=Mode.USE).winners == {}


def test_a_winner_is_checked_in_every_variant_that_its_bucket_reaches(cache):
    """The bucket at 20 tokens also covers 16, where another variant of the kernel runs."""
    cache_winners(cache, {20: FASTEST})
    assert set(Compiled(20).start(cache, mode=Mode.USE).winners) == set(range(15, 21))
    layer = Compiled(20, is_wrong=lambda *launch: launch == (FASTEST, 16))
    assert layer.start(cache, mode=Mode.USE).winners == {}


@pytest.mark.parametrize("cached", [{}, {1: FASTEST, 2: FASTEST}], ids=["raced", "cached"])
def test_a_candidate_that_kills_the_process_is_skipped_by_the_next_start(cache, tmp_path, cached):
    """A copy of the journal that is made during a launch is what a kill then would leave."""
    after_kill = tmp_path / "other"

    def copy_journal(candidate, tokens):
        copy = Journal(after_kill, ENVIRONMENT, SHAPE).folder
        if candidate == FASTEST and not copy.exists():
            shutil.copytree(Journal(cache, ENVIRONMENT, SHAPE).folder, copy)

    for path in (cache, after_kill):
        cache_winners(path, cached)
    Compiled(on_launch=copy_journal).start(cache)
    restarted = Compiled().start(after_kill)
    assert FASTEST not in restarted.launched
    assert restarted.winners == {1: SECOND, 2: SECOND}
    assert not suspects(cache, ENVIRONMENT, SHAPE, time.time()).barred


def test_a_candidate_that_faults_the_device_stops_the_start_and_is_barred_for_good(cache):
    layer = Compiled(on_launch=raising(DeviceLostError, lambda candidate, _: candidate == FASTEST))
    with pytest.raises(DeviceLostError, match="while running m8"):
        layer.start(cache)
    much_later = time.time() + 2 * QUARANTINE_S
    assert suspects(cache, ENVIRONMENT, SHAPE, much_later).candidates == {FASTEST}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_while_installing_puts_every_group_back_on_stock(cache, error):
    def fail(winners):
        if winners:
            served_before.update(first.winners)
            raise error

    first, second, served_before = Compiled(1), Compiled(1), {}
    second.shape, second.install = dataclasses.replace(SHAPE, inter_size=32), fail
    with pytest.raises(error):
        warm_up(lambda: [first, second], Server(), Settings(cache), Ranks())
    assert served_before == {1: FASTEST}
    assert first.winners == {} == first.kernel.loaded


def test_no_request_has_to_compile_a_kernel_whether_it_runs_a_winner_or_stock(cache):
    """Only stock runs at 1 and at 16 tokens, so no check of a winner loads those variants."""
    cache_winners(cache, {4: FASTEST})
    layer = Compiled(16).start(cache, mode=Mode.USE)
    assert layer.winners == dict.fromkeys((3, 4, 5), FASTEST)
    needed = {variant(layer.winners.get(tokens, STOCK), tokens) for tokens in range(1, 17)}
    assert set(layer.kernel.loaded) == needed


def test_the_kernels_that_lost_do_not_stay_on_the_device(cache):
    layer = Compiled().start(cache)
    assert len(layer.launched) > 2
    assert set(layer.kernel.loaded) == {variant(FASTEST, 1), variant(FASTEST, 2)}


@pytest.mark.parametrize("reverse", [False, True])
def test_one_group_does_not_unload_a_kernel_that_another_serves(cache, reverse):
    """Both groups race all candidates on one kernel, which is loaded by whichever comes first."""
    one = Compiled()
    other = Compiled(is_wrong=lambda candidate, tokens: candidate == FASTEST)
    other.shape, other.kernel = dataclasses.replace(SHAPE, inter_size=32), one.kernel
    groups = [other, one] if reverse else [one, other]
    warm_up(lambda: groups, Server(), Settings(cache), Ranks())
    assert (one.winners, other.winners) == ({1: FASTEST, 2: FASTEST}, {1: SECOND, 2: SECOND})
    assert set(one.kernel.loaded) == {variant(c, t) for c in (FASTEST, SECOND) for t in (1, 2)}


@pytest.mark.parametrize("mode", [Mode.TUNE, Mode.OBSERVE])
def test_every_kernel_is_loaded_and_has_run_once_before_it_is_timed(cache, mode):
    """A graph capture can neither load a kernel nor survive its error. This holds for stock too."""
    layer, has_run, timed = Compiled().start(cache, mode=mode), set(), set()
    for launch in layer.launches:
        if launch.timing is None:
            has_run.add(variant(launch.candidate, launch.tokens))
        else:
            timed.add(launch.candidate)
            assert variant(launch.candidate, launch.tokens) in has_run
    assert STOCK in timed
    assert layer.kernel.stalls == []


def race_timings(cache):
    """The launches of each timing in a race at 8 tokens, on a model of three layers."""
    layer, timings = Compiled(8), []
    layer.num_layers = 3

    def keep_until_profiling(stage, done, whole):
        if stage == "racing":
            timings[:] = [launch for launch in layer.launches if launch.timing is not None]

    server = Server(token_counts=[8], progress=keep_until_profiling)
    warm_up(lambda: [layer], server, Settings(cache), Ranks())
    return [list(group) for _, group in itertools.groupby(timings, lambda launch: launch.timing)]


def test_a_timing_goes_through_the_layers_in_turn_so_that_no_weights_stay_in_l2(cache):
    layers = {tuple(launch.layer for launch in timing[:4]) for timing in race_timings(cache)}
    assert layers == {(0, 1, 2, 0)}


def test_each_call_of_a_timing_has_its_own_routing_and_all_candidates_get_the_same(cache):
    timings = race_timings(cache)
    assert {timing[0].candidate for timing in timings} >= {STOCK, FASTEST, SECOND}
    (draws,) = {tuple(launch.routing for launch in timing) for timing in timings}
    assert len(set(draws)) == len(draws) >= 4


@pytest.mark.parametrize("cached", [{}, {1: FASTEST, 2: FASTEST}], ids=["raced", "cached"])
@pytest.mark.parametrize(
    ("build", "remembered"),
    [
        (SPILLS, {FASTEST}),
        (Build(shared_bytes=H100.shared_bytes + 1), {FASTEST}),
        (Build(error="the compiler ran out of memory"), set()),
    ],
    ids=["it spills", "it needs too much shared memory", "it does not compile"],
)
def test_a_flawed_kernel_is_never_launched(cache, compilers, cached, build, remembered):
    cache_winners(cache, cached)
    compilers.give(FASTEST, build)
    layer = Compiled().start(cache)
    assert FASTEST not in layer.launched
    assert layer.winners == ({} if cached else {1: SECOND, 2: SECOND})
    assert rejected(cache) == remembered


def test_a_kernel_that_just_fits_may_win_and_stock_may_spill(cache, compilers):
    """The engine launches stock in any case, so its spills cost nothing more."""
    compilers.give(FASTEST, Build(H100.shared_bytes, H100.stack_bytes))
    compilers.give(STOCK, SPILLS)
    assert Compiled().start(cache).winners == {1: FASTEST, 2: FASTEST}


def test_a_winner_that_is_not_built_by_the_deadline_costs_only_its_own_bucket(cache, compilers):
    cache_winners(cache, {1: SECOND, 2: FASTEST})
    compilers.give(FASTEST, None)
    layer = Compiled().start(cache, mode=Mode.USE)
    assert layer.winners == {1: SECOND}
    assert FASTEST not in layer.launched


def test_a_layer_is_not_tuned_while_a_search_is_unfinished_or_a_winner_is_not_served(
    cache, compilers
):
    """A backend race asks this of its default."""

    def is_tuned():
        return Compiled().start(cache, mode=Mode.USE).led[0].is_tuned

    cache_winners(cache, {1: SECOND})
    assert not is_tuned()
    cache_winners(cache, {2: FASTEST})
    assert is_tuned()
    compilers.give(FASTEST, None)
    assert not is_tuned()
    compilers.give(FASTEST, Build())
    decisions = read_cache(cache).read(Decision)
    update_cache(cache, Cache(dataclasses.replace(d, final=False, at=d.at + 1) for d in decisions))
    assert not is_tuned()


def test_a_warmup_ahead_reports_a_layer_that_the_engine_cannot_build(cache):
    """The `tune` command turns this failure into its error."""
    layer = Compiled(on_launch=raising(RuntimeError("ninja failed"), lambda *launch: True))
    (summary,) = warm_up(lambda: [layer], Server(ahead=True), Settings(cache), Ranks())
    assert "could not build or run the layer (RuntimeError: ninja failed)" in summary.failure
    assert layer.winners == {}
    assert read_cache(cache).read(Decision) == read_cache(cache).read(Measurement) == []


def test_a_lost_device_is_not_waited_for_again(cache, monkeypatch):
    closed = []
    monkeypatch.setattr("moe_autotune.measure.timers.Timer.close", lambda _: closed.append(1))
    with pytest.raises(DeviceLostError):
        Compiled(on_launch=raising(DeviceLostError, lambda *launch: True)).start(cache)
    assert closed == []


def test_a_full_disk_while_profiling_costs_only_the_latency_rows(cache, monkeypatch):
    full = raising(CacheError("no space left"), lambda *_: True)
    monkeypatch.setattr("moe_autotune.warmup.profile.profile_latency_ms", lambda *_: full(0, 0))
    (summary,) = Compiled().start(cache).led
    assert summary.winners and summary.rows_measured == 0


def test_large_counts_are_probed_at_both_ends_of_each_remainder():
    assert probe_counts(range(1000, 2001), 8) == [*range(1000, 1016), *range(1985, 2001)]

"""Whole servers with the flag alone, which puts our own kernels in front of the backend."""

import pytest

from moe_autotune.commands.demo.model import write_model
from moe_autotune.families.own_names import kernel_source
from moe_autotune.formats.latency import latency_rows
from moe_autotune.records import Decision, Measurement, Routing, Table
from tests.engine.harness import ON, SAVED_S, start

ALL = ON | {"MOE_AUTOTUNE_KERNELS": ""}
PROMPTS = ([5, 80, 41], 7, 13)
SERVED = {1: "decode", 3: "decode", 7: "grouped", 13: "backend"}
"""What the virtual clock makes of these prompts and their decoding. Only 1 is a raced count."""
pytestmark = pytest.mark.xdist_group("own kernels")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("own")


@pytest.fixture(scope="module")
def stock(mixtral, tmp_path_factory):
    return start(mixtral, tmp_path_factory.mktemp("stock"), {}, prompts=PROMPTS)


@pytest.fixture(scope="module")
def first(mixtral, folder):
    sampling = ALL | {"MOE_AUTOTUNE_ROUTING": "1"}
    return start(mixtral, folder, sampling, prompts=PROMPTS, steps=4, linger_s=SAVED_S)


def test_the_flag_alone_serves_the_fastest_kernel_at_each_count(first):
    assert first.kernels_served() == SERVED and first.warnings == []
    assert first.lines_with("tuned [8 experts, top-2")[0].count("our kernels]") == 1
    assert not first.launched(serving=False, gemm="grouped").keys() & {(4, "grouped")}


def test_the_backend_is_searched_only_where_it_still_serves(first):
    decisions = first.cache.read(Decision)
    assert {d.tokens for d in decisions if not d.environment.is_ours} == {16}
    assert all(d.high == d.tokens for d in decisions if d.winner.family == "decode")


def test_each_latency_row_names_the_kernel_that_was_measured(first):
    counts = {}
    for row in latency_rows(first.cache.read(Measurement)):
        counts.setdefault(row.kernel_source, set()).add(row.num_tokens)
    ours = [counts.pop(kernel_source(name)) for name in ("decode", "grouped")]
    assert (ours, [*counts.values()]) == ([{1, 2, 4}, {8}], [{1, 2, 4, 8, 16}])


def test_steps_and_routing_are_seen_although_the_backend_is_bypassed(first):
    (counted,) = first.counted
    assert counted[1] >= 6
    assert [routing.sums[0] >= 6 for routing in first.cache.read(Routing) if routing.band == 1]


def test_a_pinned_restart_serves_the_same_kernels_with_stocks_answers(
    mixtral, folder, first, stock
):
    pin = {"MOE_AUTOTUNE_PIN": ",".join(table.digest for table in first.cache.read(Table))}
    pinned = start(mixtral, folder, ALL | pin, prompts=PROMPTS)
    assert len(pinned.lines_with("pinned [")) == 2 and pinned.warnings == []
    assert pinned.launched() == first.launched()
    pinned.assert_answers_as(stock)


@pytest.mark.parametrize("ep", [pytest.param(False, marks=pytest.mark.full), True])
def test_two_ranks_serve_the_same_kernels_with_stocks_answers(mixtral, tmp_path, stock, ep):
    model = mixtral if ep else tmp_path / "model"
    if not ep:  # Each rank's share must still be a tile of the grouped kernel.
        write_model("mixtral", model, intermediate_size=128)
    started = start(model, tmp_path, ALL, prompts=PROMPTS, ranks=2, ep=ep)
    assert started.kernels_served(0) == started.kernels_served(1) == SERVED
    assert started.warnings == []
    started.assert_answers_as(stock if ep else start(model, tmp_path, {}, prompts=PROMPTS))

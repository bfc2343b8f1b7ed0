"""`ab`'s statistics, and the load that it chooses."""

import dataclasses
import random

import pytest

import ab_verdicts
from moe_autotune.commands.ab.load import USUAL, Sizes, concurrencies_in, read_prompts
from moe_autotune.commands.ab.run import Timings
from moe_autotune.commands.ab.statistics import difference, order_of, t_quantile
from moe_autotune.commands.ab.verdict import at_load, overall
from moe_autotune.policy.traffic import Load

STOCK = Timings(1000, 30, 60, 5, 6)


def noisy(seed, count=6, **factors):
    """Returns timings that are the stock ones times `factors`, with 0.5% of noise."""
    rng, stock = random.Random(seed), dataclasses.asdict(STOCK)
    return [
        Timings(
            **{n: v * factors.get(n, 1) * rng.lognormvariate(0, 0.005) for n, v in stock.items()}
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("freedom", "tail", "printed"),
    [(1, 0.025, 12.706), (1, 0.005, 63.657), (4, 0.01, 3.747), (60, 0.025, 2.0)],
)
def test_the_t_quantile_is_that_of_the_printed_tables(freedom, tail, printed):
    assert t_quantile(freedom, tail) == pytest.approx(printed, abs=0.005)


@pytest.mark.parametrize("starts", [2, 5, 6])
@pytest.mark.parametrize("drift", [0, 0.01])
def test_equal_servers_are_called_faster_in_under_five_percent_over_all_loads(starts, drift):
    host = ab_verdicts.Host(0.01, drift)
    assert 0 < ab_verdicts.rate("equal: called faster", host, starts, 1000) < 0.05


def test_a_drift_hides_no_gain():
    host = ab_verdicts.Host(0.005, drift=0.02)
    assert ab_verdicts.rate("3% at one load: missed", host, 6, 200) < 0.1


def test_the_smallest_difference_is_where_the_interval_clears_one_and_more_starts_halve_it():
    a, b = ([each.tokens_per_s for each in noisy(seed)] for seed in (0, 1))
    found = difference(a, b)
    for share, is_shown in ((0.99, False), (1.01, True)):
        gain = (1 + share * found.smallest_shown) / found.ratio
        assert (difference(a, [each * gain for each in b]).low > 1) == is_shown
    assert 12 < found.starts_for_half < 24


def test_the_sides_take_turns_as_abba():
    assert order_of(5) == "ABBAABBAAB"


@pytest.mark.parametrize(
    ("at_one", "at_eight", "verdict"),
    [
        ({"tokens_per_s": 1.1}, {}, "faster"),
        ({}, {}, "no difference shown"),
        ({"tokens_per_s": 1.1}, {"tokens_per_s": 0.97}, "slower"),
        ({"tokens_per_s": 1.1, "median_ttft_ms": 1.03}, {}, "faster"),
        ({"tokens_per_s": 1.1, "median_ttft_ms": 1.1}, {}, "slower"),
        ({"tokens_per_s": 1.1}, {"median_tpot_ms": 1.1}, "slower"),
        ({"tokens_per_s": 1.1}, {"p99_tpot_ms": 1.5}, "slower"),
    ],
)
def test_b_is_faster_if_it_is_so_at_one_load_and_worse_at_none(at_one, at_eight, verdict):
    loads = [
        at_load(1, noisy(0), noisy(1, **at_one), 2),
        at_load(8, noisy(2), noisy(3, **at_eight), 2),
    ]
    assert overall(loads) == verdict


@pytest.mark.parametrize(
    ("name", "values"), [("median_ttft_ms", (90, 900)), ("tokens_per_s", (9, 500))]
)
def test_a_figure_that_is_far_worse_in_every_pair_counts_though_its_interval_is_wide(name, values):
    b = [dataclasses.replace(STOCK, **{name: value}) for value in values]
    assert [*at_load(1, [STOCK] * 2, b, 1).worse] == [name]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ({1: 3000, 3: 4000, 14: 3000, 2048: 200}, [1, 4, 16]),
        ({60: 5000, 64: 5000, 70: 5000}, [64]),
        ({4: 500}, []),
        ({4: 2000, 8192: 9000}, []),
    ],
)
def test_the_concurrencies_are_those_of_enough_decoding_steps(steps, expected):
    assert concurrencies_in({t: Load(count, t) for t, count in steps.items()}) == expected


@pytest.mark.parametrize(
    ("sizes", "context", "expected"),
    [((1024, 256), 4096, (1024, 256)), ((1024, 256), 512, (320, 128)), ((8, 900), 512, (8, 440))],
)
def test_a_load_shrinks_no_more_than_the_context_needs(sizes, context, expected):
    assert Sizes(*sizes).within(context) == Sizes(*expected)


def test_a_smaller_concurrency_is_checked_on_the_first_prompts_of_a_larger_one():
    load = dataclasses.replace(USUAL, sizes=Sizes(8, 4, characters=40))
    assert load.checked_prompts(1) == load.checked_prompts(32)[:16]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", b"one\n\ntw\xc3\xb6\n"),
        ("a.txt", "\ufeffone\r\ntwö\r\n".encode("utf-16-le")),
        ("a.JSONL", b'{"prompt": "one"}\r\n\r\n{"prompt": "tw\\u00f6", "id": 2}'),
    ],
)
def test_prompts_are_read_as_users_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_prompts(tmp_path / name) == ["one", "twö"]

"""`ab`'s verdict, its order of runs, and what it keeps."""

import random

import pytest

from moe_autotune.commands import ab
from moe_autotune.commands.ab.load import Run, read_prompts
from moe_autotune.commands.ab.statistics import difference, t_quantile
from moe_autotune.errors import InputError


def runs_of(rng, count, speed=1, noise=0.02):
    return [1000 * speed * rng.lognormvariate(0, noise) for _ in range(count)]


@pytest.mark.parametrize(("freedom", "printed"), [(1, 12.706), (4, 2.776), (8, 2.306), (60, 2.0)])
def test_the_t_quantile_is_that_of_the_printed_tables(freedom, printed):
    assert t_quantile(freedom) == pytest.approx(printed, abs=0.002)


@pytest.mark.parametrize(("starts", "noise_of_b"), [(5, 0.02), (2, 0.02), (5, 0.08)])
def test_equal_servers_are_called_different_in_at_most_six_percent(starts, noise_of_b):
    rng = random.Random(0)
    sides = ((runs_of(rng, starts), runs_of(rng, starts, noise=noise_of_b)) for _ in range(5000))
    claims = sum(difference(a, b).verdict != "no difference shown" for a, b in sides)
    print(claims / 5000)
    assert 0 < claims <= 0.06 * 5000


@pytest.mark.parametrize(("speed", "verdict"), [(1.1, "faster"), (1 / 1.1, "slower")])
def test_ten_percent_are_found(speed, verdict):
    rng = random.Random(0)
    found = difference(runs_of(rng, 5), runs_of(rng, 5, speed))
    assert found.verdict == verdict and found.low < speed < found.high


def test_the_smallest_difference_is_where_the_verdict_turns_and_more_starts_halve_it():
    a = runs_of(random.Random(0), 5)
    found = difference(a, a)
    for share, verdict in ((0.99, "no difference shown"), (1.01, "faster")):
        assert difference(a, [x * (1 + share * found.smallest_shown) for x in a]).verdict == verdict
    assert 15 <= found.starts_for_half < 20


def test_the_sides_take_turns_as_abba():
    assert ab.order_of(5) == "ABBAABBAAB"
    with pytest.raises(InputError, match="at least 2"):
        ab.order_of(1)


def test_an_interrupted_comparison_goes_on_and_another_begins_anew(tmp_path):
    made = []

    def run(number, side):
        made.append(number)
        if made == [1, 2, 3]:
            raise KeyboardInterrupt
        return Run(number, 1, 1, 1, 1, {"a prompt": side}, side)

    with pytest.raises(KeyboardInterrupt):
        ab._all_runs("ABBA", run, tmp_path, "--api-key secret", print)
    assert "secret" not in (tmp_path / "runs.json").read_text()
    runs = ab._all_runs("ABBA", run, tmp_path, "--api-key secret", print)
    assert [each.tokens_per_s for each in runs] == [1, 2, 3, 4] and made == [1, 2, 3, 3, 4]
    ab._all_runs("ABBAAB", run, tmp_path, "another command", print)
    assert made[5:] == [1, 2, 3, 4, 5, 6]
    assert ab.Outcome(runs, None).differing_answers == [{"prompt": "a prompt", "a": "A", "b": "B"}]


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

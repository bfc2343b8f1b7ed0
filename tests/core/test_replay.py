"""`benchmarks/replay.py` as it is run, on a sweep made up here."""

import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from moe_autotune.records import Bucket
from sweep import Host, ReplayBench, read_sweep
from tests.samples import STOCK, WINNER, config

REPLAY = Path(__file__).parents[2] / "benchmarks/replay.py"
LAYER = {"num_experts": 8, "topk": 2, "hidden_size": 4096, "shard_intermediate_size": 7168}
BEST = config(16, 256, 64, stages=3)


def row(tokens, knobs):
    steps = sum(abs(math.log2(knobs[knob] / BEST[knob])) for knob in BEST)
    timing = {"num_tokens": tokens, "config": knobs.to_dict(), "kernel_time": 100 + 10 * steps}
    return json.dumps(LAYER | timing)


@pytest.fixture
def rows():
    grid = itertools.product((1, 16), (16, 32), (32, 64, 128, 256), (64, 128), (3, 4))
    return [row(tokens, config(m, n, k, stages=stages)) for tokens, m, n, k, stages in grid]


def replay(folder, text, *arguments):
    (folder / "sweep.jsonl").write_text(text, newline="")
    command = [sys.executable, REPLAY, folder / "sweep.jsonl", "--seed", "3", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def last_line(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_it_finds_the_best_and_counts_what_that_took(tmp_path, rows):
    report = last_line(replay(tmp_path, "\n".join(rows), "--noise", "0.01", "--prior", tmp_path))
    assert report["picks"] == {"1": BEST.to_dict(), "16": BEST.to_dict()}
    assert 2 < report["compiled"] < len(rows) / 2
    assert report["timings"] > report["compiled"]


def test_a_config_that_the_sweep_lacks_costs_nothing(tmp_path):
    report = last_line(replay(tmp_path, row(1, STOCK.up)))
    assert report == {"picks": {"1": STOCK.up.to_dict()}, "compiled": 1, "timings": 1}


def test_a_sweep_saved_on_windows_gives_the_same_result(tmp_path, rows):
    saved = "\ufeff" + "\r\n\r\n".join(rows) + "\r\n"
    assert last_line(replay(tmp_path, saved)) == last_line(replay(tmp_path, "\n".join(rows)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (row(1, STOCK.up) + "\n{", "sweep.jsonl:2: not a sweep row"),
        ("", "exactly one layer"),
        (row(1, BEST), "no timing of the stock config at [1] tokens"),
    ],
)
def test_a_bad_sweep_gets_one_line(tmp_path, text, cause):
    process = replay(tmp_path, text)
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1 and cause in line


def test_stalled_timings_cost_more_timings_and_not_the_result(tmp_path, rows):
    report = last_line(replay(tmp_path, "\n".join(rows), "--noise", "0.01", "--stalls", "0.1"))
    assert report["picks"] == {"1": BEST.to_dict(), "16": BEST.to_dict()}
    assert report != last_line(replay(tmp_path, "\n".join(rows), "--noise", "0.01"))


@pytest.mark.parametrize(("cores", "seconds", "compiled"), [(1, 3, 0), (1, 13, 3), (3, 5, 3)])
def test_each_config_takes_a_core_for_four_seconds(tmp_path, rows, cores, seconds, compiled):
    clock = "--cores", str(cores), "--seconds", str(seconds)
    report = last_line(replay(tmp_path, "\n".join(rows), *clock))
    assert report["compiled"] == compiled
    assert bool(report["timings"]) == bool(compiled), "stock has to be compiled too"


@pytest.mark.parametrize(
    "flags", ["--stalls 1.5", "--stalls nan", "--cores 0", "--seconds 9", "--cores 2 --seconds 0"]
)
def test_a_bad_flag_is_named(tmp_path, rows, flags):
    process = replay(tmp_path, "\n".join(rows), *flags.split())
    assert process.returncode == 2 and flags.split()[-2] in process.stderr.splitlines()[-1]


def test_timings_and_captures_cost_what_they_would_on_a_gpu(tmp_path, rows):
    (tmp_path / "sweep.jsonl").write_text("\n".join(rows))
    sweep = read_sweep(tmp_path / "sweep.jsonl")
    bench, one, sixteen = ReplayBench(sweep, 0, 0, Host(seconds=39)), Bucket(1, 1), Bucket(16, 16)

    def is_charged(bucket, entrant, *, capture):
        before_s, call_ms = bench.clock_s, sweep.microseconds[bucket.tokens][entrant.up] / 1000
        assert bench.prepare(bucket, entrant) and bench.sample(bucket, entrant)
        expected_ms = 1 + 4 * call_ms + capture * (5 + 5 * call_ms)
        return 1000 * (bench.clock_s - before_s) == pytest.approx(expected_ms)

    assert is_charged(one, STOCK, capture=True)
    assert is_charged(one, WINNER, capture=True)
    assert is_charged(one, STOCK, capture=False)
    assert is_charged(sixteen, STOCK, capture=True)
    assert is_charged(one, STOCK, capture=True)


def test_only_a_time_limit_lifts_the_limit_of_configs(tmp_path):
    grid = itertools.product((1, 16), (32, 64, 128, 256), (64, 128), (1, 16), (4, 8), (3, 4))
    rows = [row(tokens, config(16, *knobs)) for tokens, *knobs in grid]
    fixed, timed = (
        last_line(replay(tmp_path, "\n".join(rows), "--cores", "16", *seconds))["compiled"]
        for seconds in ([], ["--seconds", "39"])
    )
    assert fixed <= 12 + 4 * 2 < timed

"""`latency`, and `compare` as a guard."""

import json
from dataclasses import replace

import pytest

import moe_autotune
from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.records import INTERPRETER_DEVICE, ModelName
from tests import ROOT
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, measurement

MODEL = ROOT / "benchmarks/models/mixtral-8x7b"
(ROW,) = latency_rows([measurement()])


@pytest.fixture
def table(tmp_path):
    def table(name, times, **fields):
        rows = [ROW._replace(num_tokens=t, latency=ms, **fields) for t, ms in times]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(csv_bytes(LatencyTable(rows)))
        return tmp_path / name

    return table


def on(**changes):
    return replace(ENVIRONMENT, **changes)


def test_a_time_is_measured_interpolated_or_missing(run, table):
    path = table("t.csv", [(32, 1.0), (64, 3.0), (64, 9.0), (128, 4.0)])
    answers = moe_autotune.latency(MODEL, path, tokens=[64, 40, 16, 256])
    assert [(a.latency_ms, a.method, a.basis) for a in answers] == [
        (3.0, "measured", (64,)),
        (1.5, "interpolated", (32, 64)),
        *[(None, "out of range", (32, 128))] * 2,
    ]
    ended = run("latency", MODEL, "--tokens", 48, path)
    assert "48  2.0000  interpolated between 32 and 64 tokens" in ended.out
    assert "as in AIConfigurator" in ended.out and not ended.error


def test_nothing_is_extrapolated_unless_it_is_asked_for_and_said(run, table):
    asked = "latency", MODEL, table("t.csv", [(32, 1.0), (128, 4.5)]), "--tokens"
    ended = run(*asked, 256)
    assert "measured only from 32 to 128 tokens" in ended.out and "--extrapolate" in ended.error
    assert "9.0000  extrapolated from 128 tokens" in run(*asked, 256, "--extrapolate").out
    assert "no curve reaches 16 tokens" in run(*asked, 16, "--extrapolate").error


def test_curves_stay_apart_by_device_engine_and_tuning(run, cache, table, tmp_path):
    table("tables/a.csv", [(16, 3.0)], device="NVIDIA H200", framework="SGLang")
    table("tables/b.csv", [(16, 4.0)], device="NVIDIA H200 NVL")
    table("tables/c.csv", [(16, 5.0)], op_name="gemm")
    (tmp_path / "tables/notes.txt").write_text("from the lab")
    records = [measurement(), measurement(tuned=False, latency_ms=2.0)]
    asked = "latency", MODEL, "--tokens", 16, "--json", tmp_path / "tables", "--cache", cache

    def times(*flags):
        answers = json.loads(run(*asked, *flags, records=records).out)
        return [(answer["kind"], answer["latency_ms"]) for answer in answers]

    assert times() == [("stock", 2.0), ("tuned", 1.25), ("", 3.0), ("", 4.0)]
    assert times("--device", "h200") == times("--engine", "sglang") == [("", 3.0)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp 2", "for --tp 2 --ep 1; it has --tp 1 --ep 1"),
        ("--device B200", "for --device B200; it has NVIDIA H100 80GB HBM3"),
        ("--dtype fp8", "for --dtype fp8; it has float16"),
        ("--distribution balanced", "it has power_law_1.2"),
        ("--tokens 0", "--tokens must be from 1"),
    ],
)
def test_an_empty_answer_names_the_option_and_what_there_is(run, flags, cause):
    ended = run("latency", MODEL, "--tokens", 16, *flags.split(), records=[measurement()])
    assert cause in ended.error


def test_other_weights_count_only_if_the_model_was_served_with_them(run):
    fp8 = replace(MIXTRAL, quantization="fp8")
    asked, row = ("latency", MODEL, "--tokens", 16), measurement(shape=fp8)
    assert "it has fp8" in run(*asked, records=[row]).error
    assert "1.2500" in run(*asked, records=[row, ModelName(fp8, str(MODEL), NOW)]).out
    other = measurement(shape=replace(MIXTRAL, topk=1))
    assert "in any layout" in run(*asked, records=[other]).error


def test_the_interpreters_time_is_marked(run):
    records = [measurement(environment=on(device=INTERPRETER_DEVICE))]
    assert "says nothing about a GPU" in run("latency", MODEL, "--tokens", 16, records=records).out


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_fail_above_stops_a_regression_in_any_row(run, table, form):
    before, after = table("a", [(1, 1.0), (2, 1.0)]), table("b", [(1, 0.5), (2, 1.06)])
    ended = run("compare", before, after, "--fail-above", 1.05, *form)
    assert "above 1.05 in 1 of 2 rows, and reaches 1.0600 at 2 tokens" in ended.error
    assert "0.5" in ended.out
    assert not run("compare", before, after, "--fail-above", 1.06, *form).error
    assert not run("compare", before, after, *form).error


def test_fail_above_fails_if_nothing_could_be_compared(run, table, tmp_path):
    a, b = table("a", [(1, 1.0)]), table("b", [(2, 1.0)])
    assert "cannot be ruled out" in run("compare", a, b, "--fail-above", 2).error
    (log := tmp_path / "log").write_text("op, [shape info]: [1, 8, 64, 64, 2], [count]: 1\n")
    assert "cannot be ruled out" in run("compare", log, log, "--fail-above", 2).error
    assert "must be a ratio" in run("compare", a, a, "--fail-above", "nan").error


def test_one_cache_compares_stock_with_tuned(run, cache, table):
    assert "MOE_AUTOTUNE_MODE=observe" in run("compare", records=[measurement()]).error
    out = run("compare", records=[measurement(), measurement(tuned=False, latency_ms=2.5)]).out
    assert f"A is {cache}, stock\nB is {cache}, tuned" in out and "B / A: 0.5000" in out
    assert "A ms" in out and moe_autotune.compare(cache).geometric_mean == 0.5
    assert "does not tell stock from tuned" in run("compare", table("a", [(1, 1.0)])).error


def test_one_cache_compares_two_versions(run):
    records = [measurement(), measurement(environment=on(engine_version="0.36.0"), latency_ms=2.5)]
    sides = "--only-a", "0.35.0", "--only-b", "0.36.0"
    assert "reaches 2.0000" in run("compare", *sides, "--fail-above", 1.05, records=records).error


def test_a_gemms_rows_are_not_joined_with_a_layers(table):
    compared = moe_autotune.compare(table("a", [(1, 1.0)]), table("b", [(1, 2.0)], op_name="gemm"))
    assert compared.rows == [] and compared.only_b[0].shape.startswith("gemm: ")


@pytest.mark.parametrize("name", ["NVIDIA H200", "h200", "NVIDIA_H200"])
def test_a_whole_name_chooses_its_device_alone(run, name):
    devices = {"NVIDIA H200": 1.0, "NVIDIA H200 NVL": 2.0}
    records = [measurement(environment=on(device=d), latency_ms=ms) for d, ms in devices.items()]
    assert [r["latency"] for r in run("export", "--device", name, records=records).rows] == ["1.0"]
    assert "B / A: 2.0000" in run("compare", "--only-a", name, "--only-b", f"{name} NVL").out


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_min_matched_fails_where_too_few_rows_were_compared(run, table, form):
    a, b = table("a", [(t, 1.0) for t in range(1, 21)]), table("b", [(1, 1.0), (99, 1.0)])
    ended = run("compare", a, b, "--fail-above", 1.05, *form)
    assert "warning: only 1 of A's 20 rows have a match" in ended.out and not ended.error
    assert "only 1 of A's 20 rows" in run("compare", a, b, "--min-matched", 0.06, *form).error
    assert not run("compare", a, b, "--min-matched", 0.05, *form).error
    ended = run("compare", table("c", [(1, 2.0)]), a, "--min-matched", 1, *form)
    assert "warning" not in ended.out and not ended.error
    for share in (95, "nan", -1):
        assert "must be a share" in run("compare", a, b, "--min-matched", share, *form).error


@pytest.mark.parametrize(
    ("word", "versions", "chosen"),
    [
        ("0.35", ["0.35.0", "0.3.5"], "0.35.0"),
        ("v0.35.0", ["0.35.0+cu130", "0.36.0"], "0.35.0+cu130"),
        ("0.5.1", ["0.5.14", "0.5.1.post2"], "0.5.1.post2"),
        ("0.5.1", ["0.5.1", "0.5.1.post2"], "0.5.1"),
        ("0.5.1", ["0.5.14", "10.5.1"], None),
        ("0.3", ["0.35.0", "1.0.3"], None),
    ],
)
def test_a_version_is_chosen_by_whole_numbers(run, table, tmp_path, word, versions, chosen):
    for ms, version in enumerate(versions, 1):
        table(f"b/{ms}.csv", [(1, ms)], version=version)
    ended = run("compare", table("a", [(1, 1.0)]), tmp_path / "b", "--only-b", word)
    if chosen:
        assert f"B / A: {versions.index(chosen) + 1}.0000" in ended.out
    else:
        assert "has no rows to compare" in ended.error
        assert all(version in ended.error.split("has rows from")[1] for version in versions)


def test_no_row_is_compared_with_itself(run, cache, table):
    for sides in (("0.35", "0.35.0"), ("vllm", "H100"), ("tuned", "vllm")):
        asked = "compare", "--only-a", sides[0], "--only-b", sides[1]
        assert "compared with itself" in run(*asked, records=[measurement()]).error
    path = table("a", [(1, 1.0)])
    assert "compared with itself" in run("compare", path, path.parent / "." / "a").error

    # Stock is as fast as the tuned row at 16 tokens, and is all that there is of the other layer.
    other = replace(measurement().shape, tp_size=2)
    records = [measurement(), measurement(tuned=False), measurement(tuned=False, shape=other)]
    out = run("compare", "--only-a", "stock", "--only-b", "vllm", records=records).out
    assert "1 rows match, of which 0 differ; 1 are only in A and 0 only in B" in out

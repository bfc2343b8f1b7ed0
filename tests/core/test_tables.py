"""Latency tables, as people save them."""

import csv
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_autotune.errors import InputError
from moe_autotune.formats import latency_cells
from moe_autotune.formats.documents import read_document
from moe_autotune.formats.latency import LatencyTable
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.records import LatencyRow
from tests import SAMPLES
from tests.samples import ENVIRONMENT, measurement

ROW = LatencyRow(
    "VLLM", "0.10", "GPU é", "moe", "k", "float16", 1, 64, 32, 2, 8, 1, 1, "balanced", 0.25
)
ROWS = [ROW, ROW._replace(num_tokens=2048, latency=1.125)]
CLEAN = csv_bytes(LatencyTable(ROWS)).decode()
HEADER, FIRST, SECOND = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace("0.25", "0,25").replace("1.125", "1,125")


def each_line(change):
    return "".join(f"{change(line)}\n" for line in CLEAN.splitlines())


def read(folder, content):
    (folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_document(folder / "t.csv")


SAVED_AS = {
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("2048", "2.048"),
    "quoted thousands": CLEAN.replace("2048", '"2,048"'),
    "whole numbers with a point": CLEAN.replace("2048", "2048.0"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "header case": CLEAN.replace(HEADER, HEADER.title().replace("_", " ")),
    "value case": CLEAN.replace("VLLM", "vLLM").replace("balanced", "Balanced"),
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": f"sep=,\nMoE latency, by device\n\n{CLEAN}",
    "reordered": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "quoted": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "empty column": each_line(lambda line: f",{line},"),
    "joined": f"{HEADER}\n{FIRST}\n{HEADER}\n{SECOND}",
    "joined, with byte-order marks": f"\ufeff{HEADER}\r\n{FIRST}\r\n\ufeff{HEADER}\r\n{SECOND}",
    "the other dialect's word": CLEAN.replace("float16", "bfloat16"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_saved_form_reads_as_the_clean_one(tmp_path, form):
    assert read(tmp_path, SAVED_AS[form]) == LatencyTable(ROWS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"Title\n{CLEAN}".replace("1.125", "n/a"), "line 4, column 15 (latency): 'n/a' is not"),
        (CLEAN.replace("0.25", "-1"), "line 2, column 15 (latency): '-1' must be"),
        (CLEAN.replace("2048", "2.5"), "line 3, column 7 (num_tokens): '2.5' must be a whole"),
        (CLEAN.replace("1.125", "1,125"), "line 3, column 16: more cells than the header"),
        (GERMAN.replace("0,25", "2,250"), "'2,250' is a fraction or a thousand times that"),
        (GERMAN.replace("1,125", "1.5"), "does not have the decimal mark of the other rows"),
        (CLEAN.replace("topk", "k"), "line 1: the header lacks topk"),
        (each_line(lambda line: f"{line},latency"), "has 'latency' twice"),
        (CLEAN[: CLEAN.rindex(",")], "line 3, column 15 (latency): it is empty"),
        (f'{HEADER},note\n{FIRST},"a\n{SECOND},b\n', "line 2: a quote is open"),
        (f'{HEADER},note\n{FIRST},"a\n{SECOND},"b\n{FIRST},c', "line 2: a quote is open"),
        (CLEAN.encode("cp1252"), "save it as UTF-8"),
        (FIRST, "a table needs its header"),
        (b"PK\x03\x04", "a workbook"),
        (b"PAR1 and no more", "a damaged parquet file"),
        ('{"a":' * 40, "nested more than 32 deep"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fault_is_named_with_its_place(tmp_path, content, cause):
    with pytest.raises(InputError) as refused:
        read(tmp_path, content)
    assert str(refused.value).startswith(str(tmp_path / "t.csv")) and cause in str(refused.value)


def test_a_file_past_the_limits_is_refused(run, tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 40)
    assert "larger than 256 MiB" in run("show", tmp_path / "huge").error
    read(tmp_path, CLEAN)
    run("convert", tmp_path / "t.csv", tmp_path / "t.parquet")
    monkeypatch.setattr(latency_cells, "MAX_ROWS", 1)
    for name in ("t.csv", "t.parquet"):
        assert "more than 1 rows" in run("show", tmp_path / name).error


def test_parquet_has_its_own_dialect_and_extra_columns_survive_it(run, tmp_path):
    text = f"{HEADER},power,host,run\n{FIRST},310.5,007,1\n{SECOND},,'=a,2\n"
    read(tmp_path, text)
    run("convert", tmp_path / "t.csv", tmp_path / "t.PARQUET")
    table = pq.read_table(tmp_path / "t.PARQUET")
    assert table.select(["moe_dtype", "version", "power", "host", "run"]).to_pylist() == [
        {"moe_dtype": "bfloat16", "version": "0.10", "power": 310.5, "host": "007", "run": 1},
        {"moe_dtype": "bfloat16", "version": "0.10", "power": None, "host": "=a", "run": 2},
    ]
    assert (table["topk"].type, table["latency"].type) == (pa.int64(), pa.float64())
    assert run("convert", tmp_path / "t.PARQUET", "-").out == text


def test_an_extra_column_keeps_its_signed_numbers_and_its_lines(tmp_path):
    text = f'{HEADER},change,note\n{FIRST},-0.50,"a,\nb"\n{SECOND},+1.25,\'-1+2\n'
    assert csv_bytes(read(tmp_path, text)).decode() == text


@given(st.text("=+-@'\",;a 1", min_size=1).map(str.strip).filter(bool))
def test_a_name_stays_text_and_comes_back(tmp_path_factory, name):
    table = LatencyTable([ROW._replace(device=name)])
    written = csv_bytes(table)
    assert next(csv.DictReader(written.decode().splitlines()))["device"][0] not in "=+-@"
    assert read(tmp_path_factory.mktemp("name"), written) == table


def test_convert_loses_neither_its_target_to_a_bad_file_nor_a_cache(run, cache, tmp_path):
    (tmp_path / "bad.csv").write_text(CLEAN.replace("1.125", ""))
    read(tmp_path, CLEAN)
    assert run("convert", tmp_path / "bad.csv", tmp_path / "t.csv").error
    assert (tmp_path / "t.csv").read_text() == CLEAN
    assert "is a cache" in run("convert", tmp_path / "t.csv", cache, records=[]).error


def test_show_gives_each_curve(run, tmp_path):
    read(tmp_path, CLEAN.replace(",1,64", ",96,64"))
    assert "2  96 to 2048  0.250 to 1.125" in run("show", tmp_path / "t.csv").out


def test_compare_gives_ratios_their_mean_the_worst_and_the_unmatched(run, tmp_path):
    def table(name, latencies, **fields):
        rows = [ROW._replace(num_tokens=t, latency=ms, **fields) for t, ms in latencies.items()]
        (tmp_path / name).write_bytes(csv_bytes(LatencyTable(rows)))
        return tmp_path / name

    a, b = table("a", {1: 1, 2: 8, 4: 3, 8: 1}), table("b", {1: 2, 2: 1, 4: 1.5}, device="other")
    result = json.loads(run("compare", a, b, "--json").out)
    assert [row["ratio"] for row in result["rows"]] == [2, 0.125, 0.5]
    assert result["geometric_mean"] == pytest.approx(0.5)
    assert result["worst"][0]["tokens"] == 2
    assert ([key["tokens"] for key in result["only_a"]], result["only_b"]) == ([8], [])
    assert "geometric mean of B / A: 0.5000" in run("compare", a, b).out
    assert "0 rows match" in run("compare", a, table("c", {1: 1}, distribution="observed")).out

    (tmp_path / "both").write_text(a.read_text() + b.read_text())
    assert "choose with --only-b" in run("compare", a, tmp_path / "both").error
    assert "0.5000" in run("compare", a, tmp_path / "both", "--only-b", "other").out
    emulated = table("e", {1: 1}, device="Triton interpreter (CPU)")
    assert "compares with no GPU" in run("compare", a, emulated).error


@pytest.mark.parametrize(("name", "longer"), [("L4", "L40S"), ("B200", "GB200"), ("H20", "H20-3e")])
def test_a_name_that_is_part_of_another_can_be_chosen(run, cache, name, longer):
    records = [
        measurement(environment=replace(ENVIRONMENT, device=f"NVIDIA {each}"), latency_ms=ms)
        for each, ms in ((name, 1), (longer, 2))
    ]
    sides = "--only-a", f"nvidia {name}", "--only-b", longer
    assert "B / A: 2.0000" in run("compare", cache, cache, *sides, records=records).out
    assert [row["device"] for row in run("export", "--device", name).rows] == [f"NVIDIA {name}"]
    assert len(run("export", "--device", "vidia").rows) == 2


def test_compare_says_when_one_side_times_shared_experts(run, cache, tmp_path):
    run("export", "-o", tmp_path / "a", records=[measurement(kernel_source="k_with_shared")])
    assert "shared experts" not in run("compare", cache, tmp_path / "a").out
    assert "shared experts" in run("compare", cache, tmp_path / "a", records=[measurement()]).out


def test_compare_sets_a_caches_stock_against_its_tuned_rows(run, cache):
    records = [measurement(), measurement(tuned=False, latency_ms=2.5)]
    ended = run("compare", cache, cache, "--only-a", "stock", "--only-b", "tuned", records=records)
    assert "B / A: 0.5000" in ended.out


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs other projects' files")
def test_real_files_come_back_from_convert(run, tmp_path):
    tables = list(SAMPLES.glob("perf-tables/*"))
    files = [*tables, *SAMPLES.glob("tactics/*"), *SAMPLES.glob("shape-logs/*")]
    assert len(files) == 5
    for file in files:
        assert run("convert", file, "-").out.splitlines() == file.read_text().splitlines()
    for file in tables:
        run("convert", file, tmp_path / "t.parquet")
        assert run("convert", tmp_path / "t.parquet", "-").out == file.read_text()

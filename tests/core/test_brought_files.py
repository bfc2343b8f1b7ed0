"""Files as people bring them: copies, folders, other kernels' and ones that are too large."""

import csv
import io
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import moe_autotune
from moe_autotune.errors import InputError
from moe_autotune.formats.documents import read_document
from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.records import ImportedConfig
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache
from tests.samples import ENVIRONMENT, config, decision, measurement

LAYER = "E=8,N=3584,device_name=NVIDIA_H200"
(ROW,) = latency_rows([measurement()])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def key(shapes, op="fp4_block_scale"):
    return str((f"flashinfer::trtllm_{op}_moe", "MoERunner", shapes, ()))


@pytest.mark.parametrize("mark", [" copy", " copy 2", "(1)", " (2)", " - Copy (2)", " - Kopie"])
@pytest.mark.parametrize(
    ("rest", "weights"),
    [("", ""), (",dtype=fp8_w8a8", "fp8"), (",dtype=fp8_w8a8,block_shape=[128, 128]", "fp8_block")],
)
def test_a_copy_is_for_the_same_layer_and_finds_its_twin(cache, tmp_path, rest, weights, mark):
    write(tmp_path / f"{LAYER}{rest}{mark}.json", {"1": config().to_dict()})
    write(tmp_path / f"{LAYER}{rest}_down{mark}.json", {"1": config(n=32).to_dict()})
    assert len(moe_autotune.import_files([tmp_path]).taken) == 2
    (entry,) = read_cache(cache).read(ImportedConfig)
    assert (entry.device, entry.quantization) == ("NVIDIA_H200", weights)
    assert (entry.candidate.up, entry.candidate.down) == (config(), config(n=32))


def test_import_says_what_it_took_a_name_to_mean(run, tmp_path):
    path = write(tmp_path / f"{LAYER},dtype=fp8_w8a8_old.json", {"1": config().to_dict()})
    assert "fp8_w8a8_old weights, on NVIDIA_H200; no such weights" in run("import", path).out


@pytest.mark.parametrize(
    ("name", "knobs", "cause"),
    [
        ("{K=384,N=2048,expert_num=128,topk_num=1}_NVIDIA_H200", config().to_dict(), "LightLLM's"),
        (LAYER, config(NEED_TRANS=False).to_dict(), "LightLLM's, for another kernel"),
        (f"H=2048,{LAYER}", {"stage1": {}, "stage2": {}}, "a section for each GEMM"),
    ],
)
def test_another_kernels_file_is_refused_by_every_command(run, tmp_path, name, knobs, cause):
    path = write(tmp_path / f"in/{name}.json", {"8": knobs})
    for command in (["show"], ["import"], ["compare", path]):
        assert cause in run(*command, path).error and cause in run(*command, path.parent).error
    assert cause in run("convert", path, "-").error


@pytest.mark.parametrize(
    ("states", "scales"),
    [((64, 5120), (0,)), ((64, 5120), (64, 160)), ((64, 2560), (64, 320))],
    ids=["16 bits", "mxfp8", "packed fp4"],
)
def test_an_op_that_does_not_finalize_keeps_its_hidden_size(tmp_path, states, scales):
    shapes = (64, 0), (0,), (64, 6), (64, 6), states, scales
    (row,) = moe_autotune.show(write(tmp_path / "t.json", {key(shapes): ["R", [8, 3]]}))["rows"]
    assert (row["num_tokens"], row["hidden_size"], row["topk"]) == (64, 5120, 6)


def test_a_managed_store_is_one_tactic_cache(run, tmp_path):
    store = tmp_path / "autotune/v2/0123"
    write(store / "manifest.json", {"gpu": "NVIDIA B200"})
    for name, t in (("a", 64), ("b", 1)):
        entry = {"key": key(((t, 2048), (t, 128), (t, 8)), "bf16"), "runner": "R", "tactic": [t, 3]}
        write(store / f"entries/{name}.json", entry)
    shown = moe_autotune.show(tmp_path / "autotune")
    assert [row["num_tokens"] for row in shown["rows"]] == [1, 64]
    one = moe_autotune.show(store / "entries/b.json")
    assert shown["metadata"] == one["metadata"] == {"gpu": "NVIDIA B200"}
    assert one["rows"] == shown["rows"][:1]
    out = run("import", tmp_path / "autotune").out
    assert "2 token counts for 128 experts, hidden 2048, top-8" in out
    write(store / "entries/c.json", {"key": 1})
    assert "c.json lacks the key, the runner or the tactic" in run("show", store).error


def test_a_log_fits_any_kind_of_a_models_layers_and_an_uneven_split(run, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": [96, 64], "num_experts": 128, "moe_k": 6}
    model = write(tmp_path / "config.json", sizes)
    (log := tmp_path / "log").write_text(
        "fused_moe, [shape info]: [1, 22, 64, 64, 6], [count]: 1\n"
    )
    assert "1 token counts for 22 experts" in run("import", log, "--model", model).out


def test_a_folder_of_tables_or_of_caches_is_read_as_one(run, tmp_path):
    for tokens in (1, 2):
        (folder := tmp_path / f"in/host{tokens}").mkdir(parents=True)
        extra = {"note": ["x"]} if tokens == 2 else {}
        table = LatencyTable([ROW._replace(num_tokens=tokens)], extra)
        (folder / "t.csv").write_bytes(csv_bytes(table))
        (tmp_path / f"in/{tokens}.msgpack").write_bytes(Cache([decision(tokens)]).to_bytes())
    (tmp_path / "in/README.txt").write_text("measured last week")
    assert "4 files that cannot be read as one" in run("show", tmp_path / "in").error
    assert not run("report", tmp_path / "in", "-o", tmp_path / "r.html").error
    (tmp_path / "caches").mkdir()
    for path in (tmp_path / "in").glob("*.msgpack"):
        path.rename(tmp_path / "caches" / path.name)
    assert [d["tokens"] for d in moe_autotune.show(tmp_path / "caches")["decisions"]] == [1, 2]
    rows = run("convert", tmp_path / "in", "-").rows
    assert [(row["num_tokens"], row["note"]) for row in rows] == [("1", ""), ("2", "x")]


def test_a_carriage_return_in_a_name_does_not_split_its_row(run):
    out = run("export", records=[measurement(environment=replace(ENVIRONMENT, device="a\rb"))]).out
    _, row = csv.reader(io.StringIO(out, newline=""))
    assert row[2] == "a\rb" and len(row) == len(ROW)


def test_too_many_rows_are_refused_before_any_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("moe_autotune.formats.latency_cells.MAX_ROWS", 3)
    header, row = csv_bytes(LatencyTable([ROW])).decode().splitlines(keepends=True)
    (path := tmp_path / "t.csv").write_text(f"{header}{row}{',' * 14}\n\n" * 3)
    assert len(read_document(path).rows) == 3
    # Parsing would stop at the first row, which has a cell too many.
    path.write_text(f"{header}x,{row * 4}")
    with pytest.raises(InputError, match="has more than 3 rows"):
        read_document(path)


def test_json_that_is_too_large_is_refused_before_it_is_decoded(tmp_path):
    (path := tmp_path / "t.json").write_bytes(b'{"1": "' + b"\xff" * (9 << 20))
    with pytest.raises(InputError, match="larger than 8 MiB"):
        read_document(path)


@pytest.mark.parametrize("store_schema", [False, True])
def test_a_small_parquet_file_cannot_fill_the_memory(tmp_path, monkeypatch, store_schema):
    monkeypatch.setattr("moe_autotune.formats.latency_parquet._MAX_UNPACKED_BYTES", 1 << 20)
    columns = LatencyTable([ROW] * 1000).columns()
    columns["device"] = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * 10_000])
    pq.write_table(pa.table(columns), path := tmp_path / "t.parquet", store_schema=store_schema)
    assert path.stat().st_size < 15_000
    with pytest.raises(InputError, match="unpacks to more than 1 MiB"):
        read_document(path)

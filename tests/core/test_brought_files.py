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
from moe_autotune.families.base import H100
from moe_autotune.families.triton import TritonFamily
from moe_autotune.formats.documents import read_document
from moe_autotune.formats.latency import LatencyTable, latency_rows
from moe_autotune.formats.latency_csv import csv_bytes
from moe_autotune.policy.leads import imports_for
from moe_autotune.records import ImportedConfig
from moe_autotune.search.seeds import imported_seeds
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import read_cache
from tests.samples import ENVIRONMENT, MIXTRAL, config, decision, measurement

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


def raced(cache, device):
    shape = replace(MIXTRAL, tp_size=4)
    imports = imports_for(read_cache(cache), replace(ENVIRONMENT, device=device), shape)
    return [seed.up for seed in imported_seeds(imports, TritonFamily(shape, H100), 1)]


def test_two_runs_under_one_name_are_both_raced(cache, tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.8e9)
    for day, n in (("monday", 32), ("tuesday", 128)):
        write(tmp_path / f"in/{day}/{LAYER}.json", {"1": config(n=n).to_dict()})
    moe_autotune.import_files([tmp_path / "in"])
    assert raced(cache, "NVIDIA H200") == [config(n=128), config(n=32)]


def test_a_file_is_raced_on_its_gpu_under_torchs_name(cache, tmp_path):
    name = LAYER.replace("NVIDIA_H200", "AMD_Radeon_R9700")
    moe_autotune.import_files([write(tmp_path / f"{name}.json", {"1": config().to_dict()})])
    assert raced(cache, "AMD Radeon AI PRO R9700") == [config()]
    assert raced(cache, "AMD Radeon PRO W7900") == []


@pytest.mark.parametrize(
    ("device", "extra"), [("AMD_Instinct_MI250X", {}), ("", {"waves_per_eu": 0})]
)
def test_amds_zero_stages_are_taken_as_two(run, cache, tmp_path, device, extra):
    name, knobs = LAYER.replace("NVIDIA_H200", device), config().to_dict() | {"num_stages": 0}
    write(tmp_path / f"{name}_down.json", {"1": knobs | extra | {"BLOCK_SIZE_N": 32}})
    assert not run("import", write(tmp_path / f"{name}.json", {"1": knobs | extra})).error
    (entry,) = read_cache(cache).read(ImportedConfig)
    assert entry.candidate.up["num_stages"] == entry.candidate.down["num_stages"] == 2
    assert entry.candidate.down["BLOCK_SIZE_N"] == 32
    assert (
        "as num_stages is 0" in run("import", write(tmp_path / f"{LAYER}.json", {1: knobs})).error
    )


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("N=512,K=7168,device_name=H,dtype=fp8_w8a8,block_shape=[128, 128]", "the dense fp8 GEMM"),
        ("Copy of N=512,K=7168,device_name=H,dtype=int8_w8a8", "the dense int8 GEMM"),
        ("headdim=64,dstate=128,device_name=H,cache_dtype=float16", "a Mamba layer's kernel"),
        ("NVIDIA_H200_FUSED_MOE_LORA_W13_SHRINK", "a LoRA kernel"),
        ("epilogue,E=8,topk=2,device_name=H", "another kernel"),
    ],
)
def test_a_file_for_another_of_the_engines_kernels_is_named_as_such(run, tmp_path, name, kernel):
    path = write(tmp_path / f"in/{name}.json", {"1": config().to_dict()})
    for given in (path, path.parent):
        assert f"is for {kernel}" in run("import", given).error
    write(tmp_path / f"in/{LAYER}.json", {"1": config().to_dict()})
    assert not run("import", path.parent).error


X, IDS, SCALES = (8, 1024), (8, 4), (32, 4, 8, 4, 16, 16)
W1, W2, PACKED_W1, PACKED_W2 = (16, 512, 1024), (16, 1024, 256), (16, 512, 512), (16, 1024, 128)
SM90 = "CuteDslFusedMoE::run_moe_sm90::Swiglu", "Runner", (X, IDS, IDS, W1, W2, X)
LAYER_OF_SM90 = "1 token counts for 16 experts, hidden 1024, intermediate 256 per rank, top-4"


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        SM90[::2],
        (
            "CuteDslFusedMoE::run_moe_w4a16::Swiglu::SwapAB",
            (X, IDS, IDS, PACKED_W1, SCALES, (16,), PACKED_W2, SCALES, (16,), X),
        ),
        (
            "CuteDslMoEWrapper::run::w4a4::Swiglu",
            ((8, 512), (8, 64), IDS, IDS, PACKED_W1, SCALES, (16,), (1,), PACKED_W2, SCALES, X),
        ),
    ],
)
def test_cute_dsl_tactics_give_their_layer(run, tmp_path, op, shapes):
    path = write(tmp_path / "t.json", {str((op, "Runner", shapes, ())): ["Runner", [128, [1]]]})
    assert LAYER_OF_SM90 in run("import", path).out


def test_records_that_we_do_not_need_spoil_no_others(run, tmp_path):
    entries = {
        f"{str(SM90)[:-1]}, (<ActivationType.Swiglu: 3>, torch.bfloat16))": ["Runner", 1, ["hot"]],
        str(("__protocol__", "moe_ep", "tokens=8")): ["moe_ep", {"winner": 3}],
        "('fp4_gemm', 'Runner', (torch.Size([8, 64]), None), ())": ["Runner", 2],
    }
    others = {"_metadata": {}, "_generation": "a", "_records": {"notes": {"a": "x" * 70_000}}}
    path = write(tmp_path / "file/t.json", others | entries)
    write(tmp_path / "store/manifest.json", {})
    for name, (entry, (runner, tactic, *_)) in enumerate(entries.items()):
        content = {"key": entry, "runner": runner, "tactic": tactic}
        write(tmp_path / f"store/entries/{name}.json", content)
    for given in (path, path.parent, tmp_path / "store"):
        assert f"{LAYER_OF_SM90}; passed over 2 entries" in run("import", given).out
        assert "__protocol__" in run("show", given).out
    assert json.loads(run("convert", path, "-").out) == others | entries

    gemms = write(tmp_path / "file/gemms.json", dict([entries.popitem()]))
    assert LAYER_OF_SM90 in run("import", gemms.parent).out
    assert "has no call of a MoE layer" in run("import", path, gemms).error
    path.unlink()
    assert "has no call of a MoE layer" in run("import", gemms.parent).error
    assert "does not name an op" in run("show", write(path, {str(SM90[:2]): ["R", 1]})).error


def test_a_boolean_column_comes_back_from_csv(run, tmp_path):
    eligible = [True, False, None]
    table = pa.table(LatencyTable([ROW] * 3, {"default_eligible": eligible}).columns())
    pq.write_table(table, tmp_path / "a.parquet")
    run("convert", tmp_path / "a.parquet", csv_path := tmp_path / "a.csv")
    # A spreadsheet saves the cells in capitals.
    for text in (csv_path.read_text(), csv_path.read_text().replace("True", "TRUE")):
        csv_path.write_text(text)
        run("convert", csv_path, tmp_path / "b.parquet")
        column = pq.read_table(tmp_path / "b.parquet")["default_eligible"]
        assert (column.type, column.to_pylist()) == (pa.bool_(), eligible)


@pytest.mark.parametrize("package", ["aiconfigurator_core", "aisimulate_core", "aisim_core"])
@pytest.mark.parametrize("found_by", ["option", "command", "import"])
def test_export_finds_the_planner_under_each_name(run, tmp_path, monkeypatch, package, found_by):
    packages = tmp_path / "venv/lib/python3.12/site-packages"
    systems = packages / package / "systems"
    for name in ("../__init__.py", "h100_sxm.yaml", "data/h100_sxm/gemm/vllm/rows"):
        write((systems / name).resolve(), {})
    (folder := systems / "data/h100_sxm/moe/vllm/0.24.0").mkdir(parents=True)
    pq.write_table(pa.table({"device": [ENVIRONMENT.device]}), folder / "moe_perf.parquet")
    write(tmp_path / "venv/bin" / package.removesuffix("_core"), {}).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / ("venv/bin" if found_by == "command" else "none")))
    if found_by == "import":
        monkeypatch.syspath_prepend(packages)
    option = ["--aiconfigurator", tmp_path / "venv"] if found_by == "option" else []
    asked = "export", "--format", "aiconfigurator", "-o", tmp_path / "root", *option
    assert "NVIDIA's rows for another version of vllm" in run(*asked, records=[measurement()]).out
    assert (tmp_path / "root/data/h100_sxm/moe/vllm/0.35.0/moe_perf.parquet").exists()

"""The commands of commit c253738 that read or write files still give the same results.

As in `test_compatibility.py`, a failure means that a user's program would break.
"""

import json
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import moe_autotune
from tests.core.release import (  # noqa: F401
    COLUMNS,
    H100,
    SHAPE,
    VERSIONS,
    VLLM_FILE,
    WRITTEN_AT,
    assert_has,
    command,
    folder,
    knobs,
    row,
    tables,
)

# ruff: noqa: F811

ENVIRONMENT = VERSIONS | {"kernel_hash": "0123456789abcdef"}
SIZES = {"num_experts": 8, "hidden_size": 4096, "sharded_intermediate": 14336, "topk": 2}
LAYER = "8 experts, top-2, hidden 4096, intermediate 14336, float16, TP1 EP1"


def key(tokens, **others):
    return {"shape": LAYER, "tokens": tokens, "distribution": "power_law_1.2", **others}


PAIRS = [key(1, a=1.0, b=4.0, ratio=4.0), key(2, a=1.0, b=1.0, ratio=1.0)]
COMPARISON = {"differing": 1, "geometric_mean": 2.0, "notes": [], "rows": PAIRS}
COMPARISON |= {"only_a": [key(4)], "only_b": [key(8)]}


def candidate(**tile):
    return {"family": "triton", "up": knobs(**tile), "down": knobs(**tile)}


def lines(path):
    return Path(path).read_text().splitlines()


def test_show_gives_the_same_keys_for_a_cache(command):
    shown = moe_autotune.show()
    assert shown == moe_autotune.show("cache.msgpack") == moe_autotune.show(file="cache.msgpack")
    assert shown == json.loads(command("show --json --cache cache.msgpack"))
    scope = {"environment": ENVIRONMENT, "shape": SHAPE}
    raced = {"tokens": 16, "real_tokens": 15, "low": 12, "high": 22, "routing": "observed"}
    raced |= {"active_experts": 6, "busiest_load": 12, "workload": "default", "at": WRITTEN_AT}
    won = {"stock": candidate(), "winner": candidate(n=128), "unsplit": None, "final": True}
    won |= {"stock_ms": 1.5, "winner_ms": 1.0, "gain": 1.5, "stock_won": False}
    decisions = {d["winner_id"]: d for d in shown["decisions"]}
    assert_has(
        decisions,
        {
            "ae851b1b": scope | raced | won,
            "ff7c6d99": {"final": False, "unsplit": candidate(m=64, n=128)},
            "640be7a7": {"stock_won": True},
            "31f1a83f": {"gain": None, "winner": {"family": "marlin", "up": {"block_size_m": 8}}},
        },
    )
    differs = {"candidate": {"family": "triton", "up": dict, "down": dict}, "at": WRITTEN_AT}
    counts = [
        {"tokens": 1, "steps": 298.765, "real_tokens": 1.0},
        {"tokens": 16, "steps": 99.588, "real_tokens": 15.0},
    ]
    imported = {"name": "default", "source": "1aff6335decb07d5", "counts": [[24, 24, 1]]}
    expected = {
        "decisions": [dict] * 10,
        "rejections": [
            {"reason": "an operator banned it"},
            scope | differs | {"reason": "its output differs"},
        ],
        "traffic": [{"shape": SHAPE, "workload": "decode", "counts": counts}, dict, dict],
        "imported_traffic": [SIZES | imported | {"at": WRITTEN_AT}],
        "imported_candidates": 5,
        "latency_rows": 19,
    }
    assert_has(shown, expected)
    listed = command("show cache.msgpack")
    assert all(winner in listed for winner in decisions.keys() - {"640be7a7"})


def test_show_finds_a_table_by_its_digest(command):
    table = json.loads(command("show --digest 9be229169e1c --json"))
    expected = {"environment": ENVIRONMENT, "shape": SHAPE, "digest": "9be229169e1c", "at": float}
    assert_has(table, expected)
    assert "12-22: ae851b1b 16x128x128 g1 w4 s4" in table["text"].splitlines()
    assert table["text"] in command("show cache.msgpack --digest 9be229169e1c")


CELLS = "VLLM", "0.35.0", H100, "moe", "vllm_fused_moe", "float16", 1, 4096, 14336, 2, 8, 1, 1
CALL = {"op": "ops.fused_moe", "sizes": [27, 8, 4096, 14336, 2], "legend": [str] * 5, "count": 90}
TACTIC = {"op": "trtllm::fused_moe::gemm1", "runner": "MoERunner", "shapes": [list] * 5}
TACTIC |= {"tactic": "5", "variant": "'(1,)'", "section": "rank_0", "latency_ms": 0.5}
DOCUMENTS = {
    "a.csv": {
        "kind": "latency_table",
        "rows": [dict(zip(COLUMNS.split(","), (*CELLS, "power_law_1.2", 1.0), strict=True))]
        + [dict] * 2,
    },
    "shapes.txt": {"kind": "shape_log", "rows": [CALL | SIZES | {"num_tokens": 27}]},
    "tactics.json": {
        "kind": "tactic_cache",
        "dialect": "TensorRT-LLM JSON",
        "metadata": {"lib_version": "1.2"},
        "rows": [TACTIC | SIZES | {"num_tokens": 8, "topk": None}],
    },
    VLLM_FILE: {
        "kind": "engine_config",
        "triton_version": "3.8.0",
        "rows": [{"num_tokens": 1, "config": knobs()}],
    },
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_show_gives_the_same_keys_for_another_tools_file(command, name):
    assert_has(moe_autotune.show(name), DOCUMENTS[name])
    assert_has(json.loads(command(f"show {name} --json")), DOCUMENTS[name])


def test_compare_gives_the_same_fields_and_keys(command):
    compared = moe_autotune.compare("a.csv", "b.csv")
    assert isinstance(compared, moe_autotune.Comparison)
    assert_has(compared, COMPARISON)
    assert compared.worst() == compared.worst(1) == compared.worst(count=1) == compared.rows[:1]
    assert compared.rows[0][:6] == (LAYER, 1, "power_law_1.2", 1.0, 4.0, 4.0)
    assert compared.only_a[0][:3] == (LAYER, 4, "power_law_1.2")
    printed = json.loads(command("compare a.csv b.csv --json"))
    assert_has(printed, COMPARISON | {"matched": 2, "worst": PAIRS[:1]})
    assert "2.0000" in command("compare a.csv b.csv")


def test_compare_chooses_among_the_rows_of_a_cache(command):
    both, a, b = "cache.msgpack", "stock 0.35.0", "tuned 0.35.0 H100"
    assert moe_autotune.compare(a=both, b=both, only_a=a, only_b=b).geometric_mean == 0.5
    line = f"compare {both} {both} --only-a '{a}' --only-b '{b}' --summary --json"
    printed = json.loads(command(line))
    assert printed["geometric_mean"] == 0.5 and "rows" not in printed


def test_convert_writes_the_same_files(command):
    assert moe_autotune.convert("a.csv", "a.parquet") is None
    assert {*COLUMNS.split(",")} <= {*pq.read_schema("a.parquet").names}
    moe_autotune.convert(source=Path("a.parquet"), target=Path("again.csv"))
    command("convert a.csv clean.csv")
    assert lines("again.csv") == lines("clean.csv") == lines("a.csv")
    assert command("convert a.csv -").splitlines() == lines("a.csv")


def test_import_takes_the_same_files_and_options(command):
    files = ["shapes.txt", "tactics.json", VLLM_FILE, "bad.txt"]
    options = {"model": "mixtral", "workload": "decode", "skip_bad": True, "cache": "by-function"}
    imported = moe_autotune.import_files(files, **options)
    assert isinstance(imported, moe_autotune.Imported)
    assert_has(imported, {"taken": [str] * 3, "refused": [str]})
    assert moe_autotune.import_files(files=files, **options) == imported
    flags = "--model mixtral --workload decode --skip-bad --cache by-command"
    command(f"import {' '.join(files)} {flags}")
    for path in ("by-function", "by-command"):
        traffic = [SIZES | {"name": "decode"}] * 2
        assert_has(moe_autotune.show(path), {"imported_traffic": traffic, "imported_candidates": 1})
    command("import shapes.txt --model other", code=1)
    command("import shapes.txt bad.txt", code=1)


def test_export_writes_the_same_latency_rows(command):
    options = {"format": "csv", "engine": "vllm", "version": "0.35.0", "device": "h100"}
    options |= {"model": "mixtral", "stock": True, "workload": "", "cache": "cache.msgpack"}
    assert_has(moe_autotune.export("by-position.csv", **options), [str])
    moe_autotune.export(output=Path("by-name.csv"), **options)
    flags = "--format csv --engine vllm --version 0.35.0 --device h100 --model mixtral"
    stock = command(f"export {flags} --stock --cache cache.msgpack").splitlines()
    assert stock == [COLUMNS, row(1, 1.0), row(16, 2.0), row(64, 4.0)]
    assert lines("by-position.csv") == lines("by-name.csv") == stock
    tuned = command(f"export {flags} -o -").splitlines()
    assert tuned == [COLUMNS, row(1, 0.5), row(16, 1.0), row(64, 2.0)]
    assert command("export --engine sglang").splitlines()[1].startswith("SGLang,0.5.14,")
    command("export --format parquet --output rows")
    command("export -o rows.parquet")
    assert pq.read_table("rows").num_rows == pq.read_table("rows.parquet").num_rows == 16


def test_export_writes_the_same_config_files(command):
    command("export --format vllm -o vllm")
    rows = {"1": knobs(), "11": knobs(), "12": knobs(n=128), "22": knobs(n=128), "23": knobs()}
    rows |= {"45": knobs(m=64), "46": knobs(m=64, n=128), "91": knobs(m=64)}
    rows = {tokens: config | {"SPLIT_K": 1} for tokens, config in rows.items()}
    assert_has(json.loads(Path("vllm", VLLM_FILE).read_text()), rows | {"triton_version": "3.8.0"})
    command("export --format vllm -o decode --workload decode")
    assert_has(json.loads(Path("decode", VLLM_FILE).read_text()), {"12": knobs(k=64)})

    command("export --format sglang -o sglang")
    name = "E=17,N=512,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128, 128]"
    for suffix, winner in (("", knobs(n=128)), ("_down", knobs(n=32) | {"USE_TMA": True})):
        written = json.loads(Path(f"sglang/configs/triton_3_8_0/{name}{suffix}.json").read_text())
        assert written == {"1": knobs(), "5": knobs(), "6": winner, "11": winner, "12": knobs()}


def test_export_writes_the_same_shape_log(command):
    assert command("export --format shapes --workload decode").splitlines() == [
        f"flag_gems.ops.fused_moe.fused_moe, [shape info]: [{tokens}, 8, 4096, 14336, 2]"
        f"(num_tokens, num_experts, hidden_size, intermediate_size, topk), [count]: {count}"
        for tokens, count in ((1, 300), (16, 100))
    ]


def test_export_writes_the_same_systems_root(command):
    options = {"version": "0.35.0", "aiconfigurator": "aic", "system": "h100_sxm"}
    moe_autotune.export("by-function", format="aiconfigurator", **options)
    flags = "--version 0.35.0 --aiconfigurator aic --system h100_sxm"
    command(f"export --format aiconfigurator {flags} -o by-command")
    for root in ("by-function", "by-command"):
        table = pq.read_table(f"{root}/data/h100_sxm/moe/vllm/0.35.0/moe_perf.parquet")
        assert table["latency"].to_pylist() == [0.5, 1.0, 2.0]


def test_report_can_be_called_again_and_again(command):
    assert moe_autotune.report() is None
    moe_autotune.report(["cache.msgpack"], "by-position.html")
    moe_autotune.report(files=[Path("cache.msgpack")], output=Path("by-name.html"))
    command("report --cache cache.msgpack -o short.html")
    pages = {path.read_text() for path in Path().glob("*.html")}
    assert len(pages) == 1 and "ae851b1b" in pages.pop()
    assert Path("report.html").exists()
    assert "b.csv" in command("report a.csv b.csv --output -")


def test_the_cache_commands_do_the_same(command):
    assert "55 records" in command("cache verify --cache cache.msgpack")
    command("cache merge cache.msgpack cache.msgpack --cache new")
    assert "55 records" in command("cache verify new")
    assert "dropped 0 " in command("cache prune")
    assert "dropped 1 " in command("cache prune --keep-versions 1 --cache new")
    command("cache ban ae851b1b --cache new")
    bans = [r for r in tables("new")["rejections"].values() if r["candidate"][:8] == "ae851b1b"]
    assert_has(bans, [{"reason": "an operator banned it"}])


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (0, ""),
        (0, "--help"),
        (0, "cache --help"),
        (0, "cache prune --help"),
        (1, "show missing"),
        (1, "show --digest 000000000000"),
        (1, "plan mixtral --tp 3"),
        (1, "tune mixtral --tokens many"),
        (1, "compare a.csv shapes.txt"),
        (1, "convert shapes.txt shapes.csv"),
        (1, "export --format vllm"),
        (1, "report shapes.txt"),
        (1, "cache verify bad.txt"),
        (1, "cache ban ffff"),
        (2, "no-such-command"),
        (2, "show --no-such-flag"),
        (2, "plan"),
        (2, "plan mixtral --tp two"),
        (2, "export --format xml"),
        (2, "demo --engine other"),
        (2, "cache prune --keep-versions 0"),
    ],
)
def test_a_command_exits_with_the_same_code(command, code, line):
    said = command(line, code)
    assert re.fullmatch(r"moe-autotune: .+\n?", said) if code else said.startswith("Usage:")
